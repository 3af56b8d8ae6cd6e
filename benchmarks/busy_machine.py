"""Time a step alone, and beside as many busy programs as it has threads.

    python benchmarks/busy_machine.py --workload toolbox

With a fair share of the cores, it would take twice as long.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from jobs import make_job, repeated, steps_of
from workloads import WORKLOADS

from callgrove import Config
from callgrove.util.threads import usable_cores


@contextmanager
def busy_programs(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            program = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(program.kill)
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workload", choices=WORKLOADS, default="toolbox")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--checkout", type=Path, help="time this checkout of another commit")
    args = parser.parse_args()
    job = make_job(Config().model, WORKLOADS[args.workload], args.threads)
    job |= {"checkout": str(args.checkout.resolve())} if args.checkout else {}
    steps = steps_of(repeated(job | {"trainer": "callgrove"}, 2 * args.pairs))
    pairs = []
    for alone in steps:
        with busy_programs(args.threads):
            pairs.append((alone["s"], next(steps)["s"]))
    alone_s, busy_s = map(median, zip(*pairs, strict=True))
    ratios = [round(busy / alone, 2) for alone, busy in pairs]
    print(json.dumps({"alone_s": alone_s, "busy_s": busy_s, "pair_ratios": ratios}))


if __name__ == "__main__":
    main()
