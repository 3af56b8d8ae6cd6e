"""The training and held-out tasks of a run."""

import hashlib
import json
import logging
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, compress

from callgrove.chat.parsing import auto
from callgrove.config import Data, Source
from callgrove.data.derived import WithDerived, shares_of, warn_of_none_derived, with_derived
from callgrove.data.expected import plain_answer
from callgrove.data.order import Share
from callgrove.data.prompt_keys import DERIVED_FROM, content_key, prefix_keys, split_key_hash
from callgrove.data.reading import Purpose, RowCounts, TaskReader
from callgrove.data.recordings import Recording, prompt_keys, tasks_in
from callgrove.data.sources import check_one_split, entries
from callgrove.data.store import TaskStore, rows_of
from callgrove.errors import InputError
from callgrove.protocols import Parser
from callgrove.records import Task, Tool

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
    trained_before: Collection[str] = ()
    """The `trained_keys` of earlier stages, none of which is held out."""

    @property
    def held_out_sources(self) -> int:
        """What `data.held_out` counts: the held-out tasks before any were derived from them."""
        held_out = self.held_out
        return len(held_out.sources if isinstance(held_out, WithDerived) else held_out)

    @cached_property
    def digest(self) -> str:
        """A hash of the tasks and their weights. It does not depend on a file's encoding."""
        digest = hashlib.sha256(repr(self.shares).encode())
        largest: Sequence[Tool] = ()
        largest_hash = _hash(largest)
        for split in (self.train, self.held_out):
            for task in split:
                # A whole catalogue is shared by many rows, and is hashed once.
                tools_hash = largest_hash if task.tools is largest else _hash(task.tools)
                if len(task.tools) >= len(largest):
                    largest, largest_hash = task.tools, tools_hash
                fields = [task.id, task.messages, plain_answer(task.answer), task.extra]
                digest.update(tools_hash + _hash(fields))
        return f"{len(self.train)}+{len(self.held_out)}:{digest.hexdigest()}"

    def trained_keys(self) -> set[str]:
        """The keys of all prompts and `split_key`s that were trained on by this stage's end."""
        keys = set(self.trained_before)
        for row in rows_of(self.train):
            roles = [*(message["role"] for message in row.messages), "assistant"]
            pairs = zip(prefix_keys(row.messages), roles, strict=True)
            keys.update(key for key, role in pairs if role == "assistant")
            others = [split_key_hash(next(tasks_in(row), row)), row.extra.get(DERIVED_FROM)]
            keys.update(map(str, filter(None, others)))
        return keys


@dataclass(frozen=True)
class _Dataset:
    """The tasks of one source, with three lists that have an entry for each."""

    tasks: TaskStore
    row_counts: RowCounts
    prompts: list[str]
    buckets: list[str]
    """Tasks with the same key here stay on one side of the split."""
    counts: list[int]
    """How many RL tasks each one gives. That is 1, except for a whole recording."""

    def trained_on(self, keys: Collection[str]) -> list[bool]:
        """For each task, whether an earlier stage with these `trained_keys` had it."""
        if not keys:
            return [False] * len(self.prompts)
        # An environment's tasks may all have one prompt, and differ only in their `split_key`.
        pairs = list(zip(self.prompts, self.buckets, strict=True))
        buckets_of = Counter(prompt for prompt, _ in set(pairs))
        return [
            prompt in keys and (buckets_of[prompt] == 1 or bucket in keys)
            for prompt, bucket in pairs
        ]


def read_tasks(
    source: Source, data: Data | None = None, parser: Parser = auto
) -> tuple[Sequence[Task], RowCounts]:
    data = data or Data()
    reader = TaskReader(source, data, purpose=Purpose(parser=parser))
    tasks = with_derived(TaskStore(reader.checked(), reader.catalogue), data)
    warn_of_none_derived(data, tasks)
    return tasks, reader.row_counts


def read_splits(
    data: Data,
    *,
    evaluates: bool,
    purpose: Purpose | None = None,
    trained_before: Collection[str] = (),
) -> Splits:
    """At least one of `data.train` and `data.eval` must be set.

    No task is held out that is among an earlier stage's `trained_keys`.
    """
    purpose = purpose or Purpose()
    train = _read(data.train, data, "train", purpose) if data.train else None
    # A task that has no reply to imitate can still be sampled and scored.
    lenient = replace(purpose, check=Purpose.check) if purpose.recordings else purpose
    eval_set = _read(data.eval, data, "test", lenient) if data.eval else None
    eval_set = eval_set and _without_trained(eval_set, trained_before)
    counts = [one.row_counts for one in (train, eval_set) if one]
    reward = counts[0].reward
    skipped = sum(row_counts.broken for row_counts in counts)
    if train is None:
        only: Sequence[Task] = with_derived(eval_set.tasks, data) if eval_set else []
        warn_of_none_derived(data, only)
        return Splits([], only, skipped, reward=reward)

    wanted = 0 if eval_set or (data.held_out is None and not evaluates) else data.held_out
    chosen = _held_out_buckets(train, wanted, trained_before)
    kept = [index for index, bucket in enumerate(train.buckets) if bucket not in chosen]
    out = [index for index, bucket in enumerate(train.buckets) if bucket in chosen]
    held_out = eval_set.tasks if eval_set else train.tasks.select(out)
    prompts = eval_set.prompts if eval_set else [train.prompts[index] for index in out]
    seen = set(prompts).intersection(train.prompts[index] for index in kept)
    if overlap := sum(prompt in seen for prompt in prompts):
        _log.warning("%d held-out tasks are in data.train too, which flatters the result.", overlap)
    # Tasks are derived after the split, so each is on the side of its source.
    taken = set[str]()
    if shares_of(data):
        rows = chain(train.tasks, eval_set.tasks if eval_set else ())
        taken.update(key for row in rows for key in prompt_keys(row))
    training = with_derived(train.tasks.select(kept), data, purpose.check, taken)
    evaluated = with_derived(held_out, data, purpose.check, taken)
    warn_of_none_derived(data, training, evaluated)
    ends = [bisect_left(kept, end) for end in train.row_counts.ends]
    if isinstance(training, WithDerived):
        ends = list(map(training.end_of, ends))
    return Splits(training, evaluated, skipped, _shares(data, ends), reward)


def _without_trained(eval_set: _Dataset, trained_before: Collection[str]) -> _Dataset:
    kept = [at for at, trained in enumerate(eval_set.trained_on(trained_before)) if not trained]
    if count := len(eval_set.tasks) - len(kept):
        _log.warning(
            "%d of the %d tasks of data.eval are left out, since the model was trained on them in "
            "an earlier run.",
            *(count, len(eval_set.tasks)),
        )
    prompts = [eval_set.prompts[at] for at in kept]
    return replace(eval_set, tasks=eval_set.tasks.select(kept), prompts=prompts)


def _held_out_buckets(
    train: _Dataset, wanted: int | None, trained_before: Collection[str]
) -> set[str]:
    """Choose by RL tasks even for recordings, so SFT never trains on what RL would hold out."""
    buckets = [key for key, n in zip(train.buckets, train.counts, strict=True) for _ in range(n)]
    asked, trained = set(buckets), set(compress(train.buckets, train.trained_on(trained_before)))
    others = [bucket for bucket in train.buckets if bucket not in asked]
    if not buckets or not others:
        return _choose_buckets(buckets or others, wanted, trained)
    as_many = None if wanted is None else wanted * len(others) // len(buckets)
    return _choose_buckets(buckets, wanted, trained) | _choose_buckets(others, as_many, trained)


def _choose_buckets(buckets: list[str], count: int | None, trained: set[str]) -> set[str]:
    """Choose by hash, so that the split survives reordering and copies of a task stay together."""
    count = min(len(buckets) // 10, 300) if count is None else count
    if count >= len(buckets):
        raise InputError(
            f"Holding out {count} of the {len(buckets)} tasks of data.train leaves none to train "
            "on. Lower data.held_out."
        )
    chosen, room = set(), count
    for bucket, size in sorted(Counter(buckets).items()) if count else ():
        if size <= room and bucket not in trained:
            chosen.add(bucket)
            room -= size
    if room and trained:
        _log.warning(
            "Only %d tasks are held out, not %d, since the model was trained on the others in an "
            "earlier run. To evaluate on more, name new tasks with data.eval=FILE.",
            *(count - room, count),
        )
    elif room:
        _log.warning(
            "Only %d tasks are held out, not %d, since those with one prompt (apart from the "
            "system message) stay together. To group them otherwise, set data.columns.split_key.",
            count - room,
            count,
        )
    return chosen


def _read(source: Source, data: Data, split: str, purpose: Purpose) -> _Dataset:
    for entry in entries(source):
        check_one_split(entry)
    reader = TaskReader(source, data, split, purpose)
    prompts: list[str] = []
    buckets: list[str] = []
    counts: list[int] = []

    def noted(rows: Iterable[Task]) -> Iterator[Task]:
        for row in rows:
            keys = prompt_keys(row)
            bucket = split_key_hash(next(tasks_in(row), row))
            if not purpose.recordings:
                prompts.extend(keys)
                buckets.extend(bucket or key for key in keys)
                counts.extend([1] * len(keys))
            else:
                opening = row.messages[: row.replies[0]] if isinstance(row, Recording) else ()
                prompts.append(keys[0] if keys else content_key(opening))
                buckets.append(bucket or (keys[0] if keys else content_key(row.messages)))
                counts.append(len(keys))
            yield row

    store = TaskStore(noted(reader.checked()), reader.catalogue, whole=purpose.recordings)
    return _Dataset(store, reader.row_counts, prompts, buckets, counts)


def _shares(data: Data, ends: list[int]) -> list[Share]:
    if data.weights is None:
        return []
    if len(data.weights) != len(ends):
        raise InputError(
            f"data.weights has {len(data.weights)} numbers for the {len(ends)} entries of "
            f"data.train{' and then data.unrelated' if data.unrelated else ''}. Give one each, as "
            "in data.train=[a.jsonl,b.jsonl] data.weights=[3,1]."
        )
    shares = list(map(Share, map(range, [0, *ends], ends), data.weights))
    for entry, share in zip([*entries(data.train), "data.unrelated"], shares, strict=False):
        if not share.tasks:
            raise InputError(f"{entry} has a weight, but no task to train on. Take it out.")
    return shares


def _hash(value: object) -> bytes:
    def described(thing: object) -> str:
        return re.sub(r" at 0x\w+", "", repr(thing))

    return hashlib.sha256(json.dumps(value, sort_keys=True, default=described).encode()).digest()
