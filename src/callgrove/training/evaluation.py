"""Run the held-out tasks, and sum up how they went."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean, stdev

from callgrove.engine.rollouts.collector import Collector
from callgrove.envs.shortlist import needed_tools, recall
from callgrove.errors import InputError
from callgrove.protocols import Rollout
from callgrove.records import Evaluation, Group, Task
from callgrove.rewards.shown_tools import shown_tools
from callgrove.runs.episodes import category_of
from callgrove.runs.metrics import describe_groups, gives_verdicts, parts_of
from callgrove.training.progress import progress

FEWEST_FOR_AN_INTERVAL = 30
_log = logging.getLogger(__name__)


def evaluate(
    collector: Collector,
    rollout: Rollout,
    tasks: Sequence[Task],
    check_stop: Callable[[], None] = lambda: None,
) -> tuple[Evaluation, list[Group]]:
    check_some(tasks)
    with progress(f"Evaluating {len(tasks)} tasks", len(tasks)) as advance:

        def poll(done: int) -> None:
            advance(done)
            check_stop()

        groups = collector.collect(rollout, tasks, batch=None, poll=poll)
    scored = {group.task.environment for group in groups if group.episodes}
    for group in groups:
        name = group.task.environment
        if not scored or (name and name not in scored):  # A mix would go on without that one.
            which = f"task of {name}" if scored else "task"
            raise InputError(f"No held-out {which} could be scored. {group.unscored[0].error}")
    metrics = describe_groups(groups)
    if (share := metrics["replies/truncated"]) > 0.5:
        _log.warning("%.0f%% of the replies were cut off by sampling.max_tokens.", 100 * share)
    if share := metrics.get("tools/expected_not_shown", 0.0):
        _log.warning(
            "The expected tool was not shown in %.0f%% of these tasks, which bounds the accuracy.",
            100 * share,
        )
    return evaluation_of(groups), groups


def check_some(tasks: Sequence[Task]) -> None:
    if not tasks:
        raise InputError("There are no held-out tasks. Set data.eval=FILE or data.held_out=N.")


def evaluation_of(groups: Sequence[Group]) -> Evaluation:
    by_environment, by_category = defaultdict(list), defaultdict(list)
    for group in groups:
        by_environment[group.task.environment].append(group)
        if (category := category_of(group.task)) is not None:
            by_category[category].append(group)
    # One of a mix that never says what is correct has no accuracy, and then nor has the whole.
    judged = {name: gives_verdicts(own) for name, own in by_environment.items()}
    categories = {
        name: _summary(own, judged[own[0].task.environment])
        for name, own in sorted(by_category.items())
    }
    whole = _summary(groups, all(judged.values()))
    return replace(whole, categories=categories, measured=_recall(groups) | parts_of(groups))


def _recall(groups: Sequence[Group]) -> dict[str, float]:
    """The share of its needed tools that an episode was shown, if the rollout chooses tools."""
    shown = [
        (group.task, shown_tools(group.task, episode))
        for group in groups
        if needed_tools(group.task)
        for episode in group.episodes
    ]
    if all(len(tools) >= len(task.tools) for task, tools in shown):
        return {}
    return {"recall": fmean(recall(task, tools) for task, tools in shown)}


def _summary(groups: Sequence[Group], judged: bool) -> Evaluation:
    scored = [group for group in groups if group.episodes]
    reward = fmean(fmean(group.rewards) for group in scored) if scored else math.nan
    unscored = sum(len(group.unscored) for group in groups)
    if not judged or not scored:
        return Evaluation(None, reward, len(scored), None, unscored)
    # A reward that says `correct` only when it is must not reach 100% by leaving out the rest.
    marks = [[bool(e.reward and e.reward.correct) for e in group.episodes] for group in scored]
    samples = max(map(len, marks))
    sizes = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    pass_at = {str(k): fmean(_pass_at(k, len(task), sum(task)) for task in marks) for k in sizes}
    accuracy = fmean(map(fmean, marks))
    interval = wilson(accuracy, len(scored))
    return Evaluation(accuracy, reward, len(scored), interval, unscored, pass_at)


def _pass_at(k: int, samples: int, right: int) -> float:
    """The unbiased estimate of arXiv:2107.03374, eq. 1."""
    k = min(k, samples)
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def paired_interval(gains: Sequence[float]) -> tuple[float, float] | None:
    """For the mean of each task's gain, at 95%."""
    if len(gains) < FEWEST_FOR_AN_INTERVAL:
        return None
    margin = 1.96 * stdev(gains) / math.sqrt(len(gains))
    return fmean(gains) - margin, fmean(gains) + margin


def wilson(share: float, count: int, z: float = 1.96) -> tuple[float, float]:
    centre = share + z * z / (2 * count)
    margin = z * math.sqrt(share * (1 - share) / count + z * z / (4 * count * count))
    scale = 1 + z * z / count
    return max(0.0, (centre - margin) / scale), min(1.0, (centre + margin) / scale)
