"""Does the default run learn? Strict and lenient held-out accuracy, before and after.

    python benchmarks/learning.py --seed 1
    python benchmarks/learning.py --control      # no guides, and rewards shuffled within each group
    python benchmarks/learning.py mesh.shard=2   # with other settings
    python benchmarks/learning.py --easy         # plain GRPO on version 1 of the task
    python benchmarks/learning.py --out RUN      # report on a default run that is finished

Running a command again continues it.
"""

import argparse
import json
import math
import random
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import callgrove as cg
from callgrove.config.overrides import parse_overrides
from callgrove.envs import assistant

Episode = dict[str, Any]
EASY_TASK = assistant.FIRST_SETTINGS


def shuffled_grpo(groups: Sequence[cg.Group]) -> list[cg.Example]:
    def shuffled(group: cg.Group) -> cg.Group:
        rewards = [episode.reward for episode in group.episodes]
        random.Random(group.episodes[0].id).shuffle(rewards)
        episodes = (replace(e, reward=r) for e, r in zip(group.episodes, rewards, strict=True))
        return replace(group, episodes=tuple(episodes))

    return cg.advantages.grpo([shuffled(group) for group in groups if group.episodes])


def strict(episode: Episode) -> bool:
    return bool(episode["reward"]["correct"])


def lenient(episode: Episode) -> bool:
    """The reply names each right tool, then has its values, whatever the syntax, case or keys.

    Values count in the order of the tool's parameters, or each right after its own key.
    """
    text, calls = episode["turns"][-1]["reply"]["text"].lower(), episode["answer"]
    return all(_mentions(text, call) for call in calls) if calls else strict(episode)


def _mentions(text: str, call: Mapping[str, Any]) -> bool:
    _, named, rest = text.partition(call["name"])
    values = {k: rf"\b{re.escape(str(v).lower())}\b" for k, v in call["arguments"].items()}
    in_order = re.search(".*".join(values.values()), rest, re.DOTALL)
    by_key = all(re.search(rf"{key}\W+{value}", rest) for key, value in values.items())
    return bool(named and (in_order or by_key))


def paired(
    before: Sequence[Episode], after: Sequence[Episode], right: Callable[[Episode], bool]
) -> dict[str, Any]:
    """Accuracies in points, and the gain with its paired 95% interval."""
    assert [episode["task"] for episode in before] == [episode["task"] for episode in after]
    old, new = ([100.0 * right(episode) for episode in side] for side in (before, after))
    gains = [b - a for a, b in zip(old, new, strict=True)]
    gain, margin = statistics.fmean(gains), 1.96 * statistics.stdev(gains) / math.sqrt(len(gains))
    means = {"before": statistics.fmean(old), "after": statistics.fmean(new), "gain": gain}
    interval = [round(gain - margin, 1), round(gain + margin, 1)]
    return {**{key: round(value, 1) for key, value in means.items()}, "interval": interval}


def read_lines(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def finish(out: Path, settings: Mapping[str, Any]) -> None:
    """Start the run or continue it, unless it is done."""
    started = (out / "run.json").exists()
    if not started or json.loads((out / "run.json").read_text())["status"] != "finished":
        cg.train(settings, out=out, resume=started)


def training_seconds(out: Path) -> float:
    return sum(line.get("time/step", 0) for line in read_lines(out / "metrics.jsonl"))


def report(out: Path, measures: Sequence[Any] = (strict, lenient)) -> dict[str, Any]:
    before, *_, after = map(read_lines, sorted(out.glob("episodes/eval-*.jsonl")))
    figures = {"tasks": len(before), "training_minutes": round(training_seconds(out) / 60, 1)}
    return figures | {right.__name__: paired(before, after, right) for right in measures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--control", action="store_true")
    parser.add_argument("--easy", action="store_true")
    parser.add_argument("--out", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()
    name = ["control" if args.control else "learning", str(args.seed), *args.settings]
    name += ["easy"] if args.easy else []
    out = args.out or Path("runs", "-".join(name))

    control = {"advantage": shuffled_grpo, "guidance": False} if args.control else {}
    easy = EASY_TASK if args.easy else {}
    finish(out, {**easy, **parse_overrides(args.settings), "seed": args.seed, **control})
    print(json.dumps(report(out)))


if __name__ == "__main__":
    main()
