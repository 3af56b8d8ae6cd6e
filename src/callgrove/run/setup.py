"""Everything that can be settled and checked before a model is loaded."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

from callgrove.config import FUNCTION_KEYS, Config, Function, merge
from callgrove.data.files import read_text
from callgrove.data.sources import absolute
from callgrove.data.splits import Splits, read_splits
from callgrove.envs import assistant, single_turn
from callgrove.errors import InputError
from callgrove.run.checkpoints import locate_model
from callgrove.run.config_files import is_recipe, read_settings
from callgrove.run.folder import RunFolder
from callgrove.run.functions import FROM_PYTHON, load_function, name_of
from callgrove.run.rewards import SUM, check_answers, load_reward, terms_of
from callgrove.run.settings import flatten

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
        "recompute",
        "sampling.cache_tokens",
        "eval.every",
    ),
    *("checkpoint.", "limits.", "data."),
)


@dataclass(frozen=True)
class Setup:
    config: Config
    functions: dict[str, Any]
    splits: Splits
    folder: RunFolder


def as_config(source: ConfigSource, settings: Mapping[str, Any]) -> Config:
    base = read_settings(source) if isinstance(source, str | Path) else source
    config = Config(**merge(base.given() if isinstance(base, Config) else base or {}, settings))
    if is_recipe(source) and not config.data.train:
        raise InputError(f"The recipe {source} has no tasks of its own. Add data.train=FILE.")
    return config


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
    splits = load_splits(config)
    config = with_reward_for(config, splits.reward)
    functions = load_functions(config)
    own_rollout = loop != "rl" or functions["rollout"] is not single_turn  # It may give the reward.
    if not own_rollout:
        check_answers(functions["reward"], chain(splits.train, splits.held_out))
    if config.data.train and not config.data.eval and config.data.held_out is None:
        config = config.updated({"data": {"held_out": len(splits.held_out)}})
    if resume and splits.digest != folder.info()["data_hash"]:
        raise InputError(
            f"The tasks are not those that the run in {folder.path} began with. Put the data back "
            "as it was, or start a new run from its weights with model=RUN@STEP."
        )
    return Setup(config, functions, splits, folder)


def with_reward_for(config: Config, layouts_own: str | None) -> Config:
    """With no reward named, data such as GSM8K is scored with its own."""
    unnamed = config.reward.use is None and layouts_own
    return (
        config.updated({"reward": {**(config.reward.model_extra or {}), "use": layouts_own}})
        if unnamed
        else config
    )


def load_functions(config: Config, roles: Sequence[str] = FUNCTION_KEYS) -> dict[str, Any]:
    return {
        role: load_reward(config)
        if role == "reward"
        else load_function(role, getattr(config, role))
        for role in roles
    }


def resolve(config: Config) -> Config:
    """Add the built-in task's settings if it is the one in use, and make paths absolute."""
    if not config.data.train and not config.data.eval:
        config = Config(**assistant.SETTINGS).updated(config.given())
    return with_absolute_paths(config)


def load_splits(config: Config) -> Splits:
    data = config.data
    if data.train:
        return read_splits(data, evaluates=config.eval.every != 0)
    if data.tools and not data.eval:
        raise InputError("data.tools is set, but no file of tasks. Set data.train too.")
    train, held_out = (assistant.tasks(held_out=side) for side in (False, True))
    if data.eval:
        return replace(read_splits(data, evaluates=True), train=train)
    return Splits(train, held_out[: data.held_out])


def storable(config: Config) -> dict[str, Any]:
    """Every setting, as `config.toml` holds it."""
    settings = config.model_dump(mode="json", exclude=set(FUNCTION_KEYS), exclude_none=True)
    return settings | {role: _storable(role, getattr(config, role)) for role in FUNCTION_KEYS}


def with_absolute_paths(config: Config) -> Config:
    """And with a template's text in place of its file, so that the run holds it."""
    paths = {key: getattr(config.data, key) for key in ("train", "eval", "tools")}
    changes: dict[str, Any] = {"data": {key: absolute(path) for key, path in paths.items() if path}}
    if "model" in config.model_fields_set:
        changes["model"] = locate_model(config.model)
    if (template := config.chat.template) and "{{" not in template and "{%" not in template:
        changes["chat"] = {"template": (text := read_text(template))}
        if "{{" not in text:
            raise InputError(f"chat.template={template} is not a Jinja template. Check the path.")
    return config.updated(changes)


def _storable(role: str, function: Function) -> dict[str, Any]:
    name, parameters = name_of(role, function.use), function.model_extra or {}
    if role == "reward" and name == SUM:
        parameters = parameters | {"of": [_storable(role, term) for term in terms_of(function)]}
    if not _fits_toml(parameters):
        name, parameters = FROM_PYTHON + name.removeprefix(FROM_PYTHON), {}
    return {"use": name, **parameters}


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
    changes = with_absolute_paths(given).given()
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
    if isinstance(value, list | tuple):
        return all(map(_fits_toml, value))
    return isinstance(value, str | int | float)
