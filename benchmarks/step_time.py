"""Time whole training steps (sample, score, update) beside TRL's GRPOTrainer, on the CPU.

    pip install -c constraints.txt -e '.[bench]'
    python benchmarks/step_time.py --workload toolbox --json

The method is in docs/performance.md.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

from workloads import DATA, TASKS, WORKLOADS

from callgrove import Config, InputError, Task
from callgrove.models.loading import load_chat

SAMPLES, NEW_TOKENS = 8, 32
HERE = Path(__file__).resolve().parent


class TrainerFailed(Exception):
    pass


def measure(job: dict[str, Any]) -> dict[str, float]:
    """The last step's time and the peak memory of one trainer, in a process of its own."""
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, "job.json"), Path(scratch, "result.json")]
        files[0].write_text(json.dumps(job))
        command = [sys.executable, HERE / "trainers.py", *files]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise TrainerFailed(f"{job['trainer']} failed:\n{done.stderr[-1500:]}")
        result = json.loads(files[1].read_text())
    wanted = [task["tokens"] + NEW_TOKENS for batch in job["steps"] for task in batch] * SAMPLES
    if sorted(result["lengths"]) != sorted(wanted):
        raise TrainerFailed(f"{job['trainer']} did not do the work that it was given.")
    figures = {"s": result["seconds"][-1], "rss_gb": result["rss_gb"]}
    shown = {key: job[key] for key in ("micro_batch", "continuous_batching") if key in job}
    print(job["trainer"], shown, {k: round(v, 2) for k, v in figures.items()}, file=sys.stderr)
    return figures


def tune_peer(job: dict[str, Any]) -> dict[str, Any]:
    """TRL's fastest settings, from a step of one task with each."""
    trial = {**job, "trainer": "trl", "steps": [job["steps"][-1][:1]], "continuous_batching": False}
    times = {size: measure({**trial, "micro_batch": size})["s"] for size in (1, 2, 4, 8)}
    best = min(times, key=times.__getitem__)
    try:
        batching = measure({**trial, "micro_batch": best, "continuous_batching": True})["s"]
    except TrainerFailed as error:
        print(f"Continuous batching is left off. {error}", file=sys.stderr)
        batching = float("inf")
    return {"micro_batch": best, "continuous_batching": batching < times[best]}


def make_job(model: str, workload: Callable[..., list[Task]], threads: int) -> dict[str, Any]:
    template, _ = load_chat(Config(model=model))

    def entry(task: Task) -> dict[str, Any]:
        prompt = template.render(task.messages, task.tools)
        shown = {"messages": task.messages, "tools": task.tools}
        return {**shown, "text": prompt.text, "tokens": len(prompt.ids)}

    # A short first step loads the kernels and allocates the optimiser, and is not timed.
    warm_up = [Task(str(n), [{"role": "user", "content": str(n)}]) for n in range(TASKS)]
    steps = [warm_up, workload(template)]
    shape = {"samples": SAMPLES, "new_tokens": NEW_TOKENS, "threads": threads}
    return {"model": model, "steps": [list(map(entry, tasks)) for tasks in steps], **shape}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workload", choices=WORKLOADS, default="toolbox")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--model", default=Config().model)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--data", type=Path, default=DATA, help="the folder that holds bfcl/")
    parser.add_argument("--peer-micro-batch", type=int, help="use this, and skip the tuning")
    parser.add_argument("--peer-continuous-batching", action="store_true", help="with the above")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if find_spec("trl") is None:
        sys.exit("TRL is not installed: pip install -c constraints.txt -e '.[bench]'")

    job = make_job(args.model, partial(WORKLOADS[args.workload], data=args.data), args.threads)
    peer = {
        "micro_batch": args.peer_micro_batch,
        "continuous_batching": args.peer_continuous_batching,
    }
    peer = peer if args.peer_micro_batch else tune_peer(job)
    sides = {"ours": {**job, "trainer": "callgrove"}, "peer": {**job, **peer, "trainer": "trl"}}
    pairs = [{name: measure(side) for name, side in sides.items()} for _ in range(args.pairs)]
    figures = {
        f"{name}_{key}": round(median(pair[name][key] for pair in pairs), 2)
        for key in ("s", "rss_gb")
        for name in sides
    }
    result = {
        "workload": args.workload,
        "ratio": round(figures["peer_s"] / figures["ours_s"], 2),
        **figures,
        "pair_ratios": [round(pair["peer"]["s"] / pair["ours"]["s"], 2) for pair in pairs],
        "prompt_tokens": [task["tokens"] for task in job["steps"][-1]],
        "peer_settings": peer,
    }
    print(json.dumps(result) if args.json else "\n".join(f"{k}: {v}" for k, v in result.items()))


if __name__ == "__main__":
    try:
        main()
    except (InputError, TrainerFailed) as error:
        sys.exit(str(error))
