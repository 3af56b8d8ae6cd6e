"""Named sets of other tasks, evaluated beside the held-out ones to show what training costs."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, ClassVar

from callgrove.config import Config, Data, Function
from callgrove.data.reading import Purpose
from callgrove.data.recordings import is_among
from callgrove.data.splits import Splits, read_splits
from callgrove.engine.rollouts.collector import Collector
from callgrove.engine.rollouts.rewarding import Scorer
from callgrove.envs import single_turn
from callgrove.errors import InputError
from callgrove.protocols import Context, Parser, RewardFunction
from callgrove.records import Episode, Group, Reward, Task
from callgrove.rewards.function_calls import calls_in
from callgrove.runs.folder import RunFolder
from callgrove.runs.metrics import SETS
from callgrove.training.evaluation import evaluate, evaluation_of, paired_interval
from callgrove.training.setup.functions import load_function

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalSet:
    tasks: Sequence[Task]
    reward: RewardFunction | None
    """The one that its data calls for. Tasks with no answers have none, and get the run's."""


@dataclass(frozen=True)
class _AskOnce:
    reward: RewardFunction
    seconds: float
    replaces_reward: ClassVar[bool] = True

    async def __call__(self, task: Task, ctx: Context) -> Reward:
        await single_turn(task, ctx)
        (scored,) = await Scorer(self.reward, self.seconds).score(task, [Episode("", ctx.turns)])
        if scored.reward is None:
            raise InputError(scored.error)
        return scored.reward


def read_sets(config: Config, parser: Parser, trained: Collection[str]) -> dict[str, EvalSet]:
    """Tasks whose prompts are among the `trained` keys are left out."""
    sets = {}
    for name, source in config.eval.sets.items():
        data = Data(eval=source, skip_broken=config.data.skip_broken)
        found = read_splits(data, evaluates=True, purpose=Purpose(parser=parser))
        tasks = [task for task in found.held_out if not is_among(task, trained)]
        if not tasks:
            raise InputError(f"The model is trained on every task of eval.sets.{name}. Remove it.")
        if left_out := len(found.held_out) - len(tasks):
            _log.warning("%d tasks of eval.sets.%s are trained on, and left out.", left_out, name)
        use = found.reward or _reward_for(tasks)
        sets[name] = EvalSet(tasks, load_function("reward", Function(use=use)) if use else None)
    return sets


def digest_of(sets: Mapping[str, EvalSet]) -> dict[str, str]:
    return {name: Splits([], one.tasks).digest for name, one in sets.items()}


def evaluate_sets(
    sets: Mapping[str, EvalSet],
    collector: Collector,
    config: Config,
    check_stop: Callable[[], None] = lambda: None,
) -> dict[str, list[Group]]:
    results = {}
    for name, one in sets.items():
        rollout = _AskOnce(one.reward, config.limits.reward_seconds) if one.reward else single_turn
        try:
            results[name] = evaluate(collector, rollout, one.tasks, check_stop)[1]
        except InputError as error:
            raise InputError(f"In eval.sets.{name}: {error}") from None
    return results


def measures_of(results: Mapping[str, Sequence[Group]]) -> dict[str, float]:
    measures: dict[str, float] = {}
    for name, groups in results.items():
        found = evaluation_of(groups)
        figures = {"accuracy": found.accuracy, "reward": found.reward, "tasks": found.tasks}
        measures |= {f"{SETS}/{name}/{k}": v for k, v in figures.items() if v is not None}
    return measures


def stored_changes(
    results: Mapping[str, Sequence[Group]], folder: RunFolder, step: int
) -> dict[str, float]:
    """Store each set's episodes, and give its change since step 0 with a paired 95% interval."""
    measures: dict[str, float] = {}
    for name, groups in results.items():
        folder.write_episodes(kind := f"set-{name}", step, groups)
        judged = evaluation_of(groups).accuracy is not None
        before, now = (_by_task(folder.each_episode(kind, at), judged) for at in (0, step))
        if step and (gains := [now[task] - before[task] for task in now if task in before]):
            figures = {"change": fmean(gains)}
            figures.update(zip(("low", "high"), paired_interval(gains) or (), strict=False))
            measures |= {f"{SETS}/{name}/{key}": value for key, value in figures.items()}
    return measures


def _reward_for(tasks: Sequence[Task]) -> str | None:
    if all(calls_in(task.answer) is not None for task in tasks):
        return "calls"
    return "exact" if all(task.answer is not None for task in tasks) else None


def _by_task(rows: Iterable[Mapping[str, Any]], judged: bool) -> dict[int, float]:
    marks: dict[int, list[float]] = {}
    for row in filter(lambda row: row["reward"], rows):
        mark = bool(row["reward"]["correct"]) if judged else row["reward"]["value"]
        marks.setdefault(row["group"], []).append(mark)
    return {task: fmean(own) for task, own in marks.items()}
