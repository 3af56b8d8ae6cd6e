"""Run a benchmark's tasks on a model, a batch at a time, into a folder that resumes.

The folder is laid out as a run's with one evaluation, so that `compare` and the page read it.
"""

import hashlib
import logging
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from itertools import groupby
from pathlib import Path
from typing import Any

from callgrove.config import SCALE_KEYS, Config, merge
from callgrove.config.overrides import flatten
from callgrove.data.recordings import is_among
from callgrove.data.splits import Splits
from callgrove.errors import InputError
from callgrove.records import Group, Task
from callgrove.runs.checkpoints import run_behind, weights_of
from callgrove.runs.earlier_stages import trained_keys_of
from callgrove.runs.folder import BENCH_LOOP, RunFolder
from callgrove.training.console import clock_time, describe_model, say
from callgrove.training.engine import Engine
from callgrove.training.progress import progress
from callgrove.training.setup.fingerprints import fingerprints, with_commits
from callgrove.training.setup.prepare import load_functions
from callgrove.training.setup.resolving import resolve, storable
from callgrove.training.setup.trained import OF_THE_MODEL, model_settings
from callgrove.util.storage import to_json

Key = Mapping[str, str]
"""A hash of each thing that decides a result."""
_SETTINGS = {"sampling.max_tokens": 4096, "sampling.fit_context": True, "limits.unscored": 1.0}
_GPU_BATCHES = 16
"""How many of a CPU's batches make one of a GPU's."""
_ITS_OWN = ("model", "rollout", "eval.samples")
_DECIDING = (
    *(*_ITS_OWN, *OF_THE_MODEL, "policies", "precision", "date", "eval.temperature"),
    *("sampling.max_tokens", "sampling.max_prompt_tokens", "sampling.fit_context"),
)
_FREE = (*SCALE_KEYS, "out", "device", "tree", "limits", "sampling.cache_tokens")
"""These may change on a resume."""
_NOT_SCORED = ("context", "customer", "checks")
"""The ways in which an episode may end with no verdict, and would on every attempt."""
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Suite:
    name: str
    version: str
    """That of the benchmark's package."""
    tasks: Sequence[Task]
    """Those of a category are together."""
    settings: Mapping[str, Any]
    sizes: Mapping[str, int]
    """How many tasks each category has, of which `tasks` may be a sample."""
    at_once: Mapping[str, int]
    """How many tasks of each category a CPU takes in one batch."""


def sampled(tasks: Sequence[Task], count: int | None) -> list[Task]:
    """A sample that every model gets, and that any larger one contains."""
    drawn = sorted(tasks, key=lambda task: hashlib.sha256(task.id.encode()).digest())[:count]
    chosen = {task.id for task in drawn}
    return [task for task in tasks if task.id in chosen]


def bench(suite: Suite, model: str, given: Mapping[str, Any], *, trust: bool = False) -> RunFolder:
    """Run whatever the folder does not hold yet."""
    config = _config(suite, model, given, trust)
    setup = {k: v for k, v in flatten(storable(config)).items() if k.startswith(_DECIDING)}
    setup |= {"weights": fingerprints(config), "version": suite.version}
    setup["tasks"] = Splits([], suite.tasks).digest
    # Hashes, since a setting may hold a secret.
    key = {name: _hash(value) for name, value in setup.items()}
    label = re.sub(r"[^\w.\-]+", "-", Path(model).name)
    folder = RunFolder(config.out or f"runs/{suite.name}-{label}-{_hash(key)[:6]}")
    if not (folder.exists and folder.is_bench):
        folder.check_unused()
    elif changed := differing(folder.info()["bench"]["key"], key):
        raise InputError(
            f"{folder.path} holds results that differ in {', '.join(changed)}, and they are never "
            "overwritten. Choose another `out`."
        )
    if not (folder.exists and folder.status() == "finished"):
        day = folder.settings()["date"] if folder.exists else config.date or date.today()
        _run(suite, config.updated({"date": day}), folder, key)
    return folder


def differing(first: Key, second: Key) -> list[str]:
    return sorted({name for name, _ in first.items() ^ second.items()})


def verdicts(folder: RunFolder) -> dict[str, dict[str, list[bool]]]:
    """By category and task. An episode with no verdict is wrong, as on the leaderboards."""
    marks: dict[str, list[bool]] = {}
    for row in folder.each_episode("eval", 0):
        marks.setdefault(row["task"], []).append(bool(row["reward"] and row["reward"]["correct"]))
    categories = folder.info()["bench"]["tasks"].items()
    return {name: {task: marks[task] for task in tasks} for name, tasks in categories}


def handicaps(folder: RunFolder) -> dict[str, int]:
    """What makes the scores incomparable with a leaderboard's. Each is also warned of."""
    found = {"trained_on": folder.info()["bench"]["trained_on"], "too_long": 0, "cut_off": 0}
    found["unscored"] = 0
    for row in folder.each_episode("eval", 0):
        found["too_long"] += row["ended"] == "context"
        found["unscored"] += not row["reward"] and row["ended"] != "context"
        own = (turn for turn in row["turns"] if not turn.get("frozen"))
        found["cut_off"] += any(turn["finish_reason"] == "length" for turn in own)
    warnings = {
        "trained_on": "The model was trained on %d of these tasks, so its scores do not compare "
        "with the leaderboard's.",
        "too_long": "%d episodes did not fit the model's context, and count as wrong.",
        "unscored": "In %d episodes the customer or the checks failed. They count as wrong.",
        "cut_off": "%d episodes had a reply cut off by sampling.max_tokens.",
    }
    for kind in filter(found.__getitem__, warnings):
        _log.warning(warnings[kind], found[kind])
    return found


def _config(suite: Suite, model: str, given: Mapping[str, Any], trust: bool) -> Config:
    for key in flatten(given):
        if key.startswith(_ITS_OWN) or not key.startswith((*_DECIDING, *_FREE)):
            hint = " Use eval.temperature." if key == "sampling.temperature" else ""
            raise InputError(f"{key} is not a setting of a benchmark. Remove it.{hint}")
    found = run_behind(model)
    of_the_run = model_settings(found[0], given, trust=trust) if found else {}
    own = merge(suite.settings, {"model": weights_of(model), **_SETTINGS})
    config = Config(**merge(own, of_the_run)).updated(given)
    return with_commits(resolve(config, has_tasks=False), {})


def _run(suite: Suite, config: Config, folder: RunFolder, key: Key) -> None:
    functions = load_functions(config, ["rollout", "reward", "parser", "load_model"])
    with closing(Engine(config, functions, trainable=False)) as engine:
        say(describe_model(config.model, engine.facts))
        folder.lock()
        try:
            record = folder.info()["bench"] if folder.exists else _record(suite, config, key)
            folder.begin(storable(engine.config), 0, loop=BENCH_LOOP, bench=record, **engine.facts)
            say(f"{'Resuming' if record['done'] else 'Writing'} {folder.path}")
            left, started = suite.tasks[record["done"] :], time.perf_counter()
            for batch in _batches(left, suite, engine):
                with progress("This batch", len(batch), announce=False) as advance:
                    groups = engine.collector.collect(
                        functions["rollout"], batch, batch=None, poll=advance
                    )
                _check_scored(groups)
                size = folder.add_episodes("eval", 0, groups, after=record["bytes"])
                record |= {"done": record["done"] + len(batch), "bytes": size}
                folder.note(bench=record)
                # What is left in the cache would round the next batch otherwise than on a resume.
                engine.samplers.release()
                to_do = len(suite.tasks) - record["done"]
                pace = (time.perf_counter() - started) / (len(left) - to_do)
                done = f"{record['done']}/{len(suite.tasks)}"
                say(f"{done} tasks  {_category(batch[0])}  about {clock_time(pace * to_do)} left")
            folder.note(status="finished")
        except BaseException as error:
            stopped = isinstance(error, KeyboardInterrupt)
            folder.note(status="interrupted" if stopped else "failed", error=str(error) or None)
            say(f"What is done is kept in {folder.path}. The same command goes on from there.")
            raise
        finally:
            folder.unlock()


def _record(suite: Suite, config: Config, key: Key) -> dict[str, Any]:
    trained = trained_keys_of(config.model)
    return {
        "name": suite.name,
        "version": suite.version,
        "key": key,
        "tasks": {name: [task.id for task in own] for name, own in groupby(suite.tasks, _category)},
        "sizes": suite.sizes,
        "trained_on": sum(is_among(task, trained) for task in suite.tasks),
        "done": 0,
        "bytes": 0,
    }


def _batches(tasks: Sequence[Task], suite: Suite, engine: Engine) -> Iterator[Sequence[Task]]:
    for name, together in groupby(tasks, _category):
        own = list(together)
        size = suite.at_once[name] * (1 if engine.facts["device"] == "cpu" else _GPU_BATCHES)
        yield from (own[start : start + size] for start in range(0, len(own), size))


def _check_scored(groups: Sequence[Group]) -> None:
    """A failure that is not the model's must not lower its score."""
    for group in groups:
        for episode in group.unscored:
            if episode.ended not in _NOT_SCORED:
                raise InputError(f"Task {group.task.id!r} could not be scored. {episode.error}")


def _category(task: Task) -> str:
    return str(task.extra["category"])


def _hash(value: object) -> str:
    return hashlib.sha256(to_json(value).encode()).hexdigest()[:16]
