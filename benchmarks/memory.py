"""Peak memory and step time of full, LoRA and QLoRA training, beside TRL's, on the CPU.

    pip install -c constraints.txt -e '.[bench]'
    python benchmarks/memory.py
    python benchmarks/memory.py --model HuggingFaceTB/SmolLM2-360M-Instruct --alone lora qlora

The method is in docs/performance.md.
"""

import argparse
import json
import os
import sys
from typing import Any

from jobs import SAMPLES, TrainerFailed, make_job, measure
from workloads import Workload, long_prompts

from callgrove import Config, InputError

MODES = {"full": {}, "lora": {"lora_rank": 16}, "qlora": {"lora_rank": 16, "bits": 4}}
# Ways for TRL to hold less while it samples. The one with the lowest peak in a trial is used.
PEER_SAMPLING = {
    "whole": {},
    "chunked": {"generation_kwargs": {"prefill_chunk_size": 64}},
    "continuous": {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {
            "max_memory_percent": 0.02,
            "max_batch_tokens": 256,
        },
    },
}


def ours(job: dict[str, Any], mode: str) -> dict[str, Any]:
    lora = {"rank": MODES[mode].get("lora_rank", 0), "bits": MODES[mode].get("bits", 0)}
    frugal = {"optim.bits": 8, "kept_tokens": 0, "micro_batch_tokens": 1024}
    frugal["sampling.cache_tokens"] = 1280
    return {**job, "trainer": "callgrove", "settings": {"lora": lora, **frugal}}


def peer(job: dict[str, Any], mode: str, sampling: str) -> dict[str, Any]:
    """One sequence at a time in the update, and one group at a time in sampling."""
    frugal = {"gradient_checkpointing": True, "optim": "adamw_bnb_8bit"}
    settings = {**frugal, "steps_per_generation": SAMPLES, **PEER_SAMPLING[sampling]}
    shape = {"micro_batch": 1, **MODES[mode]}
    return {**job, "trainer": "trl", **shape, "settings": settings}


def most_frugal_sampling(job: dict[str, Any]) -> str:
    trial, peaks = {**job, "steps": [tasks[:1] for tasks in job["steps"]]}, {}
    for name in PEER_SAMPLING:
        try:
            peaks[name] = measure(peer(trial, "lora", name))["peak_gb"]
        except TrainerFailed as error:
            print(f"{name} sampling is left out. {error}", file=sys.stderr)
    return min(peaks, key=peaks.__getitem__)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("modes", nargs="*", default=list(MODES), metavar="|".join(MODES))
    parser.add_argument("--model", default=Config().model)
    parser.add_argument("--alone", action="store_true", help="without TRL")
    parser.add_argument("--peer-sampling", choices=PEER_SAMPLING, help="skips the trial")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    args = parser.parse_args()
    job = make_job(args.model, Workload(long_prompts), args.threads)
    sampling = None if args.alone else args.peer_sampling or most_frugal_sampling(job)
    for mode in args.modes:
        sides = {"ours": ours(job, mode)} | (
            {"peer": peer(job, mode, sampling)} if sampling else {}
        )
        found = {f"{who}_{k}": v for who, side in sides.items() for k, v in measure(side).items()}
        if sampling:
            found["ratio"] = found["peer_s"] / found["ours_s"]
        figures = {key: round(value, 2) for key, value in found.items()}
        print(json.dumps({"mode": mode, **figures, "peer_sampling": sampling}), flush=True)


if __name__ == "__main__":
    try:
        main()
    except (InputError, TrainerFailed) as error:
        sys.exit(str(error))
