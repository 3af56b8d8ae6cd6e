"""Merge the user's settings over a stored run's, without letting an untrusted run execute code.

A run that is resumed must also still be the same run.
"""

import os
from collections.abc import Mapping
from datetime import date
from itertools import zip_longest
from pathlib import Path
from typing import Any

from callgrove.config import COMBINED, FUNCTION_KEYS, SCALE_KEYS, Config, Function, long_form, merge
from callgrove.config.overrides import flatten
from callgrove.errors import InputError
from callgrove.runs import ownership
from callgrove.runs.checkpoints import Checkpoints
from callgrove.runs.folder import RunFolder
from callgrove.runs.withholding import agrees, check_none_withheld, settings_to_keep
from callgrove.training.setup.components import components_of, is_address
from callgrove.training.setup.fingerprints import with_commits
from callgrove.training.setup.functions import BUILT_IN, DEFAULT, FROM_OBJECT, FROM_PYTHON, name_of
from callgrove.training.setup.resolving import storable, with_absolute_paths
from callgrove.training.setup.rewards import CLASSIFIER
from callgrove.util.lookup import place_and_name

_HARMLESS_TEXT = frozenset(
    "actions agents categories corpus credit data dataset device domain expects file game label "
    "level model of pages pattern reads rejects rubric split tags view".split()
)
"""Any other text that a built-in rollout or reward takes may be code, a command or an address."""
_OUTSIDE = ("sampler.python", "sampler.args", "sampler.url", "cluster.address", "log.to")
OPT_IN = "add --trust (in Python, trust=True)"
# These may change on a resume, since they leave the task and the algorithm as they are.
# The data's paths may move, since its hash is checked.
_FREE_ON_RESUME = (
    *("steps", "out", "device", "precision", "micro_batch_tokens", "recompute"),
    *("kept_tokens", "offload_activations"),
    *("sampling.cache_tokens", "eval.every", "eval.patience", "checkpoint.", "limits."),
    *("data.", "eval.sets", "log."),
    *SCALE_KEYS,
    "parallelize.",
    *(f"rollout.{key}" for key in ("sandbox", "readable", "variables", "ports", "network")),
)
_CUTTING = ("data.max_tokens", "data.truncate", "data.passes")
"""They change what is made of the tasks, so the hash does not notice them."""
Unvetted = list[tuple[str, object]]


def continued(folder: RunFolder, given: Config, commits: dict[str, str], *, trust: bool) -> Config:
    if not trust:
        _check_links(folder)
    stored = Config(**stored_settings(folder))
    config = reopened(folder, stored, with_absolute_paths(given).given(), trust=trust)
    stored, config = with_commits(stored, commits), with_commits(config, commits)
    used = [entry["name"] for entry in folder.info()["functions"].get("rollout", ())]
    before, after = (flatten(settings_to_keep(storable(one))) for one in (stored, config))
    for role in FUNCTION_KEYS:
        if _is_same(role, getattr(stored, role), getattr(config, role)):
            for side in (before, after):  # Its parameters still count.
                side[f"{role}.use"] = "the same"
                side[f"{role}.of"] = _without_names(side.get(f"{role}.of"))
    for key in sorted(before.keys() | after.keys()):
        named_again = str(before.get(f"{key.split('.')[0]}.use")).startswith(FROM_PYTHON)
        named_again |= key == "rollout.use" and after[key] in used
        free = key.startswith(_FREE_ON_RESUME) and key not in _CUTTING
        # Later, the weights that another ranking would choose may have been pruned.
        free |= key in ("eval.metric", "eval.goal") and not Checkpoints(folder).last_step()
        free |= named_again and key.endswith(".use")
        if not (free or agrees(before.get(key), after.get(key))):
            raise InputError(
                f"The run in {folder.path} has {key}={before.get(key)}, and cannot be resumed with "
                f"{after.get(key)}. Leave that out, or start a new run with model=RUN@STEP."
            )
    # A loop of the user's own may have gone past the `steps` that it was started with.
    if config.steps != stored.steps and config.steps < (done := Checkpoints(folder).last_step()):
        raise InputError(
            f"The run in {folder.path} has finished {done} steps, and cannot be resumed until "
            f"steps={config.steps}. Give {done} or more, or use an earlier checkpoint as RUN@STEP."
        )
    return config


def stored_settings(run: RunFolder) -> dict[str, Any]:
    """The run's settings, with what a run of the first release did where it stored nothing."""
    settings = run.settings()
    if "guidance" not in settings and not settings.get("data", {}).get("train"):
        settings = merge(settings, {"data.built_in": 1})
    return {
        "date": date.fromtimestamp(run.info()["process"]["began"]),
        "guidance": False,
    } | settings


def reopened(
    run: RunFolder, stored: Config, given: Mapping[str, Any], *, trust: bool = False
) -> Config:
    changes = long_form(given)
    new = Config(**{role: changes[role] for role in FUNCTION_KEYS if role in changes})
    unvetted: Unvetted = []
    functions = {
        role: _carried(role, getattr(stored, role), getattr(new, role), unvetted)
        for role in FUNCTION_KEYS
        if changes.get(role, {}) is not None and role in {*stored.model_fields_set, *changes}
    }
    config = Config(**merge(stored.given(), changes) | functions)
    check_none_withheld(config.given())
    for key in _OUTSIDE:
        section, name = key.split(".")
        value = getattr(getattr(config, section), name)
        if value and value != ["tensorboard"] and key not in flatten(changes):
            unvetted.append((key, value))
    if unvetted and not (trust or ownership.is_own_and_unchanged(run)):
        listed = "".join(f"\n  {key}={value!s:.200}" for key, value in unvetted)
        why = (
            "They or their files have changed since you made it. "
            if ownership.was_made_here(run)
            else ""
        )
        raise InputError(
            f"The run in {run.path} has settings that can run code or reach another machine:"
            f"{listed}\n{why}Give them again yourself or, if you trust the run, {OPT_IN}."
        )
    return config


def _check_links(run: RunFolder) -> None:
    """Resuming writes and deletes files in the run, and would follow a link out of it."""
    entries = [entry for entry in run.path.iterdir() if entry.name != "wandb"]
    for entry in entries:
        for path in [entry] if entry.is_symlink() else entry.rglob("*"):
            if path.is_symlink() and not run.holds(path):
                raise InputError(
                    f"{path} is a link out of the run, to {os.readlink(path)!r}. Remove it or, if "
                    f"you trust the run, {OPT_IN}."
                )


def _is_same(role: str, old: Function, new: Function) -> bool:
    """Whether both name one function, even if its folder has moved or it is now an object."""
    before, after = name_of(role, old.use), name_of(role, new.use)
    if before == after == COMBINED.get(role) and "of" in (new.model_extra or {}):
        pairs = list(zip_longest(components_of(role, old), components_of(role, new)))
        return all(one and other and _is_same(role, one, other) for one, other in pairs)
    if _is_built_in(role, before) or _is_built_in(role, after) or is_address(before):
        return before == after
    parts = list(zip(_file_and_name(before), _file_and_name(after), strict=True))
    return (known := [one == other for one, other in parts if one and other]) != [] and all(known)


def _file_and_name(use: str) -> tuple[str, str]:
    if use.startswith(FROM_PYTHON):
        return "", use.removeprefix(FROM_PYTHON).rpartition(".")[2]
    place, name = place_and_name(use)
    return Path(place).name.removesuffix(".py"), name


def _carried(role: str, old: Function, new: Function, unvetted: Unvetted) -> dict[str, Any]:
    """Complete `new` from `old`. Inherited values that could do harm are added to `unvetted`."""
    own = {key: value for key, value in new if key != "use" or value}
    if new.use and not _is_same(role, old, new):
        return own
    name = name_of(role, old.use)
    if not (new.use or _is_built_in(role, name) or name.startswith(FROM_PYTHON)):
        unvetted.append((role, name))
    stored = old.model_extra or {}
    left = {key: value for key, value in stored.items() if key not in own}
    if all(isinstance(side.get("options"), Mapping) for side in (stored, own)):
        left["options"] = {k: v for k, v in stored["options"].items() if k not in own["options"]}
        own["options"] = {**left["options"], **own["options"]}
    unvetted += [
        (f"{role}.{key}", value)
        for key, value in left.items()
        if not _is_harmless(role, name, key, value)
    ]
    if name == COMBINED.get(role) and (new.use or "of" in left):
        components = components_of(role, old)
        again = components_of(role, new) if "of" in own else [Function()] * len(components)
        pairs = zip(components, again, strict=True)
        own["of"] = [_carried(role, one, other, unvetted) for one, other in pairs]
    return {"use": old.use, **left, **own}


def _is_built_in(role: str, name: str) -> bool:
    return name in (*BUILT_IN[role], DEFAULT, CLASSIFIER, COMBINED.get(role))


def _is_harmless(role: str, name: str, key: str, value: object) -> bool:
    if role == "load_model":  # Even a switch, such as trust_remote_code, can run code.
        return False
    if key in ("network", "ports") and value:  # These open a sandbox.
        return False
    numbers = value if isinstance(value, list) else [value]
    if not value or value == FROM_OBJECT or all(isinstance(one, int | float) for one in numbers):
        return True
    is_known = key in _HARMLESS_TEXT or (key, value) == ("sandbox", "auto")
    return _is_built_in(role, name) and (role not in COMBINED or is_known)


def _without_names(components: Any) -> Any:
    if not isinstance(components, list):
        return components
    return [
        component | {"use": None} if isinstance(component, dict) else component
        for component in components
    ]
