"""Write files and folders so that a crash leaves the old version or the new, never a part."""

import errno
import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from callgrove.errors import InputError

_PARTIAL = ".partial"


@contextmanager
def atomically(target: Path) -> Iterator[Path]:
    """A path to write a file or a folder at, which then takes the place of `target`."""
    draft = target.with_name(f".{target.name}{_PARTIAL}")
    remove(draft)
    remove(_trash_path(target))
    try:
        with naming_a_full_disk(target):
            yield draft
            flush(draft)
            if target.is_dir():
                remove(target)
            draft.replace(target)
            _flush(target.parent)
    finally:
        remove(draft)


@contextmanager
def naming_a_full_disk(target: Path) -> Iterator[None]:
    """Name the path on a full disk, which safetensors, tokenizers and workers do not do."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        for code in (errno.ENOSPC, errno.EDQUOT):
            if (cause := os.strerror(code)) in str(error):
                raise OSError(
                    code,
                    f"Cannot write {target}: {cause}. Free some space, and try again; a run goes "
                    "on from its last checkpoint with --resume.",
                ) from error
        raise


def flush(written: Path) -> None:
    for path in [*written.rglob("*"), written]:
        _flush(path)


def check_writable(path: Path) -> None:
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write {path}: {nearest} is not a writable folder.")


def remove(path: Path) -> None:
    if not path.is_dir():
        path.unlink(missing_ok=True)
    elif path.name.startswith(".") and path.suffix == _PARTIAL:
        shutil.rmtree(path)
    else:  # Renamed first, so that a half-deleted folder is never taken for a whole one.
        remove(_trash_path(path))
        shutil.rmtree(path.rename(_trash_path(path)))


def write_text(target: Path, text: str) -> None:
    with atomically(target) as draft:
        draft.write_text(text, encoding="utf-8")


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{file} is damaged ({error}). Restore it from a copy.") from None


def to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(plain(value), indent=indent)


def plain(value: Any) -> Any:
    """Convert to strict JSON: records become objects, NaN null, and anything else its `repr`."""
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if hasattr(value, "__dataclass_fields__"):
        value = vars(value)
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        are_ids = set(map(type, value)) == {int}  # Most of an episode, and quicker as a whole.
        return list(value) if are_ids else [plain(item) for item in value]
    return repr(value)


def _trash_path(path: Path) -> Path:
    """It is named like a draft, so that clearing drafts after a crash clears it too."""
    return path.with_name(f".{path.name}.old{_PARTIAL}")


def _flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
