"""The files in which a model says how its images or sounds are prepared."""

import json
from pathlib import Path
from typing import Any

from callgrove.models.adapter_files import base_of_adapter
from callgrove.models.revisions import optional_file

OWN, WHOLE = "preprocessor_config.json", "processor_config.json"
PROCESSOR_FILES = (OWN, WHOLE, "video_preprocessor_config.json")
Files = dict[str, dict[str, Any]]


def processor_files(model: str) -> Files:
    while not optional_file(model, OWN) and (base := base_of_adapter(model)):
        model = base
    paths = {name: optional_file(model, name) for name in PROCESSOR_FILES}
    return {name: json.loads(path.read_bytes()) for name, path in paths.items() if path}


def save_files(files: Files, folder: Path) -> None:
    for name, settings in files.items():
        (folder / name).write_text(json.dumps(settings, indent=2))
