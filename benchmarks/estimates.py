"""How near are `plan`'s estimates? All are printed first, and then each run is measured.

python benchmarks/estimates.py
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from learning import read_lines

SMALL, LARGE = (f"model=HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
RUNS = {
    "135M, QLoRA": [SMALL, "lora.rank=16", "lora.bits=4"],
    "135M, SFT with LoRA": [SMALL, "algorithm=sft", "lora.rank=16"],
    "135M, the default": [SMALL, "algorithm=grpo"],
    "360M, LoRA": [LARGE, "algorithm=grpo", "lora.rank=16"],
    "135M, PPO without recompute": [SMALL, "algorithm=ppo", "recompute=false"],
    "360M, all weights": [LARGE, "algorithm=grpo"],
}
# The second step is the first that samples beside the optimiser's state.
SHORT = ["steps=2", "data.held_out=16", "device=cpu", "data.built_in=1", "sampling.max_tokens=24"]
COMMAND = [sys.executable, "-m", "callgrove"]


def peak_gb(command: list[str]) -> float:
    with subprocess.Popen(command) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main() -> None:
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        plans = {}
        for number, (name, words) in enumerate(RUNS.items()):
            command = [*COMMAND, "plan", *words, *SHORT, "--json", f"--out={scratch}/{number}.toml"]
            plans[name] = plan = json.loads(
                subprocess.check_output(command, stderr=subprocess.DEVNULL, cwd=scratch)
            )
            estimates = {"gb": plan["memory"]["per_device_gb"], "s": plan["time"]["step_seconds"]}
            print(json.dumps({"run": name, "estimated": estimates}), flush=True)
        for name, plan in plans.items():
            with tempfile.TemporaryDirectory() as out:
                peak = peak_gb([*COMMAND, "train", plan["path"], f"out={out}"])
                seconds = [
                    line["time/step"]
                    for line in read_lines(Path(out, "metrics.jsonl"))
                    if "loss" in line
                ]
            error = plan["memory"]["per_device_gb"] / peak - 1
            measured = {"gb": round(peak, 2), "s": round(seconds[-1])}
            print(
                json.dumps({"run": name, "measured": measured, "error": f"{error:+.0%}"}),
                flush=True,
            )


if __name__ == "__main__":
    main()
