"""Find the functions that a config names, check them, and describe them for the record."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from callgrove import envs, losses, rewards
from callgrove.advantages.names import BY_NAME
from callgrove.chat import parsing
from callgrove.config import MODEL_FUNCTION_KEYS, PYTHON_ROWS, Function
from callgrove.errors import InputError, suggest
from callgrove.rewards.peers import adapted
from callgrove.runs.withholding import check_none_withheld
from callgrove.util.lookup import find, place_and_name

AnyFunction = Callable[..., Any]

DEFAULT = "default"
"""Names callgrove's own way to load, lay out or optimise a model."""
BUILT_IN: dict[str, dict[str, AnyFunction]] = {  # The first of each role is its default.
    "rollout": envs.ROLLOUTS,
    "reward": {name: getattr(rewards, name) for name in rewards.__all__ if name != "killable"},
    "advantage": BY_NAME,
    "loss": {
        name: getattr(losses, name)
        for name in (
            "clipped",
            "gspo",
            "cispo",
            "nll",
            "dpo",
            "ipo",
            "bradley_terry",
            "contrastive",
        )
    },
    "parser": {"auto": parsing.auto},
    **{role: {} for role in MODEL_FUNCTION_KEYS},
}
POLICY_LOSSES = ("clipped", "gspo", "cispo")
"""The built-in losses that take all of `policy_loss`'s options."""
FROM_PYTHON = "<python> "
"""Starts the stored name of a function that was passed as an object, and cannot be found again."""
FROM_OBJECT = PYTHON_ROWS
"""Stands in a stored config for a parameter that TOML cannot hold."""
_ARGUMENTS = {
    "rollout": ("task", "ctx"),
    "reward": ("task", "episode"),
    "advantage": ("groups",),
    "loss": ("inputs",),
    "parser": ("text", "tools"),
    "load_model": ("name",),
    "parallelize": ("model", "mesh"),
    "optimizer": ("parameters",),
}
_USUAL_NAMES = ("compute_score", "reward_func")
"""What verl and OpenRLHF look for in a file that is named without a function."""


def load_function(role: str, setting: Function) -> AnyFunction:
    """The function, checked against its role, with its parameters bound."""
    use = setting.use or next(iter(BUILT_IN[role]))
    function = _find(role, use) if isinstance(use, str) else use
    label = f"The {role} {name_of(role, use).removeprefix(FROM_PYTHON)}"
    if role == "rollout" and not any(map(inspect.iscoroutinefunction, _layers(function))):
        raise InputError(f"{label} must be an `async def`, since it awaits ctx.chat.")
    if role == "load_model" and not inspect.getfullargspec(function).varkw:
        raise InputError(f"{label} must take (name, **options), and give both to from_pretrained.")
    signature, arguments = inspect.signature(function), _ARGUMENTS[role]
    parameters = dict(setting.model_extra or {})
    for key in (k for k, v in parameters.items() if isinstance(v, str) and v == FROM_OBJECT):
        raise InputError(f"This run's {role}.{key} was a Python object. Give it again.")
    check_none_withheld({role: parameters})
    from_peer = role == "reward" and adapted(function) is not None
    own = list(signature.parameters.values())[0 if from_peer else len(arguments) :]
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in own):
        for key in parameters.keys() - {parameter.name for parameter in own}:
            hint = suggest(key, [parameter.name for parameter in own])
            raise InputError(f"{label} has no parameter {key!r} (set as {role}.{key}). {hint}")
    try:
        if not from_peer:
            signature.bind(*arguments, **parameters)
    except TypeError as error:
        raise InputError(
            f"{label} must take ({', '.join(arguments)}), but: {error}. "
            f"Further parameters need a default, or a value set as {role}.NAME=VALUE."
        ) from None
    typed = {key: _typed(function, role, key, value) for key, value in parameters.items()}
    bound = functools.partial(function, **typed) if typed else function
    return (from_peer and adapted(bound)) or bound


def name_of(role: str, use: str | AnyFunction | None) -> str:
    """The name under which a config stores the function."""
    if use is None:
        return next(iter(BUILT_IN[role]), DEFAULT)
    if isinstance(use, str):
        place, name = place_and_name(use)
        is_file = place.endswith(".py") and not use.startswith((FROM_PYTHON, "http://", "https://"))
        return f"{Path(place).expanduser().resolve()}:{name}".removesuffix(":") if is_file else use
    built_in = (name for name, function in BUILT_IN[role].items() if function is use)
    inner = _layers(use)[-2]
    return next(built_in, FROM_PYTHON + getattr(inner, "__qualname__", type(inner).__name__))


def source_of(function: AnyFunction) -> str | None:
    """The source of the user's function; None for ours, or where Python has not kept it."""
    inner = _innermost(function)
    if str(getattr(inner, "__module__", "")).startswith("callgrove."):
        return None
    try:
        return inspect.getsource(inner if inspect.isroutine(inner) else type(inner))
    except (OSError, TypeError):
        return None


def _innermost(function: AnyFunction) -> Any:
    inner = inspect.unwrap(_layers(function)[-2])
    return _innermost(inner) if isinstance(inner, functools.partial) else inner


def _layers(function: Any) -> list[Any]:
    """The function, what any partials around it hold, and last the innermost's `__call__`."""
    if isinstance(function, functools.partial):
        return [function, *_layers(function.func)]
    return [function, type(function).__call__]


def _find(role: str, use: str) -> AnyFunction:
    if use in BUILT_IN[role]:
        return BUILT_IN[role][use]
    if use.startswith(FROM_PYTHON):
        raise InputError(
            f"This run's {role} was the Python object {use.removeprefix(FROM_PYTHON)}. Name it "
            f"again as {role}=FILE.py:FUNCTION, or pass it again from Python."
        )
    place, name = place_and_name(use)
    if not place or not (name.isidentifier() or place == use):
        raise InputError(
            f"{role}={use} is not built in. {suggest(use, BUILT_IN[role] or [DEFAULT])} "
            f"Name your own as {role}=FILE.py:FUNCTION or {role}=MODULE:FUNCTION."
        )
    return find(use, f"{role}={use}", [*_USUAL_NAMES, role] if role == "reward" else [role])


def _typed(function: AnyFunction, role: str, key: str, value: Any) -> Any:
    """The value as the parameter's annotation wants it, where there is one that can be read."""
    try:
        annotation = inspect.signature(function).parameters[key].annotation
        if isinstance(annotation, str):
            annotation = eval(annotation, _innermost(function).__globals__)
        if annotation is inspect.Parameter.empty:
            return value
        adapter = TypeAdapter(annotation, config={"coerce_numbers_to_str": True})
    except (KeyError, NameError, AttributeError, PydanticUserError):
        return value
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        shown = "" if key == "url" else f"={value!r}"  # It may hold a password.
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise InputError(f"{role}.{key}{shown} is not valid. {cause}.") from None
