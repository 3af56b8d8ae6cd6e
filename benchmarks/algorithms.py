"""Does each RL algorithm learn the easy task? Each is run with its own defaults.

    python benchmarks/algorithms.py              # all of them, and then the plot
    python benchmarks/algorithms.py ppo rloo

Running it again continues it. Results go to docs/curves/rl.json, which the plot is drawn from.
"""

import argparse
import json
from pathlib import Path

import curves
from learning import EASY_TASK, finish, read_lines, report

from callgrove.config import OFFLINE
from callgrove.config.presets import PRESETS, WITH_TEACHER

# Without `recompute` the gradient is the same, and a step is faster.
SETTINGS = {"steps": 20, "recompute": False, "micro_batch_tokens": 2048, "checkpoint.keep": 1}


def main() -> None:
    others = (*OFFLINE, *WITH_TEACHER, "guided_grpo", "gigpo", "step_ppo", "starpo")
    known = [name for name in PRESETS if name not in others]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="ALGORITHM", default=known)
    for name in parser.parse_args().names:
        finish(out := Path("runs", "algorithms", name), EASY_TASK | SETTINGS | {"algorithm": name})
        lines = [line for line in read_lines(out / "metrics.jsonl") if "reward/mean" in line]
        held_out = report(out)
        print(name, json.dumps(held_out), flush=True)
        curves.keep("rl", name, {"reward": [line["reward/mean"] for line in lines]}, held_out)
    curves.draw_rl()


if __name__ == "__main__":
    main()
