"""Run the held-out tasks."""

import logging
from collections.abc import Callable, Sequence

from callgrove.errors import InputError
from callgrove.protocols import Rollout
from callgrove.records import Group, Task
from callgrove.rollouts.collector import Collector
from callgrove.run.metrics import describe_groups
from callgrove.run.report import progress_bar

_log = logging.getLogger(__name__)


def run_held_out(
    collector: Collector,
    rollout: Rollout,
    tasks: Sequence[Task],
    check_stop: Callable[[], None] = lambda: None,
) -> list[Group]:
    if not tasks:
        raise InputError("There are no held-out tasks. Set data.eval=FILE or data.held_out=N.")
    with progress_bar(f"Evaluating {len(tasks)} tasks", len(tasks)) as advance:

        def poll(done: int) -> None:
            advance(done)
            check_stop()

        groups = collector.collect(rollout, tasks, batch=None, poll=poll)
    metrics = describe_groups(groups)
    if not metrics["episodes/scored"]:
        raise InputError(f"No held-out task could be scored. {groups[0].unscored[0].error}")
    if (share := metrics["replies/truncated"]) > 0.5:
        _log.warning("%.0f%% of the replies were cut off by sampling.max_tokens.", 100 * share)
    if share := metrics.get("tools/expected_not_shown", 0.0):
        _log.warning("The expected tool was not shown in %.0f%% of these tasks.", 100 * share)
    return groups
