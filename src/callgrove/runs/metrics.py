"""Turn groups and updates into the numbers that are logged."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from callgrove.advantages.roles import has_signal, spread
from callgrove.chat.tools import tool_name
from callgrove.data.matching import Expected
from callgrove.protocols import CRITIC
from callgrove.records import MAIN, Episode, Example, Group
from callgrove.runs.collapse import prompt_dependence, repeats

SETS = "sets"
"""What the keys of `eval.sets` begin with."""


def describe_groups(groups: Sequence[Group]) -> dict[str, float]:
    """The metrics of sampled episodes. Each entry of `series` is logged as its mean."""
    # A rollout may give replies in any episode, and those say nothing of the model.
    groups = [replace(g, episodes=tuple(e for e in g.episodes if not e.is_guide)) for g in groups]
    everyone = [(g, episode) for g in groups for episode in (*g.episodes, *g.unscored)]
    rewards = [episode.reward for _, episode in everyone if episode.reward]
    turns = [turn for _, episode in everyone for turn in episode.trained_turns]
    judged = {group.task.environment for group in groups if gives_verdicts([group])}
    series: dict[str, Iterable[float | None]] = {}
    for reason in sorted({episode.ended for _, episode in everyone if episode.ended}):
        series[f"ended/{reason}"] = [episode.ended == reason for _, episode in everyone]
    for role in sorted({role for reward in rewards for role in reward.by_role}):
        series[f"roles/{role}/reward"] = [reward.by_role.get(role) for reward in rewards]
    series |= {
        "episodes/turns": (len(episode.turns) for _, episode in everyone),
        "reward/mean": (reward.value for reward in rewards),
        "reward/correct": (
            bool(episode.reward.correct)  # As in evaluation: no verdict is not a right answer.
            for group, episode in everyone
            if episode.reward and group.task.environment in judged
        ),
        "reward/baseline": (
            g.baseline.reward.value for g in groups if g.baseline and g.baseline.reward
        ),
        "groups/no_signal": (not has_signal(g) for g in groups if _size(g) > 1),
        "groups/guided": (group.guide is not None for group in groups),
        "reward/spread": (spread(g) for g in groups if len(g.episodes) > 1),
        "replies/repeated": (repeat for _, episode in everyone for repeat in repeats(episode)),
        "replies/prompt_dependence": [prompt_dependence(groups)],
        "replies/tokens": (len(turn.sampled_ids) for turn in turns),
        "replies/surprise": (-logprob for turn in turns for logprob in turn.logprobs),
        "replies/truncated": (turn.finish_reason == "length" for turn in turns),
        "replies/malformed": (turn.reply.parse_error is not None for turn in turns),
        "tools/expected_not_shown": (_hid_a_tool(group, episode) for group, episode in everyone),
    }
    present = {key: [v for v in values if v is not None] for key, values in series.items()}
    return {
        "reward/mean": math.nan,
        **parts_of(groups),
        **{key: fmean(values) for key, values in present.items() if values},
        "episodes/scored": len(rewards),
        "episodes/unscored": len(everyone) - len(rewards),
        "groups/single": sum(len(group.episodes) == 1 < _size(group) for group in groups),
    }


def parts_of(groups: Sequence[Group]) -> dict[str, float]:
    """The mean of each part of the rewards, over the episodes that have it."""
    parts = defaultdict(list)
    for episode in (episode for group in groups for episode in group.episodes):
        for name, value in episode.reward.parts.items() if episode.reward else ():
            parts[_key_of_part(name)].append(value)
    return {key: fmean(values) for key, values in parts.items()}


def describe_environments(groups: Sequence[Group]) -> dict[str, float]:
    """The metrics of `describe_groups` for each environment of a mix."""
    by_name = defaultdict(list)
    for group in groups:
        by_name[group.task.environment].append(group)
    return {
        f"envs/{name}/{key}": value
        for name in sorted(filter(None, by_name))
        for key, value in describe_groups(by_name[name]).items()
    }


def gives_verdicts(groups: Sequence[Group]) -> bool:
    return any(e.reward and e.reward.correct is not None for g in groups for e in g.episodes)


def prefix_of(model: str) -> str:
    """What the names of a model's own metrics begin with."""
    return {MAIN: "", CRITIC: "critic/"}.get(model, f"policies/{model}/")


def combine(updates: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The metrics of several optimiser steps as those of one training step."""
    series = defaultdict(list)
    for update in updates:
        for key, value in update.items():
            series[key].append(value)
    counts = re.compile(r"(critic/|policies/\w+/)?(tokens|updates|time|dropped)/")
    return {
        key: sum(values) if counts.match(key) else (max if key.endswith("/max") else fmean)(values)
        for key, values in series.items()
    }


def explained_variance(examples: Sequence[Example]) -> float:
    """1 when the critic's values are its targets, and 0 when they are no better than a constant."""
    targets = np.array([target for example in examples for target in example.targets or ()])
    values = np.array([v for example in examples for t in example.turns for v in t.values or ()])
    if len(targets) < 2 or targets.var() < 1e-12:
        return math.nan
    return float(1 - (targets - values).var() / targets.var())


def _key_of_part(name: str) -> str:
    is_taken = name in ("mean", "correct", "spread", "baseline", "shaped")
    return f"reward/parts/{name}" if is_taken else f"reward/{name}"


def _size(group: Group) -> int:
    return len(group.episodes) + len(group.unscored)


def _hid_a_tool(group: Group, episode: Episode) -> bool | None:
    answer = group.task.answer if isinstance(group.task.answer, list) else []
    expected = {call.name for call in answer if isinstance(call, Expected)}
    if not expected or not episode.turns:
        return None
    if shown := {tool_name(tool) for turn in episode.trained_turns for tool in turn.tools}:
        return not expected <= shown
    # With none listed, the prompt itself may describe them.
    prompt = "\n".join(message["content"] for message in episode.last_turn.messages)
    return not all(name in prompt for name in expected)


def by_set(measured: Mapping[str, float], prefix: str = "") -> dict[str, dict[str, float]]:
    """The figures of each of `eval.sets`, from keys such as `sets/math/accuracy`."""
    found: dict[str, dict[str, float]] = {}
    for key, value in measured.items():
        if key.startswith(f"{prefix}{SETS}/"):
            *_, name, figure = key.split("/")
            found.setdefault(name, {})[figure] = value
    return found


def describe_change(figures: Mapping[str, float]) -> str:
    """A set's change since step 0: in points of accuracy, or else in reward."""
    interval = [figures[key] for key in ("low", "high") if key in figures]
    return describe_gain(figures["change"], interval, of_accuracy="accuracy" in figures)


def describe_gain(gain: float, interval: Sequence[float] | None, *, of_accuracy: bool) -> str:
    form = "+.1%" if of_accuracy else "+.3f"
    change, *ends = (format(value, form).removesuffix("%") for value in (gain, *(interval or ())))
    text = f"{change} {'points' if of_accuracy else 'in reward'}"
    return f"{text} (paired 95%: {ends[0]} to {ends[1]})" if ends else text


def numbers_in(line: Mapping[str, object]) -> dict[str, float]:
    """The finite numbers of a line of metrics, which a chart can show."""
    numbers = {k: v for k, v in line.items() if isinstance(v, int | float) and math.isfinite(v)}
    return {key: float(value) for key, value in numbers.items() if key != "step"}
