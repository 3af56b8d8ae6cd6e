"""What a data setting names: a file, a folder, a pattern, a Hugging Face dataset or Python rows."""

import copy
import glob
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from callgrove.config import PYTHON_ROWS, Rows, Source
from callgrove.data.files.arrow_rows import without_padding
from callgrove.data.files.rows import SUFFIXES, read_rows
from callgrove.data.layouts.seal_tools import TOOLS_FILE
from callgrove.errors import InputError, missing_extra
from callgrove.util.files import Row, as_path

HUB = "hf:"
_DATA_FILE = re.compile(rf"\.({'|'.join(SUFFIXES)})(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)
_NOT_ROWS = re.compile(r"possible_answer|(dataset_infos?|dataset_dict|state)\.json|[._].*")


@dataclass(frozen=True)
class Origin:
    """The rows of one file, Hugging Face dataset or Python iterable."""

    name: str
    rows: Iterable[Row]
    path: Path | None = None


def entries(source: Source | None) -> list[str | Rows]:
    return [] if source is None else [*source] if isinstance(source, list) else [source]


def describe_source(source: Source) -> str:
    return ", ".join("Rows from Python" if isinstance(e, Rows) else e for e in entries(source))


def absolute(source: Source, names: Collection[str] = (PYTHON_ROWS,)) -> Source:
    """`names` are the entries that stand for something other than a path."""

    def one(entry: str) -> str:
        local = entry not in names and not entry.startswith(HUB)
        return str(as_path(entry).absolute()) if local else entry

    if isinstance(source, Rows):
        return source
    return list(map(one, source)) if isinstance(source, list) else one(source)


def origins(
    entry: str | Rows, known: Collection[str], encoding: str | None, split: str
) -> list[Origin]:
    """`split` is the one to take from a Hugging Face dataset that names none."""
    if isinstance(entry, Rows):
        padded = type(entry.rows).__module__.startswith(("datasets", "pyarrow"))
        return [Origin("python", _numbered(entry.rows, "The rows from Python", padded))]
    if entry == PYTHON_ROWS:
        raise InputError("This run's tasks came from Python. Pass them again, or name a file.")
    if entry.startswith(HUB):
        return [Origin(entry, _numbered(_from_hub(entry, split), entry, padded=True))]
    return [
        Origin(p.name.partition(".")[0], read_rows(p, known, encoding), p) for p in _files(entry)
    ]


def check_one_split(entry: str | Rows) -> None:
    """Refuse a folder with both train and test files, or the test set would be trained on."""
    if isinstance(entry, Rows) or not (folder := as_path(entry)).is_dir():
        return
    words = {
        file: set(re.findall("[a-z]+", str(file.relative_to(folder)).lower()))
        for file in _files(entry)
    }
    train = [file for file, found in words.items() if "train" in found]
    others = {"test", "val", "valid", "validation", "dev", "eval"}
    test = [file for file, found in words.items() if found & others and "train" not in found]
    if train and test:
        raise InputError(
            f"The folder {entry} holds both {train[0].relative_to(folder)} and "
            f"{test[0].relative_to(folder)}. Name the files that you mean, with a path or a "
            f"pattern such as '{train[0].parent / 'train*'}'."
        )


def _files(entry: str) -> list[Path]:
    path = as_path(entry)
    if path.is_dir():
        inside = (
            file for file in path.rglob("*") if _DATA_FILE.search(file.name) and file.is_file()
        )
        found = [f for f in inside if not any(map(_NOT_ROWS.fullmatch, f.relative_to(path).parts))]
        found = [file for file in found if not _is_seal_tools_catalogue(file)]
        if not found:
            raise InputError(f"The folder {entry} has no JSON, CSV, TSV, Parquet or Arrow files.")
    elif path.exists() or not re.search(r"[*?\[]", entry):
        return [path]
    elif not (found := [p for p in map(Path, glob.glob(str(path), recursive=True)) if p.is_file()]):
        raise InputError(f"No file matches {entry}. Check the pattern.")
    return sorted(found)


def _is_seal_tools_catalogue(file: Path) -> bool:
    first = next(read_rows(file), None) if file.name == TOOLS_FILE else None
    return first is not None and isinstance(first.value, dict) and "api_name" in first.value


def _numbered(rows: Iterable[Any], name: str, padded: bool) -> Iterator[Row]:
    for number, row in enumerate(_undecoded(rows) if padded else rows):
        yield Row(
            f"{name}, row {number}",
            without_padding(row, {}) if padded and isinstance(row, dict) else row,
        )


def _undecoded(rows: Any) -> Any:
    """Turn off the decoding of images and sound, for which `datasets` opens what a cell names."""
    if not any(kind.__module__ == "datasets.arrow_dataset" for kind in type(rows).__mro__):
        return rows
    rows = copy.deepcopy(rows)  # Its table is shared, and the caller's features stay as they are.
    pending = [rows.info.features]
    while pending:
        feature = pending.pop()
        if isinstance(feature, dict | list):
            pending += feature.values() if isinstance(feature, dict) else feature
        elif hasattr(feature, "feature"):
            pending.append(feature.feature)
        elif hasattr(feature, "embed_storage"):  # Its cells stand for files.
            feature.decode = False
    return rows


def _from_hub(entry: str, split: str) -> Iterable[Any]:
    """Load `hf:NAME`, `hf:NAME:SUBSET`, and either with `@SPLIT`."""
    try:
        import datasets
    except ImportError:
        raise missing_extra(f"Reading {entry}", "hub") from None
    spec, _, named = entry.removeprefix(HUB).removeprefix("//datasets/").partition("@")
    name, _, subset = spec.partition(":")
    try:
        rows: Iterable[Any] = datasets.load_dataset(name, subset or None, split=named or split)
    except Exception as error:  # The hub client and each file format raise their own types.
        raise InputError(
            f"Cannot load {entry}: {str(error).strip()[:500]}\n"
            "Write it as hf:OWNER/NAME:SUBSET@SPLIT, or download its files and name those. "
            "A gated dataset needs `hf auth login`."
        ) from None
    return rows
