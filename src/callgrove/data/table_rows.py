"""Stream the rows of CSV and TSV, as spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, TextIO

from callgrove.data.columns import canonical
from callgrove.data.files import MAX_ROW, NOT_UTF8, Row, is_garbled, too_long
from callgrove.errors import InputError

_HEADER_WITHIN = 30


def table_rows(head: str, stream: TextIO, name: str, known: Collection[str]) -> Iterator[Row]:
    """The header is the early line with the most `known` column names, under any delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    lines = _lines(head, stream, name)
    early = list(islice(lines, _HEADER_WITHIN))
    start, delimiter, header = _find_header(early, known, "\t,;|" if ".tsv" in name else ",\t;|")
    if twice := [key for key, count in Counter(header).items() if key and count > 1]:
        raise InputError(
            f"{name}, line {start + 1}: two columns are called {twice[0]!r}. Rename one."
        )
    reader = _reader(chain(early[start + 1 :], lines), delimiter)
    while True:
        place = f"{name}, line {start + 2 + reader.line_num}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(place) from None
            yield Row(place, problem=f"its quotes do not pair up ({error})")
            continue
        trimmed = [cell.strip() for cell in cells]
        if any(trimmed) and trimmed != header:  # Files that were joined repeat their header.
            yield _row(place, header, cells)


def _row(place: str, header: list[str], cells: list[str]) -> Row:
    named = max(index for index, key in enumerate(header, 1) if key)
    if len(cells) < named or any(cell.strip() for cell in cells[named:]):
        problem = f"it has {len(cells)} cells and the header has {named}"
        return Row(place, problem=f"{problem}; a cell that holds the delimiter needs quotes")
    if any(map(is_garbled, cells)):
        return Row(place, problem=NOT_UTF8)
    return Row(
        place, {key: cell.strip() or None for key, cell in zip(header, cells, strict=False) if key}
    )


def _find_header(
    lines: list[str], known: Collection[str], delimiters: str
) -> tuple[int, str, list[str]]:
    candidates = []
    for number, line in enumerate(lines):
        for delimiter in delimiters:
            with suppress(csv.Error):
                cells = [cell.strip() for cell in next(_reader(iter([line]), delimiter), [])]
                if any(cells) and not re.fullmatch(r"sep=.\s*", line):
                    candidates.append((number, delimiter, cells))

    def fitness(candidate: tuple[int, str, list[str]]) -> tuple[int, int, int]:
        number, _, cells = candidate
        return len({canonical(cell) for cell in cells} & set(known)), -number, len(cells)

    return max(candidates, key=fitness, default=(0, ",", ["text"]))


def _reader(lines: Iterator[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)


def _lines(head: str, stream: TextIO, name: str) -> Iterator[str]:
    whole = io.StringIO(head + stream.readline(MAX_ROW + 1))
    rest = iter(lambda: stream.readline(MAX_ROW + 1), "")
    for number, line in enumerate(chain(whole, rest), 1):
        if len(line) > MAX_ROW:
            raise too_long(f"{name}, line {number}")
        yield line.removeprefix("\ufeff")
