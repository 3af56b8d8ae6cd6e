"""What a judge has said, so that it is not paid to say it again."""

import functools
import json
import sqlite3
from pathlib import Path
from typing import Self

from callgrove.errors import InputError

VERSION = 1


class Verdicts:
    def __init__(self, file: str | None) -> None:
        try:
            # With no name it is a temporary file, which goes with the process.
            name = Path(file).expanduser() if file else ""
            self._table = sqlite3.connect(name, 30, isolation_level=None, check_same_thread=False)
            (found,) = self._table.execute("PRAGMA user_version").fetchone()
            if found > VERSION:
                self._table.close()
                raise InputError(
                    f"reward.cache={file} has format {found}, and this callgrove reads up to "
                    f"{VERSION}. Upgrade callgrove, or name another file."
                )
            if found < VERSION:
                self._table.execute("CREATE TABLE IF NOT EXISTS verdicts (key PRIMARY KEY, scores)")
                self._table.execute(f"PRAGMA user_version = {VERSION}")
        except sqlite3.Error as error:
            raise InputError(f"reward.cache={file} cannot be used: {error}.") from None

    @classmethod
    @functools.cache
    def at(cls, file: str | None) -> Self:
        return cls(file)

    def get(self, key: str) -> list[float] | None:
        row = self._table.execute("SELECT scores FROM verdicts WHERE key = ?", [key]).fetchone()
        return json.loads(row[0]) if row else None

    def put(self, key: str, scores: list[float]) -> None:
        self._table.execute("REPLACE INTO verdicts VALUES (?, ?)", [key, json.dumps(scores)])
