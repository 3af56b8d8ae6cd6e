"""One trainer's side of a comparison: reads a job, and takes a step for each line of input."""

import json
import os
import resource
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

LEARNING_RATE = 1e-6
Report = Callable[[dict[str, Any]], None]


def peak_gb(device: str = "cpu") -> float:
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def main() -> None:
    job, results = json.loads(Path(sys.argv[1]).read_text()), sys.stdout
    if "checkout" in job:
        sys.path.insert(0, str(Path(job["checkout"], "benchmarks")))

    def report(figures: dict[str, Any]) -> None:
        print(json.dumps({"peak_gb": peak_gb(job["device"]), **figures}), file=results, flush=True)
        if not sys.stdin.readline():
            os._exit(0)  # Saving the model would take cores from the other side.

    sys.stdin.readline()
    with redirect_stdout(sys.stderr):
        scratch = Path(sys.argv[1]).with_name("run")
        import_module(f"{job['trainer']}_steps").train(job, str(scratch), report)


if __name__ == "__main__":
    main()
