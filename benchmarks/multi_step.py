"""Does RL teach tasks of several steps? FrozenLake starts from a short supervised run.

    python benchmarks/multi_step.py                     # all of them, and then the plot
    python benchmarks/multi_step.py frozen-lake:gigpo

Running it again continues it. Results go to docs/curves/agents.json.
"""

import argparse
import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import curves
from learning import finish, read_lines, report, strict

import callgrove as cg
from callgrove.envs.built_in.frozen_lake import RULES, Lake
from callgrove.envs.built_in.grid import MOVES
from callgrove.training.setup.prepare import load_splits
from callgrove.training.setup.resolving import as_config

RUNS = ["household:guided_grpo", "frozen-lake:grpo", "frozen-lake:gigpo", "frozen-lake:step_ppo"]
FOLDER = Path("runs", "agents")
SHARED = {"data.held_out": 200, "checkpoint.keep": 1}


def random_moves(tasks: Sequence[cg.Task]) -> Iterator[dict[str, Any]]:
    """They show the form of an answer, and nothing of how to play."""
    for task, move in zip(tasks[:64], random.Random(0).sample([*MOVES] * 16, 64), strict=True):
        seen = Lake(task.messages[-1]["content"], "words").seen()
        said = {"system": RULES, "user": seen, "assistant": move}
        yield {"messages": [{"role": role, "content": text} for role, text in said.items()]}


def warm_start(recipe: str) -> Path:
    """On training tasks alone."""
    rows = list(random_moves(load_splits(as_config(recipe, SHARED)).train))
    settings = {"algorithm": "sft", "data": rows, "eval.every": 0, "recompute": False}
    finish(out := FOLDER / f"{recipe}-warm", settings | {"tasks_per_step": len(rows) // 8})
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="RECIPE:ALGORITHM", default=RUNS)
    for name in parser.parse_args().names:
        recipe, algorithm = name.split(":")
        settings = SHARED | {"algorithm": algorithm}
        if recipe == "frozen-lake":  # It has no solver.
            settings["model"] = warm_start(recipe)
        finish(out := FOLDER / f"{recipe}-{algorithm}", as_config(recipe, settings).given())
        lines = [line for line in read_lines(out / "metrics.jsonl") if "reward/mean" in line]
        held_out = report(out, [strict])
        print(name, json.dumps(held_out), flush=True)
        curves.keep("agents", name, {"reward": [line["reward/mean"] for line in lines]}, held_out)
    curves.draw_rl("agents")


if __name__ == "__main__":
    main()
