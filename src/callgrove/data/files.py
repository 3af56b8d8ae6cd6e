"""Read text and JSON rows from files as people really save them."""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from callgrove.errors import InputError, suggest

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class Row:
    place: str
    """The file and line, for messages."""
    value: Any = None
    problem: str | None = None


def read_text(path: str | Path) -> str:
    file = Path(path).expanduser()
    try:
        raw = file.read_bytes()
    except FileNotFoundError:
        beside = [entry.name for entry in file.parent.iterdir()] if file.parent.is_dir() else []
        hint = suggest(file.name, beside) if beside else "Check the path."
        raise InputError(f"The file {path} does not exist. {hint}") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a readable file.") from None
    encoding = next((name for mark, name in _MARKS.items() if raw.startswith(mark)), "utf-8-sig")
    try:
        return re.sub("\r\n?", "\n", raw.decode(encoding))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: this is not UTF-8 text. Save it as UTF-8."
        ) from None


def read_rows(path: str | Path) -> list[Row]:
    """The rows of a JSON lines file or a JSON array, whatever the file is called."""
    rows = list(_values(read_text(path), path))
    if len(rows) == 1 and isinstance(rows[0].value, list):
        return [Row(f"{path}, item {n}", item) for n, item in enumerate(rows[0].value, 1)]
    return rows


def _values(text: str, path: str | Path) -> Iterator[Row]:
    decoder, lines = json.JSONDecoder(), text.split("\n")
    number = 0
    while number < len(lines):
        place, first = f"{path}, line {number + 1}", number
        source, number = lines[number].lstrip("\ufeff \t"), number + 1
        while source.strip():
            try:
                value, end = decoder.raw_decode(source)
            except (ValueError, RecursionError) as error:
                # Valid so far, so the value may go on. Doubling keeps the work linear.
                if getattr(error, "pos", -1) >= len(source.rstrip()) and number < len(lines):
                    more = lines[number : 2 * number - first]
                    source, number = "\n".join([source, *more]), number + len(more)
                    continue
                cause = getattr(error, "msg", "nested too deeply, or a number is too long")
                if source[0] == "[":  # The rest of a broken array cannot be told apart into rows.
                    line = first + getattr(error, "lineno", 1)
                    raise InputError(f"{path}, line {line}: not valid JSON ({cause}).") from None
                yield Row(place, problem=f"not valid JSON ({cause})")
                number = first + 1
                break
            yield Row(place, value)
            rest, *unused = source[end:].split("\n")
            source, number = rest.lstrip("\ufeff \t"), number - len(unused)
            place, first = f"{path}, line {number}", number - 1
