"""A script that reads pairs of LaTeX expressions, and says whether each pair is equal."""

import json
import logging
import sys
from contextlib import redirect_stdout
from functools import lru_cache
from typing import Any


def main() -> None:
    from math_verify import LatexExtractionConfig, parse, verify

    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
    logging.disable(logging.WARNING)  # It warns that its own time limit is off.

    @lru_cache(maxsize=256)
    def read(latex: str) -> Any:
        # As LaTeX alone: its other reader hands the text to Python's eval.
        return parse(f"\\boxed{{{latex}}}", [LatexExtractionConfig()], parsing_timeout=None)

    for line in sys.stdin:
        with redirect_stdout(sys.stderr):
            equal = verify(*map(read, json.loads(line)), timeout_seconds=None)
        print(json.dumps(bool(equal)), flush=True)


if __name__ == "__main__":
    main()
