"""The training and held-out tasks of a run, and the order that training takes them in."""

import hashlib
import json
import logging
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from callgrove.config import Data
from callgrove.data.tasks import read_catalogue, read_tasks
from callgrove.errors import InputError
from callgrove.records import Task

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    train: list[Task]
    held_out: list[Task]
    skipped_rows: int = 0

    def digest(self) -> str:
        """Changes when the tasks do, and not when only their file's encoding does."""
        digest = hashlib.sha256()
        tools: dict[int, str] = {}  # A catalogue's tools are shared by every row.
        for task in (*self.train, *self.held_out):
            for tool in task.tools:
                if id(tool) not in tools:
                    tools[id(tool)] = _hash(tool)
                digest.update(tools[id(tool)].encode())
            digest.update(_hash([task.id, task.messages, task.answer, task.extra]).encode())
        return f"{len(self.train)}+{len(self.held_out)}:{digest.hexdigest()}"


def read_splits(data: Data, *, evaluates: bool) -> Splits:
    catalogue = read_catalogue(data.tools) if data.tools else None
    (train, skipped), (held_out, skipped_too) = (
        read_tasks(path, catalogue, skip_broken=data.skip_broken) if path else ([], 0)
        for path in (data.train, data.eval)
    )
    if data.eval:
        seen = {_hash(task.messages) for task in train}
        if overlap := sum(_hash(task.messages) in seen for task in held_out):
            _log.warning("%d tasks of data.eval are in data.train too, which flatters it.", overlap)
        return Splits(train, held_out, skipped + skipped_too)

    count = min(len(train) // 10, 300) * evaluates if data.held_out is None else data.held_out
    # By content, so that the split survives reordering and copies of a task stay on one side.
    keys = [_hash(task.messages) for task in train]
    chosen = set(sorted(keys)[:count])
    kept = [task for task, key in zip(train, keys, strict=True) if key not in chosen]
    if not kept:
        raise InputError(
            f"Holding out {count} of the {len(train)} tasks in {data.train} leaves none to train "
            "on. Lower data.held_out."
        )
    return Splits(kept, [t for t, key in zip(train, keys, strict=True) if key in chosen], skipped)


def take(tasks: Sequence[Task], seed: int, places: Iterable[int]) -> list[Task]:
    """The tasks at these places of an endless stream that is shuffled anew for each pass."""
    passes = (divmod(place, len(tasks)) for place in places)
    return [tasks[_order(len(tasks), seed, epoch)[offset]] for epoch, offset in passes]


@lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed}/{epoch}").sample(range(count), count)


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=vars).encode()).hexdigest()
