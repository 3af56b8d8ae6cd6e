"""Does SmolLM2-135M gain from a teacher, and from itself shown the answer? On the built-in task.

    python benchmarks/distillation.py distill
    python benchmarks/distillation.py self_distill

The teacher is SmolLM2-360M after SFT on the training tasks. Its student sees those tasks with their
answers taken away, so there is no reward. Running a command again continues it.
"""

import argparse
import json
from pathlib import Path

import assistants
from learning import finish, report, strict

import callgrove as cg
from callgrove.config.overrides import parse_overrides
from callgrove.envs import assistant

TEACHER = {"model": "HuggingFaceTB/SmolLM2-360M-Instruct", "algorithm": "sft", "steps": 30}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("algorithm", choices=["distill", "self_distill"])
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs"))
    args = parser.parse_args()
    settings = {**assistant.SETTINGS, "algorithm": args.algorithm, "steps": 30}
    train = assistant.tasks(held_out=False)
    if args.algorithm == "distill":
        finish(teacher := args.out / "teacher", TEACHER | {"eval.every": 0})
        train = [cg.Task(task.id, task.messages, task.tools) for task in train]
        settings["teacher.model"] = teacher
    held_out = assistants.validation() if args.validation else assistant.tasks(held_out=True)
    settings |= {"data": {"train": train, "eval": held_out}, "checkpoint.keep": 1}
    name = [args.algorithm, *args.settings, *(["validation"] if args.validation else [])]
    finish(out := args.out / "-".join(name), settings | parse_overrides(args.settings))
    print(json.dumps(report(out, [strict])))


if __name__ == "__main__":
    main()
