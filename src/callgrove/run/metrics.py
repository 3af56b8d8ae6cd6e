"""Turn groups and updates into the numbers that are logged."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

import numpy as np

from callgrove.algorithms.shaping import has_signal
from callgrove.chat.tools import tool_name
from callgrove.data.matching import Expected
from callgrove.records import Episode, Example, Group


def describe_groups(groups: Sequence[Group]) -> dict[str, float]:
    everyone = [(g, episode) for g in groups for episode in (*g.episodes, *g.unscored)]
    rewards = [episode.reward for _, episode in everyone if episode.reward]
    turns = [turn for _, episode in everyone for turn in episode.turns]
    series: dict[str, Iterable[float | None]] = {
        f"reward/{name}": [reward.parts.get(name) for reward in rewards]
        for name in {name: None for reward in rewards for name in reward.parts}
    }
    for reason in sorted({episode.ended for _, episode in everyone if episode.ended}):
        series[f"ended/{reason}"] = [episode.ended == reason for _, episode in everyone]
    series |= {
        "episodes/turns": (len(episode.turns) for _, episode in everyone),
        "reward/mean": (reward.value for reward in rewards),
        "reward/correct": (reward.correct for reward in rewards),
        "reward/baseline": (
            g.baseline.reward.value for g in groups if g.baseline and g.baseline.reward
        ),
        "groups/no_signal": (not has_signal(g) for g in groups if _size(g) > 1),
        "replies/tokens": (len(turn.sampled_ids) for turn in turns),
        "replies/truncated": (turn.finish_reason == "length" for turn in turns),
        "replies/malformed": (turn.reply.parse_error is not None for turn in turns),
        "tools/expected_not_shown": (_hid_a_tool(group, episode) for group, episode in everyone),
    }
    present = {key: [v for v in values if v is not None] for key, values in series.items()}
    return {
        "reward/mean": math.nan,
        **{key: fmean(values) for key, values in present.items() if values},
        "episodes/scored": len(rewards),
        "episodes/unscored": len(everyone) - len(rewards),
        "groups/single": sum(len(group.episodes) == 1 < _size(group) for group in groups),
    }


def combine(updates: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The metrics of several optimiser steps as those of one training step."""
    series = defaultdict(list)
    for update in updates:
        for key, value in update.items():
            series[key].append(value)
    counts = ("tokens/", "updates/", "time/", "critic/tokens/", "critic/updates/", "dropped/")
    return {
        key: sum(values)
        if key.startswith(counts)
        else (max if key.endswith("/max") else fmean)(values)
        for key, values in series.items()
    }


def explained_variance(examples: Sequence[Example]) -> float:
    """1 when the critic's values are its targets, and 0 when they are no better than a constant."""
    targets = np.array([target for example in examples for target in example.targets or ()])
    values = np.array([v for example in examples for t in example.turns for v in t.values or ()])
    if len(targets) < 2 or targets.var() < 1e-12:
        return math.nan
    return float(1 - (targets - values).var() / targets.var())


def _size(group: Group) -> int:
    return len(group.episodes) + len(group.unscored)


def _hid_a_tool(group: Group, episode: Episode) -> bool | None:
    answer = group.task.answer if isinstance(group.task.answer, list) else []
    expected = {call.name for call in answer if isinstance(call, Expected)}
    shown = {tool_name(tool) for turn in episode.turns for tool in turn.tools}
    return not expected <= shown if expected and episode.turns else None
