"""Checkpoints, the final model, and the names `RUN`, `RUN@step`, `RUN@name` and `RUN@best`."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from callgrove.chat.template import ChatTemplate
from callgrove.config import Checkpoint
from callgrove.errors import InputError
from callgrove.models.checksums import (
    check_intact,
    checksums,
    files_in,
    first_changed,
    index_metadata,
    taken_by_writers,
    write_checksums,
)
from callgrove.models.revisions import names_revision
from callgrove.protocols import CRITIC, Learner
from callgrove.records import MAIN
from callgrove.runs.folder import FORMAT_WITH_PARTS, RunFolder
from callgrove.util.storage import atomically, read_json, remove, to_json, write_text


@dataclass(frozen=True)
class Progress:
    """Where a run stands between two steps. Seeds and the schedule follow from it."""

    step: int = 0
    tasks_taken: int = 0
    state: str = "{}"
    """`Run.state`, as JSON."""
    kl: float | None = None
    """The coefficient of an adaptive KL penalty."""
    carried: tuple[int, ...] = ()
    """The places before `tasks_taken`, in the order of the tasks, that are not yet trained on."""
    solved: tuple[str, ...] = ()
    draws: tuple[tuple[int, int], ...] = ()
    """This and `solved` are the state of the run's `Curriculum`."""
    began_weak: bool = False
    """Whether the model got almost nothing right in step 1."""


def state_as_json(state: dict[str, Any]) -> str:
    try:
        if json.loads(text := json.dumps(state)) == state:
            return text
    except (TypeError, ValueError):
        pass
    raise InputError(
        "run.state would not come back the same from a checkpoint. Keep to JSON values: dicts "
        "with text keys, lists, text, finite numbers, bools and None."
    )


def check_label(name: str) -> str:
    if name == "best" or not re.fullmatch(r"[A-Za-z][\w\-]*", str(name)):
        raise InputError(
            f"A checkpoint cannot be named {name!r}. Begin with a letter, go on with letters, "
            "digits and dashes, and avoid `best`."
        )
    return name


class Checkpoints:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._root = folder.path / "checkpoints"

    def path(self, step: int) -> Path:
        return self._root / f"step-{step:06d}"

    def home(self, step: int, model: str) -> Path:
        """Where one of the run's models has its `model/` and its optimiser."""
        return home_in(self.path(step), model)

    def steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self._root.glob("step-*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def latest(self) -> Progress:
        """The progress at the newest checkpoint that can be resumed, or else at the start."""
        resumable = self.resumable()
        if not resumable and (self._folder.path / "model").exists():
            raise InputError(
                f"The checkpoints of {self._folder.path} are gone, so resuming would start again "
                f"and replace its model. Start a new run from it with model={self._folder.path}."
            )
        if not resumable:
            return Progress()
        path = self.path(resumable[-1])
        stored = read_json(path / "progress.json")
        if damage := _damage(path, stored):
            raise InputError(
                f"{damage}. Restore it, or delete {path} to resume from the checkpoint before."
            )
        values = {key: stored[key] for key in vars(Progress()) if key in stored}
        values |= {key: tuple(stored.get(key, ())) for key in ("carried", "solved")}
        values["draws"] = tuple(map(tuple, stored.get("draws", ())))
        return Progress(**values)

    def last_step(self) -> int:
        """The step from which the run would resume."""
        return max(self.resumable(), default=0)

    def save(
        self,
        progress: Progress,
        learners: Mapping[str, Learner],
        templates: Mapping[str, ChatTemplate],
    ) -> None:
        if progress.step in self.resumable():  # The weights are there; `state` may be newer.
            file = self.path(progress.step) / "progress.json"
            return write_text(file, sealed(read_json(file) | vars(progress)))
        self._root.mkdir(exist_ok=True)
        with atomically(self.path(progress.step)) as draft:
            for name, learner in learners.items():
                learner.save_weights((home := home_in(draft, name)) / "model")
                if templates:  # An embedding model has none.
                    templates.get(name, templates[MAIN]).save(home / "model")
                # It has checksums of its own, since it outlasts the rest.
                write_checksums(home / "model", taken_by_writers(home / "model"))
                learner.save_optimizer(home)
            sizes = {name: (draft / name).stat().st_size for name in files_in(draft)}
            files = {"sizes": sizes, "checksums": checksums(draft, sizes, taken_by_writers(draft))}
            (draft / "progress.json").write_text(sealed(vars(progress) | files))
            if any(metadata.get("parts") for metadata in index_metadata(draft).values()):
                self._folder.note(format=FORMAT_WITH_PARTS)

    def prune(self, settings: Checkpoint) -> None:
        whole = self.resumable()[-settings.keep :]
        older = [step for step in self.steps() if step not in whole]
        weights = {*older[::-1][: settings.keep_weights], self._folder.best_step()}
        weights |= set(self._folder.named_steps().values())
        for step in older:
            if step not in weights:
                remove(self.path(step))
                continue
            remove(self.path(step) / "progress.json")  # First: it marks a checkpoint as whole.
            for home in (self.path(step), *self.path(step).glob("policies/*")):
                for entry in list(home.iterdir()):
                    if entry.name not in ("model", "policies"):
                        remove(entry)

    def export(self, step: int, name: str, initial: str, template: ChatTemplate | None) -> None:
        """Make `model/` from a checkpoint, sharing its large files where the disk allows."""
        from callgrove.models.adapter_files import base_bits, is_adapter, stack_adapters
        from callgrove.models.pretrained import merge_adapter

        source = self.home(step, name) / "model"
        (home := home_in(self._folder.path, name)).mkdir(parents=True, exist_ok=True)
        with atomically(home / "model") as draft:
            if is_adapter(str(source)) and is_adapter(initial):  # peft cannot load one on another.
                # Merged, a quantised base might not fit, and could not be rounded again.
                (stack_adapters if base_bits(str(source)) else merge_adapter)(str(source), draft)
                assert template is not None
                template.save(draft)
                write_checksums(draft)
            else:
                shutil.copytree(source, draft, copy_function=_link_or_copy)

    def resumable(self) -> list[int]:
        return [step for step in self.steps() if (self.path(step) / "progress.json").exists()]


def sealed(record: Mapping[str, Any]) -> str:
    """The text of a `progress.json`, which ends in a checksum of all its other values."""
    values = {key: value for key, value in record.items() if key != "sha256"}
    return to_json(values | {"sha256": hashlib.sha256(to_json(values).encode()).hexdigest()})


def _damage(checkpoint: Path, stored: Mapping[str, Any]) -> str | None:
    # The first release wrote these keys, and no checksums.
    has_sizes_alone = stored.keys() == {"step", "tasks_taken", "state", "kl", "sizes"}
    if not has_sizes_alone and sealed(stored) != to_json(stored):
        return f"{checkpoint / 'progress.json'} has changed since it was saved"
    for name, size in stored["sizes"].items():
        if not (checkpoint / name).is_file() or (checkpoint / name).stat().st_size != size:
            return f"{checkpoint / name} is missing or cut short"
    changed = first_changed(checkpoint, stored.get("checksums", {}))
    return f"{changed} has changed since it was saved" if changed else None


def find_run(name: str) -> tuple[RunFolder, str] | None:
    """The run that a model's name points into, and what follows its `@`."""
    for path, label in ((name, ""), name.rpartition("@")[::2]):
        if path and (folder := RunFolder(path)).exists:
            return folder, label
    return None


def run_behind(model: str) -> tuple[RunFolder, str] | None:
    """As `find_run`. RUN/model, the path that training prints, also means the run."""
    return find_run(model.rstrip("/").removesuffix("/model"))


def run_around(weights: str) -> RunFolder | None:
    """The run that holds this `model` folder: its own, a teammate's or a checkpoint's."""
    folder = Path(weights)
    # The deepest is RUN/checkpoints/STEP/policies/NAME/model.
    runs = map(RunFolder, folder.parents[:5] if folder.name == "model" else ())
    return next((run for run in runs if run.exists), None)


def run_at(name: str | Path) -> RunFolder:
    if not (found := run_behind(str(name))):
        inside = sorted(str(file.parent) for file in Path(name).glob("*/run.json"))
        fix = f"Name one of those in it, such as {', '.join(inside[:5])}." if inside else ""
        raise InputError(f"There is no run at {name}. {fix or 'Name the folder of its run.json.'}")
    return found[0]


def locate_model(name: str) -> str:
    """A hub name as it is, and a folder or a run as the absolute path of its weights.

    Weights that a run saved are checked against their checksums.
    """
    check_intact(located := _located(name))
    return located


def weights_of(name: str) -> str:
    """As `locate_model`, and RUN@0 is the model that the run began with."""
    found = run_behind(name)
    return locate_model(found[0].settings()["model"] if found and found[1] == "0" else name)


def _located(name: str) -> str:
    if (found := find_run(name)) is None:
        path = Path(name).expanduser()
        among_runs = "/" in name and any(path.parent.glob("*/run.json"))
        is_path = name.startswith(("/", ".", "~")) or ("@" in name and not names_revision(name))
        if not path.exists() and (is_path or among_runs):
            raise InputError(f"There is no model or run at {name}. Check the path.")
        return str(path.resolve()) if path.exists() else name
    folder, label = found
    if folder.is_bench:
        raise InputError(f"{folder.path} holds a benchmark's results. Name a model or a run.")
    checkpoints, final = Checkpoints(folder), folder.path / "model"
    if folder.info()["status"] == "finished" and not label and final.is_dir():
        return str(final.resolve())
    best = folder.best_step(checkpoints.steps())  # A better one may not be saved yet.
    named = folder.named_steps()
    step = int(label) if label.isdecimal() else {**named, "best": best}.get(label)
    if step is not None and step in checkpoints.steps():
        return str((checkpoints.path(step) / "model").resolve())
    cause = (
        f"has no checkpoint {label!r}" if label else f"has no final model: it is {folder.status()}"
    )
    saved = ", ".join(f"{folder.path}@{step}" for step in (*checkpoints.steps(), *named))
    fix = f"It has: {saved}." if saved else "It has no checkpoint: finish it with --resume."
    if best:
        fix += " @best is the one that evaluated best."
    raise InputError(f"The run {folder.path} {cause}. {fix}")


def home_in(folder: Path, model: str) -> Path:
    """Where a model's files lie inside a run's folder, or inside one of its checkpoints."""
    return {MAIN: folder, CRITIC: folder / "critic"}.get(model, folder / "policies" / model)


def _link_or_copy(source: str, target: str) -> None:
    if source.endswith(".safetensors"):
        try:
            return os.link(source, target)
        except OSError:
            pass
    shutil.copy2(source, target)
