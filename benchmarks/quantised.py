"""Does QLoRA learn the easy task? A few steps of SFT, then GRPO, both on the quantised base.

    python benchmarks/quantised.py --bits 4

Running it again continues it.
"""

import argparse
import json
from pathlib import Path

from learning import EASY_TASK, finish, report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bits", type=int, choices=(4, 8), default=4)
    parser.add_argument("--warm-steps", type=int, default=3)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--out", type=Path, default=Path("runs", "quantised"))
    args = parser.parse_args()
    settings = EASY_TASK | {"lora": {"rank": 16, "bits": args.bits}}
    warm, out = (args.out / f"{args.bits}-bit-{stage}" for stage in ("sft", "grpo"))
    if args.warm_steps:  # In 4 bits, a model this small never tries the right tool by itself.
        finish(warm, settings | {"algorithm": "sft", "steps": args.warm_steps, "eval.every": 0})
        settings |= {"model": warm}
    finish(out, settings | {"steps": args.steps})
    print(json.dumps(report(out)))


if __name__ == "__main__":
    main()
