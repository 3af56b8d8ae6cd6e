"""Everything that can be settled and checked before a model is loaded."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from callgrove.config import FUNCTION_KEYS, Config, merge
from callgrove.data.splits import Splits, read_splits
from callgrove.envs import assistant, single_turn
from callgrove.errors import InputError
from callgrove.rewards.function_calls import calls, expected_calls
from callgrove.run.checkpoints import locate_model
from callgrove.run.folder import RunFolder
from callgrove.run.functions import FROM_PYTHON, AnyFunction, load_function, name_of
from callgrove.run.settings import flatten, read_settings

ConfigSource = Config | Mapping[str, Any] | str | Path | None

_RUNS = Path("runs")
# They leave what is learned as it is. The data's paths may move, since its hash is checked.
_FREE_ON_RESUME = (
    *(
        "steps",
        "out",
        "device",
        "precision",
        "micro_batch_tokens",
        "sampling.cache_tokens",
        "eval.every",
    ),
    *("checkpoint.", "limits.", "data."),
)


@dataclass(frozen=True)
class Setup:
    config: Config
    functions: dict[str, AnyFunction]
    splits: Splits
    folder: RunFolder


def as_config(source: ConfigSource, settings: Mapping[str, Any]) -> Config:
    if isinstance(source, str | Path):
        source = read_settings(source)
    return Config(**merge(source.given() if isinstance(source, Config) else source or {}, settings))


def prepare(config: Config, *, resume: bool, loop: str) -> Setup:
    folder = _folder_to_resume(config.out, loop) if resume else _new_folder(config.out)
    if config.data.eval and not config.data.train and not resume:
        raise InputError("data.eval is set, but there is nothing to train on. Set data.train too.")
    config = _continued(folder, config) if resume else resolve(config)
    config = config.updated({"out": str(folder.path)})
    if (
        config.group_size < 2
        and loop == "rl"
        and name_of("advantage", config.advantage.use) == "grpo"
    ):
        raise InputError(
            "group_size=1 leaves no other sample to compare with, so nothing would be learned. "
            "Set group_size to 2 or more."
        )
    functions = {role: load_function(role, getattr(config, role)) for role in FUNCTION_KEYS}
    splits = load_splits(config)
    own_rollout = loop != "rl" or functions["rollout"] is not single_turn  # It may give the reward.
    if functions["reward"] is calls and not own_rollout:
        for task in (*splits.train, *splits.held_out):
            expected_calls(task)
    if config.data.train and not config.data.eval and config.data.held_out is None:
        config = config.updated({"data": {"held_out": len(splits.held_out)}})
    if resume and splits.digest() != folder.info()["data_hash"]:
        raise InputError(
            f"The tasks are not those that the run in {folder.path} began with. Put the data back "
            "as it was, or start a new run from its weights with model=RUN@STEP."
        )
    return Setup(config, functions, splits, folder)


def resolve(config: Config) -> Config:
    """Add the built-in task's settings if it is the one in use, and make paths absolute."""
    if not config.data.train and not config.data.eval:
        config = Config(**assistant.SETTINGS).updated(config.given())
    return _with_absolute_paths(config)


def load_splits(config: Config) -> Splits:
    data = config.data
    if data.train:
        return read_splits(data, evaluates=config.eval.every != 0)
    if data.tools and not data.eval:
        raise InputError("data.tools is set, but no file of tasks. Set data.train too.")
    given = read_splits(data, evaluates=True) if data.eval else None
    held_out = given.held_out if given else assistant.tasks(held_out=True)[: data.held_out]
    return Splits(assistant.tasks(held_out=False), held_out, given.skipped_rows if given else 0)


def storable(config: Config) -> dict[str, Any]:
    """Every setting, as `config.toml` holds it."""
    settings = config.model_dump(mode="json", exclude=set(FUNCTION_KEYS), exclude_none=True)
    for role in FUNCTION_KEYS:
        function = getattr(config, role)
        name, parameters = name_of(role, function.use), function.model_extra
        if not _fits_toml(parameters):
            name, parameters = FROM_PYTHON + name.removeprefix(FROM_PYTHON), {}
        settings[role] = {"use": name, **parameters}
    return settings


def _with_absolute_paths(config: Config) -> Config:
    paths = {key: getattr(config.data, key) for key in ("train", "eval", "tools")}
    data = {key: str(Path(path).expanduser().absolute()) for key, path in paths.items() if path}
    model = {"model": locate_model(config.model)} if "model" in config.model_fields_set else {}
    return config.updated({"data": data, **model})


def _new_folder(out: str | None) -> RunFolder:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    names = (_RUNS / (f"{stamp}-{n}" if n else stamp) for n in count())
    folder = RunFolder(Path(out).expanduser() if out else next(p for p in names if not p.exists()))
    folder.check_unused()
    return folder


def _folder_to_resume(out: str | None, loop: str) -> RunFolder:
    newest = max(_RUNS.glob("*/run.json"), key=lambda file: file.stat().st_mtime, default=None)
    folder = RunFolder(Path(out).expanduser() if out else newest.parent if newest else _RUNS)
    if not folder.exists:
        raise InputError(
            f"There is no run to resume in {folder.path}. Name its folder with out=FOLDER, "
            "or start one without --resume."
        )
    if folder.info()["loop"] != loop:
        raise InputError(
            f"The run in {folder.path} was made by another training loop. Resume it the way it was "
            "started, with resume=True or --resume."
        )
    return folder


def _continued(folder: RunFolder, given: Config) -> Config:
    stored = Config(**folder.settings())
    changes = _with_absolute_paths(given).given()
    for role in set(FUNCTION_KEYS) & set(changes):
        # The same function, perhaps spelled another way, keeps its stored parameters.
        use, old = changes[role].get("use"), getattr(stored, role)
        if use and name_of(role, use) == old.use:
            changes[role] = {**old.model_extra, **changes[role]}
    config = stored.updated(changes)
    used = [entry["name"] for entry in folder.info()["functions"].get("rollout", ())]
    before, after = flatten(storable(stored)), flatten(storable(config))
    for key in sorted(before.keys() | after.keys()):
        named_again = str(before.get(f"{key.split('.')[0]}.use")).startswith(FROM_PYTHON)
        named_again |= key == "rollout.use" and after[key] in used
        free = key.startswith(_FREE_ON_RESUME) or (named_again and key.endswith(".use"))
        if before.get(key) != after.get(key) and not free:
            raise InputError(
                f"The run in {folder.path} has {key}={before.get(key)}, and cannot be resumed with "
                f"{after.get(key)}. Leave that out, or start a new run with model=RUN@STEP."
            )
    return config


def _fits_toml(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _fits_toml(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(_fits_toml, value))
    return isinstance(value, str | int | float)
