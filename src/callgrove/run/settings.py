"""Settings to and from text: TOML and YAML files, and `key=value` overrides."""

import json
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from callgrove.config import FUNCTION_KEYS, long_form, merge
from callgrove.data.files import read_text
from callgrove.errors import InputError


def read_settings(path: str | Path) -> dict[str, Any]:
    text, is_yaml = read_text(path), Path(path).suffix.lower() in (".yaml", ".yml", ".json")
    try:
        settings = (yaml.safe_load(text) or {}) if is_yaml else tomllib.loads(text)
    except (yaml.YAMLError, tomllib.TOMLDecodeError) as error:
        raise InputError(
            f"{path} is not a valid {'YAML' if is_yaml else 'TOML'} config: {error}\n"
            f"Mend it or, if it holds tasks, pass it as data.train={path}."
        ) from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold settings by name, such as `steps: 100`.")
    return long_form({str(key): value for key, value in settings.items()})


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key or not text:
            raise InputError(f"{override!r} is not a setting. Write it as key=value, no spaces.")
        settings = merge(settings, {key: _value(key, text)})
    return settings


def flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings by their dotted names."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        inner = value.items() if isinstance(value, Mapping) else None
        flat |= {key: value} if inner is None else {f"{key}.{k}": v for k, v in inner}
    return flat


def _value(key: str, text: str) -> Any:
    """Text is left for the setting's own type to read, so that `out=007` stays a name."""
    if text in ("null", "None"):
        return None
    section, dot, _ = key.partition(".")
    if text[0] in "[{" or (dot and section in FUNCTION_KEYS):
        for read in (json.loads, lambda text: tomllib.loads(f"value = {text}")["value"]):
            try:
                value = read(text.lower() if text in ("True", "False") else text)
            except ValueError:
                continue
            return value if isinstance(value, bool | int | float | list | dict) else text
    if text[0] == "[" and text[-1] == "]":  # The shell has taken the quotes away.
        return [item.strip() for item in text[1:-1].split(",")]
    return text
