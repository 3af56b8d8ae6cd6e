"""Time whole training steps beside TRL's trainers.

    pip install -c constraints.txt -e '.[bench]'
    python benchmarks/step_time.py --workload toolbox --json
    python benchmarks/step_time.py --device cuda --size 1.5b    # random weights of that size

The method is in docs/performance.md.
"""

import argparse
import json
import math
import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from arithmetic import ceiling
from jobs import SAMPLES, Job, TrainerFailed, make_job, measure, repeated, steps_of
from random_models import SIZES, save_random_model
from transformers import AutoTokenizer
from workloads import WORKLOADS

from callgrove import Config, InputError

PEER_SAMPLING = ("whole", "by_group", "continuous")
PEER_MICRO_BATCHES = {"cpu": (1, 2, 4, 8), "cuda": (2, 4, 8, 16, 32)}
PEER_GB = {"cpu": 8, "cuda": math.inf}
"""Both trainers are in memory at once, and a whole step takes more than a trial."""


def fastest_micro_batch(job: Job) -> int:
    """TRL's: in RL on a CPU from a step of one task, and otherwise from the whole."""
    device, steps, samples = job["device"], job["steps"], 1
    if job["algorithm"] == "grpo":
        steps, samples = [tasks[:1] for tasks in steps] if device == "cpu" else steps, SAMPLES
    times: dict[int, float] = {}
    for size in PEER_MICRO_BATCHES[device]:
        if size > len(steps[0]) * samples:
            break
        try:
            found = measure({**job, "trainer": "trl", "steps": steps, "micro_batch": size})
        except TrainerFailed as error:
            if not times:
                raise
            print(f"A micro-batch of {size} is left out. {error}", file=sys.stderr)
            break
        if times and found["peak_gb"] > PEER_GB[device]:
            break
        times[size] = found["s"]
        if times[size] > min(times.values()):  # Padding only grows from here.
            break
    return min(times, key=times.__getitem__)


def fastest_sampling(job: Job, ways: Sequence[str] = PEER_SAMPLING) -> str:
    """TRL's, from whole steps, since it depends on how the prompts differ."""
    times: dict[str, float] = {}
    for way in ways:
        try:
            times[way] = measure({**job, "trainer": "trl", "sampling": way})["s"]
        except TrainerFailed as error:
            print(f"{way} sampling is left out. {error}", file=sys.stderr)
    return min(times, key=times.__getitem__)


def with_share(ours: dict[str, float], device: str) -> dict[str, float]:
    gflops = ceiling(device) / 1e9
    share = ours["update_gflop"] / ours["update_s"] / gflops
    return {**ours, "ceiling_gflops": gflops, "share_of_ceiling": share}


def summary(pairs: list[dict[str, dict[str, float]]]) -> dict[str, Any]:
    figures: dict[str, Any] = {
        f"{side}_{key}": round(
            (max if key == "peak_gb" else median)(p[side][key] for p in pairs), 2
        )
        for side, own in pairs[0].items()
        for key in own
    }
    if "peer" in pairs[0]:
        ratios = [pair["peer"]["s"] / pair["ours"]["s"] for pair in pairs]
        figures |= {"ratio": round(median(ratios), 2), "pair_ratios": [round(r, 2) for r in ratios]}
    if "flat" in pairs[0]:
        figures["by_the_tree"] = round(median(p["flat"]["s"] / p["ours"]["s"] for p in pairs), 2)
    if "earlier" in pairs[0]:
        gains = [round(pair["earlier"]["s"] / pair["ours"]["s"], 2) for pair in pairs]
        figures |= {"gain": median(gains), "pair_gains": gains}
    return figures


def compare(model: str, args: argparse.Namespace) -> dict[str, Any]:
    job = make_job(model, WORKLOADS[args.workload], args.threads, args.device)
    sides, peer = {"ours": {**job, "trainer": "callgrove"}}, None
    if not args.alone:
        peer = {"micro_batch": args.peer_micro_batch or fastest_micro_batch(job)}
        if job["algorithm"] == "grpo":
            peer["sampling"] = args.peer_sampling or fastest_sampling(job | peer)
        sides["peer"] = {**job, **peer, "trainer": "trl"}
    if args.flat:
        sides["flat"] = {**sides["ours"], "settings": {"tree": False}}
    if args.beside:
        sides["earlier"] = {**sides["ours"], "checkout": str(args.beside.resolve())}
    steps = zip(*(steps_of(repeated(side, args.pairs)) for side in sides.values()), strict=True)
    shared = ((with_share(ours, args.device), *peers) for ours, *peers in steps)
    pairs = [dict(zip(sides, step, strict=True)) for step in shared]
    return {"workload": args.workload, **summary(pairs), "peer_settings": peer}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workload", choices=WORKLOADS, default="toolbox")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--model", default=Config().model)
    parser.add_argument("--size", choices=SIZES, help="random weights, with --model's tokenizer")
    parser.add_argument("--device", choices=PEER_GB, default="cpu", help="cuda runs in bf16")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--alone", action="store_true", help="without TRL")
    parser.add_argument("--beside", type=Path, help="also time this checkout of another commit")
    parser.add_argument("--flat", action="store_true", help="also time ours with tree=false")
    parser.add_argument("--peer-micro-batch", type=int, help="use this, and skip the tuning")
    parser.add_argument("--peer-sampling", choices=PEER_SAMPLING, help="the same")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if not args.alone and find_spec("trl") is None:
        sys.exit("TRL is not installed: pip install -c constraints.txt -e '.[bench]'")

    torch.set_num_threads(args.threads)  # For the ceiling.
    with TemporaryDirectory() as folder:
        if args.size:
            save_random_model(args.size, AutoTokenizer.from_pretrained(args.model), Path(folder))
        result = compare(folder if args.size else args.model, args)
    print(json.dumps(result) if args.json else "\n".join(f"{k}: {v}" for k, v in result.items()))


if __name__ == "__main__":
    try:
        main()
    except (InputError, TrainerFailed) as error:
        sys.exit(str(error))
