"""Recall at 5 on Seal-Tools' catalogue of 4,076: keywords, and a retriever before and after.

    python benchmarks/retrieval.py FOLDER_OF_PUBLIC_DATA

No tool that a validation or test task needs is needed by a training task. Each of the `CANDIDATES`
is trained, the best on the validation tasks is chosen, and only that one meets the test tasks.
Untrained models are first compared on the validation tasks, and on people's own requests from BFCL.
Running the command again continues it.
"""

import argparse
import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from learning import finish

import callgrove as cg
from callgrove.chat.tools import tool_name
from callgrove.config import Data
from callgrove.config.retrieval import DEFAULT_RETRIEVER, KEYWORDS
from callgrove.data.splits import read_tasks
from callgrove.envs.shortlist import needed_tools, recall
from callgrove.training.evaluation import paired_interval

K, TEST, VALIDATION = 5, 300, 100
UNTRAINED = (KEYWORDS, DEFAULT_RETRIEVER, "intfloat/e5-small-v2")
CANDIDATES = {
    "lr-5e-5": {"optim.lr": 5e-5, "retriever.negatives": 2},
    "lr-2e-4": {"optim.lr": 2e-4, "retriever.negatives": 2},
    "no-hard-negatives": {"optim.lr": 5e-5, "retriever.negatives": 0},
}


def split_by_tool(folder: Path) -> dict[str, list[cg.Task]]:
    """Test and validation tasks are from the out-of-domain file, and training takes the rest."""

    def read(name: str) -> list[cg.Task]:
        tasks = read_tasks(str(folder / name), Data(tools=str(folder / "tool.jsonl")))[0]
        return sorted(tasks, key=lambda task: hashlib.sha256(task.id.encode()).digest())

    outside = read("test_out_domain.jsonl")
    test, validation = outside[:TEST], outside[TEST : TEST + VALIDATION]
    held_out = set().union(*map(needed_tools, test + validation))
    others = read("dev.jsonl") + read("test_in_domain.jsonl")
    train = [task for task in others if not needed_tools(task) & held_out]
    return {"train": train, "validation": validation, "test": test}


def live_requests(folder: Path) -> list[cg.Task]:
    """BFCL's `live_simple`, with its tools and those of `multiple` as one catalogue."""
    live, more = (
        list(read_tasks(str(folder / f"BFCL_v4_{name}.json"))[0])
        for name in ("live_simple", "multiple")
    )
    by_name = {tool_name(tool): tool for task in more + live for tool in task.tools}
    return [replace(task, tools=list(by_name.values())) for task in live]


def recalls(model: str, tasks: Sequence[cg.Task]) -> list[float]:
    return [recall(task, cg.shortlist(task, K, model=model)) for task in tasks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=DEFAULT_RETRIEVER)
    parser.add_argument("--out", type=Path, default=Path("runs/retrieval"))
    arguments = parser.parse_args()
    splits = split_by_tool(seal := arguments.folder / "seal-tools")
    live = live_requests(arguments.folder / "bfcl")
    print({name: len(tasks) for name, tasks in splits.items()}, len(live), len(live[0].tools))
    for model in UNTRAINED:
        sets = {"validation": splits["validation"], "live": live}
        means = {name: fmean(recalls(model, tasks)) for name, tasks in sets.items()}
        print(json.dumps({model: means}), flush=True)

    data = {
        "train": [task.row for task in splits["train"]],
        "eval": [task.row for task in splits["validation"]],
        "tools": seal / "tool.jsonl",
    }
    shared = {"algorithm": "retriever", "model": arguments.model, "retriever.k": K, "data": data}
    validated = {}
    for name, settings in CANDIDATES.items():
        finish(out := arguments.out / name, shared | {"recompute": False} | settings)
        validated[name] = fmean(recalls(str(out), splits["validation"]))
    best = max(validated, key=validated.__getitem__)
    print(json.dumps({"validation": validated, "chosen": best}), flush=True)

    models = {KEYWORDS: KEYWORDS, "untrained": arguments.model, "trained": arguments.out / best}
    found = {name: recalls(str(model), splits["test"]) for name, model in models.items()}
    for name, shares in found.items():
        gains = [after - before for before, after in zip(shares, found["trained"], strict=True)]
        figures = {"recall": fmean(shares), "all_found": fmean(share == 1 for share in shares)}
        if name != "trained":
            figures |= {"gain_of_trained": fmean(gains), "interval": paired_interval(gains)}
        print(json.dumps({name: figures}))


if __name__ == "__main__":
    main()
