"""Time whole training steps beside TRL's trainers, on the CPU.

    pip install -c constraints.txt -e '.[bench]'
    python benchmarks/step_time.py --workload toolbox --json

The method is in docs/performance.md.
"""

import argparse
import json
import os
import sys
from importlib.util import find_spec
from statistics import median
from typing import Any

from arithmetic import ceiling
from jobs import Job, TrainerFailed, make_job, measure, repeated, steps_of
from workloads import WORKLOADS

from callgrove import Config, InputError


def tune_peer(job: Job, *, may_batch: bool = True) -> dict[str, Any]:
    """TRL's fastest settings: in RL from a step of one task, and otherwise from the whole."""
    is_rl = job["algorithm"] == "grpo"
    steps = [tasks[:1] for tasks in job["steps"]] if is_rl else job["steps"]
    trial = {**job, "trainer": "trl", "steps": steps, "continuous_batching": False}
    times: dict[int, float] = {}
    for size in (1, 2, 4, 8):
        times[size] = measure({**trial, "micro_batch": size})["s"]
        if times[size] > 1.15 * min(times.values()):  # Padding only grows from here.
            break
    best, batching = min(times, key=times.__getitem__), float("inf")
    if is_rl and may_batch:
        try:
            batching = measure({**trial, "micro_batch": best, "continuous_batching": True})["s"]
        except TrainerFailed as error:
            print(f"Continuous batching is left off. {error}", file=sys.stderr)
    return {"micro_batch": best, "continuous_batching": batching < times[best]}


def with_share(ours: dict[str, float]) -> dict[str, float]:
    gflops = ceiling() / 1e9
    share = ours["update_gflop"] / ours["update_s"] / gflops
    return {**ours, "ceiling_gflops": gflops, "share_of_ceiling": share}


def summary(pairs: list[dict[str, dict[str, float]]]) -> dict[str, Any]:
    figures: dict[str, Any] = {
        f"{side}_{key}": round((max if key == "rss_gb" else median)(p[side][key] for p in pairs), 2)
        for side, own in pairs[0].items()
        for key in own
    }
    if "peer" in pairs[0]:
        ratios = [pair["peer"]["s"] / pair["ours"]["s"] for pair in pairs]
        figures |= {"ratio": round(median(ratios), 2), "pair_ratios": [round(r, 2) for r in ratios]}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workload", choices=WORKLOADS, default="toolbox")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--model", default=Config().model)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--alone", action="store_true", help="without TRL")
    parser.add_argument("--peer-micro-batch", type=int, help="use this, and skip the tuning")
    parser.add_argument("--peer-continuous-batching", action="store_true", help="with the above")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if not args.alone and find_spec("trl") is None:
        sys.exit("TRL is not installed: pip install -c constraints.txt -e '.[bench]'")

    job = make_job(args.model, WORKLOADS[args.workload], args.threads)
    sides, peer = {"ours": {**job, "trainer": "callgrove"}}, None
    if not args.alone:
        given = args.peer_micro_batch, args.peer_continuous_batching
        peer = dict(zip(("micro_batch", "continuous_batching"), given, strict=True))
        peer = peer if args.peer_micro_batch else tune_peer(job)
        sides["peer"] = {**job, **peer, "trainer": "trl"}
    steps = zip(*(steps_of(repeated(side, args.pairs)) for side in sides.values()), strict=True)
    pairs = [dict(zip(sides, (with_share(ours), *peers), strict=True)) for ours, *peers in steps]
    result = {"workload": args.workload, **summary(pairs), "peer_settings": peer}
    print(json.dumps(result) if args.json else "\n".join(f"{k}: {v}" for k, v in result.items()))


if __name__ == "__main__":
    try:
        main()
    except (InputError, TrainerFailed) as error:
        sys.exit(str(error))
