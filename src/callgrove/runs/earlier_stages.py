"""What a model was trained on in earlier runs, so that a later run holds none of it out."""

import logging
from collections.abc import Collection
from pathlib import Path

from callgrove.config import Config, Data
from callgrove.data.reading import Purpose
from callgrove.data.splits import Splits, read_splits
from callgrove.errors import InputError
from callgrove.runs.checkpoints import run_around
from callgrove.runs.folder import RunFolder
from callgrove.util.storage import write_text

TRAINED, TRAINED_BEFORE = "trained.txt", "trained_before.txt"
"""In a run's folder: the keys of all that its model is trained on, and of earlier runs' part."""
_log = logging.getLogger(__name__)


def trained_before(config: Config) -> set[str]:
    """The keys of the prompts that earlier runs trained this run's initial policies on."""
    models = {config.of_policy(name).model for name in config.trained}
    models.add(config.retriever.model)  # It would find the tools of its own tasks too easily.
    return {key for model in models for key in trained_keys_of(model)}


def trained_keys_of(model: str) -> set[str]:
    """The keys of the prompts that a run's model, or an export of it, was trained on."""
    run = run_around(model)
    if (file := (run.path if run else Path(model)) / TRAINED).is_file():
        return _read(file)
    return _from_its_data(run) if run else set()


def recorded_before(run: RunFolder) -> set[str]:
    """The earlier runs' keys as they were when this run began, so that its split stays the same."""
    return _read(run.path / TRAINED_BEFORE)


def record(run: RunFolder, splits: Splits) -> None:
    if (run.path / TRAINED).exists():
        return
    if splits.trained_before:
        write_keys(run.path / TRAINED_BEFORE, splits.trained_before)
    write_keys(run.path / TRAINED, splits.trained_keys())


def write_keys(file: Path, keys: Collection[str]) -> None:
    write_text(file, "".join(f"{key}\n" for key in sorted(keys)))


def _read(file: Path) -> set[str]:
    return (
        set(file.read_text(encoding="utf-8", errors="replace").split()) if file.exists() else set()
    )


def _from_its_data(run: RunFolder) -> set[str]:
    """A run of the first release has no such file, so its data is read again."""
    settings = run.settings()
    keys = set() if run.holds(Path(settings["model"])) else trained_keys_of(settings["model"])
    data = Data(**settings["data"] | {"skip_broken": True})
    if not data.train:
        return keys
    try:
        purpose = Purpose(recordings=settings["algorithm"] == "sft")
        splits = read_splits(data, evaluates=settings["eval"].get("every") != 0, purpose=purpose)
        if splits.digest != run.info()["data_hash"]:  # Then it is not known what it held out.
            splits = read_splits(data.model_copy(update={"held_out": 0}), evaluates=False)
    except InputError as error:
        _log.warning(
            "The data that %s was trained on cannot be read, so held-out tasks may be among it: %s",
            *(run.path, error),
        )
        return keys
    return keys | splits.trained_keys()
