"""Read a config file, in TOML, YAML or JSON whatever it is called, or a recipe by its name."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

import yaml

from callgrove.chat.values import TOO_DEEP, check_depth
from callgrove.config import keys, long_form
from callgrove.data.files import read_text
from callgrove.errors import InputError, suggest

RECIPES = {
    file.stem: file for file in sorted((Path(__file__).parent.parent / "recipes").glob("*.toml"))
}
MAX_CONFIG = 1_000_000
"""In characters, with YAML's aliases written out."""


def is_recipe(name: object) -> bool:
    return isinstance(name, str) and name in RECIPES and not Path(name).is_file()


def read_settings(path: str | Path) -> dict[str, Any]:
    if is_recipe(path):
        path = RECIPES[str(path)]
    elif re.fullmatch(r"[\w\-]+", str(path)) and not Path(path).exists():
        raise InputError(
            f"There is no config file or recipe called {path}. {suggest(str(path), RECIPES)}"
        )
    text, not_tasks = read_text(path), f"If it holds tasks, pass it as data.train={path}."
    try:
        settings = parsed_settings(text, str(path), Path(path).suffix.lower())
    except InputError as error:
        raise InputError(f"{error} {not_tasks}") from None
    return long_form(_with_our_names(settings, "", path))


def parsed_settings(text: str, name: str, suffix: str) -> dict[str, Any]:
    if len(text) > MAX_CONFIG:
        raise InputError(f"{name} is over a config's limit of {MAX_CONFIG:,} characters.")
    try:
        settings = _parsed(text, suffix)
        check_depth(settings)
        _check_size(settings)
    except (ValueError, yaml.YAMLError, InputError, RecursionError) as error:
        cause = TOO_DEEP if isinstance(error, RecursionError) else error
        raise InputError(f"{name} is not a valid config: {cause}\nMend it.") from None
    if not isinstance(settings, dict):
        raise InputError(f"{name} must hold settings by name, such as `steps = 100`.")
    return settings


def our_name(key: str) -> str:
    """A setting's dotted name in our spelling. The names of a function's parameters stay."""
    parts = key.strip().split(".")
    for count in (2, 1):
        start = ".".join(parts[:count]).lower().replace("-", "_")
        if start in ("data.columns", "chat.options") and len(parts) > 2:
            return f"{start}.{parts[2].lower() if start == 'data.columns' else parts[2]}"
        if any(known == start or known.startswith(f"{start}.") for known in keys()):
            return ".".join([start, *parts[count:]])
    return key


def _with_our_names(table: dict[Any, Any], inside: str, path: str | Path) -> dict[str, Any]:
    renamed: dict[str, Any] = {}
    for given, value in table.items():
        dotted = our_name(f"{inside}{given}")
        if (key := "use" if str(given).lower() == "use" else dotted[len(inside) :]) in renamed:
            raise InputError(f"{path} sets {dotted} twice. Take one out.")
        nested = isinstance(value, dict) and (not inside or dotted == "data.columns")
        renamed[key] = _with_our_names(value, f"{dotted}.", path) if nested else value
    return renamed


def _parsed(text: str, suffix: str) -> Any:
    lines = (line.strip() for line in text.split("\n"))
    first = next((line for line in lines if line and not line.startswith("#")), "")
    if first.startswith("{") and suffix not in (".yaml", ".yml"):
        return json.loads(text, object_pairs_hook=_without_repeats)
    if re.match(r"""\[[\w\s."'\-]+\]|[\w\s."'\-]+=""", first):
        return tomllib.loads(text)
    return yaml.load(text, _Yaml) or {}


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    seen: dict[Any, Any] = {}
    for key, value in pairs:
        if key in seen:
            raise ValueError(f"it sets {key} twice")
        seen[key] = value
    return seen


def _check_size(settings: Any) -> None:
    """A few lines of aliases can stand for billions of values."""
    pending, count = [settings], 0
    while pending:
        value, count = pending.pop(), count + 1
        if count > MAX_CONFIG:
            raise ValueError(f"it holds over {MAX_CONFIG:,} values, which is the limit")
        pending += (
            value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        )


class _Yaml(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML keeps the last, and reads 1e-5 as a number."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        _without_repeats([(key.value, None) for key, _ in node.value if isinstance(key.value, str)])
        return super().construct_mapping(node, deep)


_Yaml.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)
