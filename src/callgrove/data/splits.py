"""The training and held-out tasks of a run."""

import hashlib
import json
import logging
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from callgrove.config import Data, Source
from callgrove.data.expected import plain_answer
from callgrove.data.order import Share
from callgrove.data.reading import Purpose, Tally, TaskReader
from callgrove.data.sources import check_one_split, entries
from callgrove.data.store import TaskStore
from callgrove.data.tasks import SPLIT_KEY, content_key, tasks_in
from callgrove.errors import InputError
from callgrove.records import Task

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    train: Sequence[Task]
    held_out: Sequence[Task]
    skipped_rows: int = 0
    shares: list[Share] = field(default_factory=list)
    """The parts of `train` and their weights, if `data.weights` is set."""
    reward: str | None = None
    """The built-in reward that the data's layout calls for."""

    @cached_property
    def digest(self) -> str:
        """Changes when the tasks or their weights do, and not when only a file's encoding does."""
        digest = hashlib.sha256(repr(self.shares).encode())
        tools, tools_hash = None, b""
        for side in (self.train, self.held_out):
            for task in side:
                if task.tools is not tools:  # A whole catalogue is shared by every row.
                    tools, tools_hash = task.tools, _hash(task.tools)
                digest.update(tools_hash)
                digest.update(
                    _hash([task.id, task.messages, plain_answer(task.answer), task.extra])
                )
        return f"{len(self.train)}+{len(self.held_out)}:{digest.hexdigest()}"


@dataclass(frozen=True)
class _Read:
    tasks: TaskStore
    tally: Tally
    prompts: list[str]
    sides: list[str]
    counts: list[int]
    """How many tasks each gives to ask a model. That is 1, except for a whole recording."""


def read_tasks(source: Source, data: Data | None = None) -> tuple[TaskStore, Tally]:
    reader = TaskReader(source, data or Data())
    return TaskStore(reader.checked(), reader.catalogue), reader.tally


def read_splits(data: Data, *, evaluates: bool, purpose: Purpose | None = None) -> Splits:
    """At least one of `data.train` and `data.eval` must be set."""
    train = _read(data.train, data, "train", purpose) if data.train else None
    # A task that shows no reply to imitate can still be sampled and scored.
    lenient = Purpose(recordings=True) if purpose and purpose.recordings else purpose
    given = _read(data.eval, data, "test", lenient) if data.eval else None
    tallies = [side.tally for side in (train, given) if side]
    reward = tallies[0].reward
    skipped = sum(tally.broken for tally in tallies)
    if train is None:
        return Splits([], given.tasks if given else [], skipped, reward=reward)

    wanted = 0 if given or (data.held_out is None and not evaluates) else data.held_out
    chosen = _held_out_sides(train, wanted)
    kept = [index for index, side in enumerate(train.sides) if side not in chosen]
    out = [index for index, side in enumerate(train.sides) if side in chosen]
    held_out = given.tasks if given else train.tasks.select(out)
    prompts = given.prompts if given else [train.prompts[index] for index in out]
    seen = set(prompts).intersection(train.prompts[index] for index in kept)
    if overlap := sum(prompt in seen for prompt in prompts):
        _log.warning("%d held-out tasks are in data.train too, which flatters the result.", overlap)
    shares = _shares(data, [bisect_left(kept, end) for end in train.tally.ends])
    return Splits(train.tasks.select(kept), held_out, skipped, shares, reward)


def _held_out_sides(train: _Read, wanted: int | None) -> set[str]:
    """Recordings go by their tasks, so that SFT never trains on what RL would hold out."""
    sides = [s for s, count in zip(train.sides, train.counts, strict=True) for _ in range(count)]
    asked = set(sides)
    others = [side for side in train.sides if side not in asked]
    if not sides or not others:
        return _sides_to_hold_out(sides or others, wanted)
    as_many = None if wanted is None else wanted * len(others) // len(sides)
    return _sides_to_hold_out(sides, wanted) | _sides_to_hold_out(others, as_many)


def _sides_to_hold_out(sides: list[str], count: int | None) -> set[str]:
    """By content, so that the split survives reordering and copies of a task stay on one side."""
    count = min(len(sides) // 10, 300) if count is None else count
    if count >= len(sides):
        raise InputError(
            f"Holding out {count} of the {len(sides)} tasks of data.train leaves none to train on. "
            "Lower data.held_out."
        )
    chosen, room = set(), count
    for side, size in sorted(Counter(sides).items()) if count else ():
        if size <= room:
            chosen.add(side)
            room -= size
    if room:
        _log.warning(
            "Only %d tasks are held out, not %d, since those with one prompt (apart from the "
            "system message) stay together. To group them otherwise, set data.columns.split_key.",
            count - room,
            count,
        )
    return chosen


def _read(source: Source, data: Data, split: str, purpose: Purpose | None) -> _Read:
    for entry in entries(source):
        check_one_split(entry)
    reader = TaskReader(source, data, split, purpose)
    prompts: list[str] = []
    sides: list[str] = []
    counts: list[int] = []

    def noted(tasks: Iterable[Task]) -> Iterator[Task]:
        for task in tasks:
            counts.append(len(asked := tasks_in(task)))
            first = asked[0] if asked else task
            prompts.append(content_key(first.messages))
            key = first.extra.get(SPLIT_KEY)
            sides.append(prompts[-1] if key is None else _hash(str(key)).hex()[:16])
            yield task

    store = TaskStore(noted(reader.checked()), reader.catalogue)
    return _Read(store, reader.tally, prompts, sides, counts)


def _shares(data: Data, ends: list[int]) -> list[Share]:
    if data.weights is None:
        return []
    if len(data.weights) != len(ends):
        raise InputError(
            f"data.weights has {len(data.weights)} numbers for the {len(ends)} entries of "
            "data.train. Give one each, as in data.train=[a.jsonl,b.jsonl] data.weights=[3,1]."
        )
    shares = list(map(Share, map(range, [0, *ends], ends), data.weights))
    for entry, share in zip(entries(data.train), shares, strict=True):
        if not share.tasks:
            raise InputError(f"{entry} has a weight, but no task to train on. Take it out.")
    return shares


def _hash(value: object) -> bytes:
    def described(thing: object) -> str:
        return re.sub(r" at 0x\w+", "", repr(thing))

    return hashlib.sha256(json.dumps(value, sort_keys=True, default=described).encode()).digest()
