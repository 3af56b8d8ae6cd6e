"""From settings as they were given to the config that a run uses and stores."""

from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from callgrove.config import COMBINED, FUNCTION_KEYS, NULL, Config, Function, long_form, merge
from callgrove.config.files import is_recipe, read_settings
from callgrove.config.presets import PRESETS, WITH_CRITIC, WITH_TEACHER
from callgrove.data.overlap import BFCL
from callgrove.data.sources import absolute
from callgrove.envs import assistant
from callgrove.errors import InputError
from callgrove.runs.checkpoints import locate_model
from callgrove.training.setup.components import components_of
from callgrove.training.setup.environments import (
    brings_tasks,
    has_the_built_in_task,
    with_data_located,
)
from callgrove.training.setup.fingerprints import with_models
from callgrove.training.setup.functions import BUILT_IN, FROM_OBJECT, POLICY_LOSSES, name_of
from callgrove.util.files import read_text

ConfigSource = Config | Mapping[str, Any] | str | Path | None


def as_config(
    source: ConfigSource, settings: Mapping[str, Any], *, needs_tasks: bool = True
) -> Config:
    base = read_settings(source, afresh=True) if isinstance(source, str | Path) else source
    config = Config(**merge(base.given() if isinstance(base, Config) else base or {}, settings))
    if needs_tasks and is_recipe(source) and not config.data.train and not brings_tasks(config):
        raise InputError(f"The recipe {source} has no tasks of its own. Add data.train=FILE.")
    return config


def resolve(config: Config, *, has_tasks: bool = True) -> Config:
    own_task = has_tasks and has_the_built_in_task(config)
    return with_absolute_paths(with_presets(config, assistant.SETTINGS if own_task else {}))


def with_presets(config: Config, of_the_task: Mapping[str, Any]) -> Config:
    """Fill what the user left out from the algorithm's preset, and then from the task's."""
    preset, given = long_form(PRESETS[config.algorithm]), config.given()
    for role in ("advantage", "loss"):
        # The preset's own function, though passed as an object, keeps the preset's parameters.
        if (use := given.get(role, {}).get("use")) and name_of(role, use) in BUILT_IN[role]:
            given[role]["use"] = name_of(role, use)
    config = Config(**merge(merge(of_the_task, preset), given))
    follows_rollout = name_of("rollout", config.rollout.use) != "single_turn"
    if config.algorithm == "sft" and follows_rollout and "guidance" not in given:
        config = config.updated({"guidance": True})
    if config.algorithm in WITH_CRITIC and not config.critic.model:
        config = config.updated({"critic.model": config.model})
    if config.trains_retriever and "model" not in given:
        config = config.updated({"model": config.retriever.model})
    loss = config.loss.model_extra or {}
    takes_options = name_of("loss", config.loss.use) in POLICY_LOSSES
    if config.teacher.in_use and takes_options and "distill" not in loss:
        config = config.updated({"loss.distill": 1.0})
    if loss.get("aggregation") == "constant" and "divisor" not in loss:
        config = config.updated({"loss.divisor": config.sampling.max_tokens})
    return config


def with_reward_for(config: Config, layouts_own: str | None) -> Config:
    """With no reward named, data such as GSM8K is scored with its own."""
    use = layouts_own or ("calls_if_expected" if config.algorithm in WITH_TEACHER else None)
    if config.reward.use is None and use:
        return config.updated({"reward": dict(config.reward) | {"use": use}})
    return config


def with_absolute_paths(config: Config) -> Config:
    """Make every path absolute, and read template files, so that the config stands alone."""
    config = with_models(config, locate_model)
    paths = {key: getattr(config.data, key) for key in ("train", "eval", "tools", "unrelated")}
    changes: dict[str, Any] = {"data": {key: absolute(path) for key, path in paths.items() if path}}
    if config.data.exclude:
        changes["data"]["exclude"] = absolute(config.data.exclude, [BFCL])
    changes |= {f"eval.sets.{name}": absolute(path) for name, path in config.eval.sets.items()}
    if config.rollout.use == COMBINED["rollout"]:
        changes["rollout"] = with_data_located(config.rollout)
    chats = {f"policies.{name}.chat": policy.chat for name, policy in config.policies.items()}
    for key, chat in {"chat": config.chat, **chats}.items():
        if chat and chat.template and "{{" not in chat.template and "{%" not in chat.template:
            changes[f"{key}.template"] = text = read_text(chat.template)
            if "{{" not in text:
                raise InputError(
                    f"{key}.template={chat.template} is not a Jinja template. Check the path."
                )
    return config.updated(changes)


def storable(config: Config) -> dict[str, Any]:
    """Every setting, as `config.toml` holds it."""
    settings = config.model_dump(mode="json", exclude=set(FUNCTION_KEYS), exclude_none=True)
    return settings | {role: _storable(role, getattr(config, role)) for role in FUNCTION_KEYS}


def derived_values(settings: Mapping[str, Any], given: Config) -> dict[str, Any]:
    """The stored settings that the user left to the data, model, preset or machine."""
    # Other data or another algorithm may change these, even where this run has their defaults.
    variable = reduce(merge, [*PRESETS.values(), assistant.SETTINGS, {"reward": "calls"}])
    defaults = storable(Config())
    # The model keeps its commit, and --resume finds the run by `out`.
    own = with_absolute_paths(given).given() | {"model": settings["model"], "out": settings["out"]}
    if given.precision == "auto":
        own.pop("precision", None)
    return _not_given(settings, own, defaults, variable)


def _not_given(
    settings: Mapping[str, Any],
    given: Mapping[str, Any],
    defaults: Mapping[str, Any],
    variable: Mapping[str, Any],
) -> dict[str, Any]:
    found = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            tables = (table.get(key) or {} for table in (given, defaults, variable))
            if inner := _not_given(value, *tables):
                found[key] = inner
            continue
        is_given = given.get(key) is not None or value == NULL
        if not is_given and (key in variable or value != defaults.get(key)):
            found[key] = value
    return found


def _storable(role: str, function: Function) -> dict[str, Any]:
    name = name_of(role, function.use)
    parameters = {
        key: NULL if value is None else str(value) if isinstance(value, Path) else value
        for key, value in (function.model_extra or {}).items()
    }
    for key in parameters.keys() & {"function", "functions"} if name in BUILT_IN[role] else ():
        parameters[key] = _located(parameters[key])
    if name == COMBINED.get(role):
        components = components_of(role, function)
        parameters = parameters | {"of": [_storable(role, component) for component in components]}
    return {"use": name} | {k: v if _fits_toml(v) else FROM_OBJECT for k, v in parameters.items()}


def _located(named: Any) -> Any:
    """From another working directory, `agent.py:run` would be another file."""
    if isinstance(named, list | tuple):
        return list(map(_located, named))
    return name_of("rollout", named) if isinstance(named, str) else named


def _fits_toml(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _fits_toml(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_fits_toml, value))
    return isinstance(value, str | int | float)
