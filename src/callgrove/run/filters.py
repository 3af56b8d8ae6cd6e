"""The `filter` settings: what is sampled and not trained on."""

import logging
from collections.abc import Iterator, Sequence

from callgrove.algorithms.shaping import has_signal, most_varied
from callgrove.config import Config
from callgrove.records import Example, Group

_log = logging.getLogger(__name__)


def filled(batches: Iterator[list[Group]], config: Config) -> tuple[list[Group], dict[str, float]]:
    """One step's groups."""
    if config.filter.no_signal:
        groups, rounds = _refilled(batches, config)
    elif config.filter.keep < 1:
        groups, rounds = next(batches), 1
    else:
        return next(batches), {}
    kept = most_varied(groups, config.filter.keep)
    return kept, {
        "groups/rounds": rounds,
        "dropped/groups": rounds * config.tasks_per_step - len(kept),
    }


def thinned(groups: Sequence[Group], config: Config) -> tuple[list[Group], dict[str, float]]:
    """The same for groups that were played elsewhere, in whose place none can be sampled."""
    kept = [group for group in groups if has_signal(group) or not config.filter.no_signal]
    kept = most_varied(kept, config.filter.keep) if config.filter.keep < 1 else kept
    return kept, {"dropped/groups": len(groups) - len(kept)}


def _refilled(batches: Iterator[list[Group]], config: Config) -> tuple[list[Group], int]:
    """DAPO's dynamic sampling (arXiv:2503.14476), and how many batches it took."""
    wanted, rounds = config.tasks_per_step, 0
    kept: list[Group] = []
    while len(kept) < wanted and rounds < config.filter.rounds:
        kept += filter(has_signal, next(batches))
        rounds += 1
    if len(kept) < wanted:
        _log.warning(
            "After filter.rounds=%d batches, only %d groups of %d have rewards that differ, and "
            "the step has no more. The tasks are too easy or too hard for this model.",
            *(rounds, len(kept), wanted),
        )
    return kept[:wanted], rounds


def without_truncated(
    examples: Sequence[Example], config: Config
) -> tuple[Sequence[Example], dict[str, float]]:
    """Their rewards have already counted in the others' advantages."""
    if not config.filter.truncated:
        return examples, {}
    kept = [e for e in examples if all(turn.finish_reason == "stop" for turn in e.turns)]
    return kept, {"dropped/truncated": len(examples) - len(kept)}
