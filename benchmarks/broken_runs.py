"""Does `diagnose` name the cause? The default run, broken on purpose in five ways, and whole.

    python benchmarks/broken_runs.py
    python benchmarks/broken_runs.py stale_weights

Running a command again continues it.
"""

import argparse
import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any
from unittest import mock

from learning import EASY_TASK, finish

import callgrove as cg
from callgrove.config import merge
from callgrove.engine.sampling.sampler import BuiltinSampler
from callgrove.runs.folder import RunFolder
from callgrove.tools.advisor.diagnose import diagnose


def constant(task: cg.Task, episode: cg.Episode) -> float:
    return 0.5


def pays_for_length(task: cg.Task, episode: cg.Episode) -> cg.Reward:
    return cg.Reward(episode.tokens / 48, episode.reply.tool_calls == task.answer)


@contextmanager
def with_stale_sampler() -> Iterator[None]:
    """The sampler is told of each new version, and goes on with a copy of the first weights."""
    start = BuiltinSampler.__init__

    def with_a_copy(self: BuiltinSampler, model: Any, *rest: Any) -> None:
        own = copy.copy(model)
        own.network = copy.deepcopy(model.network)
        start(self, own, *rest)

    with mock.patch.object(BuiltinSampler, "__init__", with_a_copy), suppress(cg.CallgroveError):
        yield


SHORT = {"steps": 5, "eval.every": 0}
# By the code that should come first.
RUNS: dict[str, dict[str, Any]] = {
    "learning_rate": SHORT | {"optim.lr": 3e-3},
    "no_signal": SHORT | {"reward": constant},
    "truncation": SHORT | {"sampling.max_tokens": 4},
    "length_growth": SHORT | {"reward": pays_for_length, "sampling.max_tokens": 48, "steps": 16},
    "stale_weights": SHORT,
    "default": {},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(RUNS), metavar="|".join(RUNS))
    parser.add_argument("--out", type=Path, default=Path("runs/broken"))
    args = parser.parse_args()
    for name in args.names:
        with with_stale_sampler() if name == "stale_weights" else nullcontext():
            finish(args.out / name, merge(EASY_TASK, RUNS[name]))
        codes = [finding.code for finding in diagnose(RunFolder(args.out / name))]
        is_right = codes[:1] == ([] if name == "default" else [name])
        print(json.dumps({"run": name, "findings": codes, "right": is_right}), flush=True)


if __name__ == "__main__":
    main()
