"""What a command gives back: its two output streams, its files and its exit status."""

import atexit
import gc
import inspect
import io
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import wraps
from pathlib import Path
from typing import Any

from typer import Exit

from callgrove.errors import CallgroveError, InputError
from callgrove.tools.cli.arguments import AsJson
from callgrove.training.console import printable, say
from callgrove.util.signals import mute_closed_output
from callgrove.util.storage import check_writable, to_json, write_text

Document = dict[str, Any]
"""A command's result, which `--json` prints."""
_JSON = inspect.Parameter(
    "as_json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=AsJson
)


class Unsuccessful(Exception):
    """Ends a command that has a result to print, and yet must not exit with status 0."""

    def __init__(self, document: Document, status: int) -> None:
        self.document, self.status = document, status


def command(body: Callable[..., Document | None]) -> Callable[..., None]:
    """Turn a function's errors into messages and exit statuses.

    One that returns a document gains `--json`, unless it takes `as_json` itself.
    """
    signature = inspect.signature(body)
    gains_json = signature.return_annotation == Document and "as_json" not in signature.parameters

    @wraps(body)
    def run(**arguments: Any) -> None:
        as_json = arguments.pop("as_json") if gains_json else arguments.get("as_json")
        logging.getLogger("callgrove").handlers = [_Warnings()]
        if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack the data's characters.
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            with _stdout_reserved() if as_json else redirect_stdout(sys.stdout):
                document, status = body(**arguments), 0
        except Unsuccessful as ending:
            document, status = ending.document, ending.status
        except KeyboardInterrupt as stop:
            say(str(stop) or "Stopped.")
            raise Exit(1) from None
        except BrokenPipeError:  # Its reader, such as `head`, has seen enough.
            mute_closed_output()
            raise Exit(1) from None
        except (CallgroveError, OSError) as error:
            say(f"Error: {error}")
            raise Exit(2 if isinstance(error, InputError) else 1) from None
        if as_json:
            print(to_json(document))
        raise Exit(status)

    if gains_json:
        parameters = [*signature.parameters.values(), _JSON]
        run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return run


@contextmanager
def briefly() -> Iterator[None]:
    """For a command that is mostly imports, whose objects the collector would keep scanning."""
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def check_new(file: Path, *suffixes: str) -> None:
    if suffixes and file.suffix.lower() not in suffixes:
        raise InputError(f"{file} must end in {' or '.join(suffixes)}.")
    if file.exists():
        raise InputError(f"{file} exists, and is never written over. Choose another name.")
    check_writable(file)


def write_new(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    write_text(file, text)


def show(text: str) -> None:
    """Print a result, which may hold a model's replies or a file's data, on standard output."""
    print(printable(text))


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[printable(" ".join(str(cell).split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"Warning: {record.getMessage()}")


@contextmanager
def _stdout_reserved() -> Iterator[None]:
    """Whatever the user's functions or their subprocesses print goes to standard error."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)
