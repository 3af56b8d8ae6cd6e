"""How near are `plan`'s estimates? Each is printed first, and then its run is measured.

python benchmarks/estimates.py
python benchmarks/estimates.py --device cuda    # random weights, with --tokenizer's vocabulary
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from learning import read_lines
from random_models import SIZES, save_random_model
from transformers import AutoTokenizer

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
RUNS = {
    "cpu": {
        "135M, QLoRA": [SMALL, "lora.rank=16", "lora.bits=4"],
        "135M, SFT with LoRA": [SMALL, "algorithm=sft", "lora.rank=16"],
        "135M, the default": [SMALL, "algorithm=grpo"],
        "360M, LoRA": [LARGE, "algorithm=grpo", "lora.rank=16"],
        "135M, PPO without recompute": [SMALL, "algorithm=ppo", "recompute=false"],
        "360M, all weights": [LARGE, "algorithm=grpo"],
    },
    "cuda": {
        "0.5B, all weights": ["0.5b"],
        "1.5B, all weights": ["1.5b"],
        "7B, LoRA": ["7b", "lora.rank=16"],
        "7B, QLoRA": ["7b", "lora.rank=16", "lora.bits=4"],
    },
}
# The second step is the first that samples beside the optimiser's state.
SHORT = {
    "cpu": "steps=2 data.held_out=16 data.built_in=1 sampling.max_tokens=24",
    # Random weights earn no reward, so only an entropy bonus gives them a gradient.
    "cuda": "steps=3 eval.every=0 algorithm=grpo loss.entropy=0.01 tasks_per_step=32 "
    "sampling.max_tokens=64 checkpoint.every=0",
}
COMMAND = [sys.executable, "-m", "callgrove"]
WITH_GPU_PEAK = (
    "import atexit, runpy, torch; "
    "atexit.register(lambda: print(torch.cuda.max_memory_allocated())); "
    "runpy.run_module('callgrove', run_name='__main__')"
)


def peak_gb(words: list[str], device: str) -> float:
    """Of the process on a CPU, and of its tensors on a GPU."""
    if device == "cuda":
        printed = subprocess.check_output([sys.executable, "-c", WITH_GPU_PEAK, *words])
        return int(printed.split()[-1]) / 1e9
    with subprocess.Popen([*COMMAND, *words]) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{words} failed.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def compare(name: str, words: list[str], device: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        words = [*words, *SHORT[device].split(), f"device={device}"]
        command = [*COMMAND, "plan", *words, "--json", f"--out={scratch}/plan.toml"]
        plan = json.loads(subprocess.check_output(command, cwd=scratch))
        estimate = plan["memory"]["per_device_gb"]
        if device == "cuda":  # CUDA's own memory is in no tensor.
            estimate -= plan["memory"]["parts_gb"]["runtime"]
        estimates = {"gb": round(estimate, 2), "s": plan["time"]["step_seconds"]}
        print(json.dumps({"run": name, "estimated": estimates}), flush=True)
        peak = peak_gb(["train", plan["path"], f"out={scratch}/run"], device)
        lines = read_lines(Path(scratch, "run", "metrics.jsonl"))
    seconds = [line["time/step"] for line in lines if "loss" in line]
    measured = {"gb": round(peak, 2), "s": round(seconds[-1], 1)}
    error = f"{estimate / peak - 1:+.0%}"
    print(json.dumps({"run": name, "measured": measured, "error": error}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=RUNS, default="cpu")
    parser.add_argument("--tokenizer", default=SMALL)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name, (model, *words) in RUNS[args.device].items():
            if model in SIZES:
                if not (folder := Path(scratch, model)).exists():
                    save_random_model(model, AutoTokenizer.from_pretrained(args.tokenizer), folder)
                model = str(folder)
            compare(name, [f"model={model}", *words], args.device)


if __name__ == "__main__":
    main()
