"""Write files and folders so that a crash leaves the old version or the new, never a part."""

import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from callgrove.errors import InputError


@contextmanager
def atomically(target: Path) -> Iterator[Path]:
    """A path to write a file or a folder at, which then takes the place of `target`."""
    draft = target.with_name(f".{target.name}.partial")
    remove(draft)
    try:
        yield draft
        flush(draft)
        if target.is_dir():
            remove(target)
        draft.replace(target)
        _flush(target.parent)
    finally:
        remove(draft)


def flush(written: Path) -> None:
    for path in [*written.rglob("*"), written]:
        _flush(path)


def check_writable(path: Path) -> None:
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write {path}: {nearest} is not a writable folder.")


def remove(path: Path) -> None:
    if path.is_dir():
        # Renamed first, so that a half-deleted folder is never taken for a whole one.
        doomed = path.with_name(".deleted.partial")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed))
    else:
        path.unlink(missing_ok=True)


def write_text(target: Path, text: str) -> None:
    with atomically(target) as draft:
        draft.write_text(text, encoding="utf-8")


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{file} is damaged ({error}). Restore it from a copy.") from None


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: records become objects, and NaN becomes null."""
    return json.dumps(_plain(value), indent=indent, default=repr)


def _plain(value: Any) -> Any:
    if hasattr(value, "__dataclass_fields__"):
        value = vars(value)
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
