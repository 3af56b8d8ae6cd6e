"""A service's finished episodes. Each write is on the disk when its call returns."""

import json
import math
import sqlite3
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from callgrove.errors import InputError
from callgrove.models.revisions import split_revision
from callgrove.records import Episode, Group, Task, Turn
from callgrove.runs.episodes import restored, stored
from callgrove.util.secrets import WITHHELD, without_keys
from callgrove.util.storage import plain

FILE, FORMAT = "service.sqlite", 1
MAX_GROUPS = 1024
"""The most groups in one update."""
_TABLES = f"""
PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA user_version = {FORMAT};
CREATE TABLE IF NOT EXISTS episodes (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, name TEXT, scored, step, document
);
CREATE TABLE IF NOT EXISTS collected_from (model);
CREATE TABLE IF NOT EXISTS pruned (first_number, last_step);
CREATE INDEX IF NOT EXISTS by_name ON episodes (name);
CREATE INDEX IF NOT EXISTS by_step ON episodes (step);
INSERT INTO pruned SELECT (SELECT coalesce(max(number), 0) + 1 FROM episodes), 0
WHERE NOT EXISTS (SELECT * FROM pruned);
"""
"""Episodes before `first_number` were stored by a release that kept them all, and stay whole."""


@dataclass(frozen=True)
class Entry:
    number: int
    group: str
    step: int | None
    """The update that trained on it."""
    episode: Episode


class Store:
    def __init__(self, folder: Path) -> None:
        file = folder / FILE
        try:
            self._table = sqlite3.connect(file, check_same_thread=False)
            if (found := self._one("PRAGMA user_version")) > FORMAT:
                raise InputError(f"{file} is in format {found}. Upgrade callgrove.")
            self._table.executescript(_TABLES)
        except sqlite3.Error as error:
            raise InputError(f"{file} is damaged ({error}). Restore it from a copy.") from None
        self.close = self._table.close

    def keep_to(self, model: str) -> None:
        """Refuse a second model, whose ids could not be told from those of the first."""
        if not (known := self._one("SELECT max(model) FROM collected_from")):
            with self._table:
                self._table.execute("INSERT INTO collected_from VALUES (?)", [model])
        elif known not in (model, split_revision(model)[0]):  # Format 1 kept no commit.
            raise InputError(f"The episodes in `out` are from {known}. Choose another folder.")

    def add(self, group: str, *episodes: Episode) -> None:
        rows = [(e.id, group, e.reward is not None, _document(e)) for e in episodes]
        with self._table:
            columns = "episodes (id, name, scored, document)"
            self._table.executemany(f"INSERT INTO {columns} VALUES (?, ?, ?, ?)", rows)

    def find(self, id: str) -> Entry | None:
        return next(self._entries("id = ?", id), None)

    def has_group(self, name: str) -> bool:
        return bool(self._one("SELECT count(*) FROM episodes WHERE name = ?", name))

    def after(self, number: int, group: str | None, limit: int) -> list[Entry]:
        where = "number > ? ORDER BY number LIMIT ?"
        if group is None:
            return list(self._entries(where, number, limit))
        return list(self._entries(f"name = ? AND {where}", group, number, limit))

    def counts(self) -> dict[str, int]:
        counted = "SELECT count(*) FROM episodes WHERE"
        kinds = {"waiting": "scored AND step IS NULL", "trained": "scored AND step > 0"}
        kinds["unscored"] = "NOT scored"
        return {name: self._one(f"{counted} {where}") for name, where in kinds.items()}

    def take(self, step: int, busy: Collection[str], least: int) -> list[Group]:
        """Mark and give the oldest groups that have `least` rewards or more and are not `busy`."""
        ready = "FROM episodes WHERE step IS NULL GROUP BY name HAVING sum(scored) >= ?"
        found = self._table.execute(f"SELECT name {ready} ORDER BY min(number)", [least])
        names, groups = [name for (name,) in found if name not in busy][:MAX_GROUPS], []
        with self._table:
            for name in names:
                own = [e.episode for e in self._entries("step IS NULL AND name = ?", name)]
                scored = tuple(e for e in own if e.reward)
                groups.append(Group(Task(name, ()), scored, tuple(e for e in own if not e.reward)))
                marking = "UPDATE episodes SET step = ? WHERE step IS NULL AND name = ?"
                self._table.execute(marking, [step, name])
        return groups

    def prune(self, step: int) -> None:
        """Drop the turns of what was trained on up to `step`. Its id and its reward stay known."""
        first, done = self._table.execute("SELECT * FROM pruned").fetchone()
        with self._table:
            for entry in self._entries(
                "step > ? AND step <= ? AND +number >= ?", done, step, first
            ):
                self._rewrite(entry, Episode(entry.episode.id, (), **_outcome(entry.episode)))
            self._table.execute("UPDATE pruned SET last_step = max(last_step, ?)", [step])

    def go_back_to(self, step: int, versions: dict[str, int]) -> None:
        """Make episodes wait again if their update was after `step`, and so was lost.

        What those weights sampled gets the version -1, since their numbers will be given anew.
        """
        with self._table:
            lost = "step > ? AND (NOT scored OR json_array_length(document, '$.turns'))"
            self._table.execute(f"UPDATE episodes SET step = NULL WHERE {lost}", [step])
            self._table.execute("UPDATE pruned SET last_step = min(last_step, ?)", [step])
            for entry in list(self._entries("step IS NULL")):
                turns = tuple(_within(turn, versions) for turn in entry.episode.turns)
                if turns != entry.episode.turns:
                    self._rewrite(entry, replace(entry.episode, turns=turns))

    def _rewrite(self, entry: Entry, episode: Episode) -> None:
        changing = "UPDATE episodes SET document = ? WHERE number = ?"
        self._table.execute(changing, [_document(episode), entry.number])

    def _entries(self, where: str, *values: Any) -> Iterator[Entry]:
        asked = f"SELECT number, name, step, document FROM episodes WHERE {where}"
        for number, name, step, document in self._table.execute(asked, values).fetchall():
            yield Entry(number, name, step, restored(json.loads(document)))

    def _one(self, query: str, *values: Any) -> Any:
        return self._table.execute(query, values).fetchone()[0]


def _outcome(episode: Episode) -> dict[str, Any]:
    return {"reward": episode.reward, "error": episode.error, "ended": episode.ended}


def _within(turn: Turn, versions: dict[str, int]) -> Turn:
    newest = versions.get(turn.policy, math.inf)
    return replace(turn, versions=tuple(-1 if v > newest else v for v in turn.versions))


def _document(episode: Episode) -> str:
    """An episode as JSON, with secrets struck from its text. Its ids stay, to be trained on."""
    return json.dumps(without_keys(plain(stored(episode)), WITHHELD) | {"id": episode.id})
