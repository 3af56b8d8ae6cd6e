"""Fuzz for longer than the tests do. In `tests/`: python -m fuzz --seconds 60 [TARGET ...]"""

import argparse
import gc
import itertools
import logging
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from random import Random

from fuzz import targets


def fuzz(target, first_seed, seconds, folder):
    """Gives the number of places that failed. Each is shown once, and its input is kept."""
    places, end = set(), time.process_time() + seconds
    for count, seed in enumerate(itertools.count(first_seed), 1):
        try:
            targets.run(target, Random(seed), folder)
        except (Exception, targets.TooSlow) as error:
            if (place := place_of(error)) not in places:
                places.add(place)
                kept = shutil.copy(folder / "case", folder / f"{target.__name__}-{seed}")
                print(f"{place}: {str(error)[:200]!a}\n  --seed {seed}, input in {kept}")
        if time.process_time() > end:
            print(f"{target.__name__}: {count:,} inputs, {len(places)} failures", flush=True)
            return len(places)


def place_of(error):
    frames = traceback.extract_tb(error.__traceback__)
    frame = ([one for one in frames if "src/callgrove" in one.filename] or frames)[-1]
    return f"{type(error).__name__} at {frame.filename}:{frame.lineno}"


def main():
    known = {target.__name__: target for target in targets.TARGETS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TARGET", help=f"of: {', '.join(known)}")
    parser.add_argument("--seconds", type=float, default=60, help="for each; 0 runs one input")
    parser.add_argument("--seed", type=int, default=Random().randrange(10**9), help="the first")
    args = parser.parse_args()
    if unknown := set(args.names) - set(known):
        parser.error(f"There is no target {min(unknown)}. Choose from: {', '.join(known)}.")
    logging.disable()
    warnings.simplefilter("ignore")
    targets.prepare(folder := Path(tempfile.mkdtemp(prefix="callgrove-fuzz-")))
    gc.freeze()  # Or a collection walks all of torch, within some case's time.
    if sum(fuzz(known[name], args.seed, args.seconds, folder) for name in args.names or known):
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
