"""The mean and standard deviation of a reward model's held-out scores, kept in its folder."""

import json
from pathlib import Path
from typing import Any

from callgrove.errors import InputError

SCALE_FILE = "score_scale.json"


def read_scale(name: str, architecture: Any) -> tuple[float, float]:
    file = Path(name) / SCALE_FILE
    # OpenRLHF writes the same two into the model's config.
    stored = json.loads(file.read_bytes()) if file.is_file() else architecture.to_dict()
    if not all(isinstance(stored.get(key), int | float) for key in ("mean", "std")):
        raise InputError(
            f"The reward {name} has no stored mean and deviation, which the final model of a run "
            "with held-out pairs has. Remove `normalise`."
        )
    return stored["mean"], max(stored["std"], 1e-8)
