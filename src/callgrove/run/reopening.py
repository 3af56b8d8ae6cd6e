"""A run's stored settings beneath the user's. The run may be someone else's, and names no code."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from callgrove.config import COMBINED, FUNCTION_KEYS, Config, Function, long_form
from callgrove.errors import InputError
from callgrove.run.folder import RunFolder
from callgrove.run.functions import BUILT_IN, DEFAULT, FROM_PYTHON, name_of
from callgrove.run.rewards import CLASSIFIER
from callgrove.run.settings import flatten
from callgrove.run.terms import short_name, terms_of

_HARMLESS_TEXT = frozenset(
    "actions agents corpus credit data dataset device expects file game label model pattern reads "
    "rejects rubric tags view weights".split()
)
"""Any other text that a built-in rollout or reward takes may be code, a command or an address."""
_OUTSIDE = ("sampler.python", "sampler.args", "sampler.url", "cluster.address")
_OPT_IN = "add --trust (in Python, trust=True)"


def reopened(
    run: RunFolder, stored: Config, given: Mapping[str, Any], *, trust: bool = False
) -> Config:
    changes = long_form(given)
    named = flatten(changes)
    for role in set(FUNCTION_KEYS) & set(changes):
        old, new = getattr(stored, role), Function.model_validate(changes[role])
        if new.use and _is_same(role, old, new):  # In whatever spelling, it keeps its parameters.
            changes[role] = {**old.model_extra, **dict(new)}
    config = stored.updated(changes)
    if not trust and (unvetted := [(k, v) for k, v in _reaching_out(config) if k not in named]):
        listed = "".join(f"\n  {key} = {value!r:.200}" for key, value in dict(unvetted).items())
        raise InputError(
            f"The run in {run.path} has settings that can run code or reach another machine:"
            f"{listed}\nGive them again yourself or, if you trust the run, {_OPT_IN}."
        )
    return config


def check_links(run: RunFolder) -> None:
    """Resuming writes and deletes files in the run, and would follow a link out of it."""
    entries = [entry for entry in run.path.iterdir() if entry.name != "wandb"]
    for entry in entries:
        for path in [entry] if entry.is_symlink() else entry.rglob("*"):
            if path.is_symlink() and not run.holds(path):
                raise InputError(
                    f"{path} is a link out of the run, to {os.readlink(path)!r}. Remove it or, if "
                    f"you trust the run, {_OPT_IN}."
                )


def _is_same(role: str, old: Function, new: Function) -> bool:
    if old.use == new.use == COMBINED.get(role) and "of" in (new.model_extra or {}):
        before, after = terms_of(role, old), terms_of(role, new)
        pairs = zip(before, after, strict=False)
        return len(before) == len(after) and all(_is_same(role, *pair) for pair in pairs)
    if str(old.use).startswith(FROM_PYTHON):
        return str(old.use).rpartition(".")[2].split()[-1] == short_name(role, new)
    return name_of(role, new.use) == old.use


def _reaching_out(config: Config) -> Iterator[tuple[str, object]]:
    for role in FUNCTION_KEYS:
        for key, value in _risks_of(role, getattr(config, role)):
            yield f"{role}.{key}", value
    for key in _OUTSIDE:
        section, name = key.split(".")
        if value := getattr(getattr(config, section), name):
            yield key, value


def _risks_of(role: str, function: Function) -> Iterator[tuple[str, object]]:
    name = name_of(role, function.use)
    if name == COMBINED.get(role):
        if found := [value for t in terms_of(role, function) for _, value in _risks_of(role, t)]:
            yield "of", found
        return
    built_in = name in (*BUILT_IN[role], DEFAULT, CLASSIFIER)
    if not built_in and not name.startswith(FROM_PYTHON):
        yield "use", name
    if role in COMBINED and (built_in or name.startswith("callgrove.")):
        for key, value in (function.model_extra or {}).items():
            is_plain = not value or isinstance(value, int | float) or key in _HARMLESS_TEXT
            if not is_plain and (key, value) != ("sandbox", "auto"):
                yield key, value
