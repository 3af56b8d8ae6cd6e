"""Recall at 5 on Seal-Tools' catalogue of 4,076: keywords, and a retriever before and after.

    python benchmarks/retrieval.py FOLDER_OF_SEAL_TOOLS

No tool that a validation or test task needs is needed by a training task. Each of the `CANDIDATES`
is trained, the best on the validation tasks is chosen, and only that one meets the test tasks.
Running the command again continues it.
"""

import argparse
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from learning import finish

import callgrove as cg
from callgrove.config import Data
from callgrove.config.retrieval import DEFAULT_RETRIEVER, KEYWORDS
from callgrove.data.splits import read_tasks
from callgrove.envs.shortlist import needed_tools, recall
from callgrove.runs.folder import RunFolder
from callgrove.training.evaluation import paired_interval

K, TEST, VALIDATION = 5, 300, 100
CANDIDATES = {
    "lr-5e-5": {"optim.lr": 5e-5, "retriever.negatives": 2},
    "lr-2e-4": {"optim.lr": 2e-4, "retriever.negatives": 2},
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


def recalls(model: str, tasks: Sequence[cg.Task]) -> list[float]:
    return [recall(task, cg.shortlist(task, K, model=model)) for task in tasks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=DEFAULT_RETRIEVER)
    parser.add_argument("--out", type=Path, default=Path("runs/retrieval"))
    arguments = parser.parse_args()
    splits = split_by_tool(arguments.folder)
    print({name: len(tasks) for name, tasks in splits.items()}, flush=True)
    data = {
        "train": [task.row for task in splits["train"]],
        "eval": [task.row for task in splits["validation"]],
        "tools": arguments.folder / "tool.jsonl",
    }
    shared = {"algorithm": "retriever", "model": arguments.model, "retriever.k": K, "data": data}
    validated = {}
    for name, settings in CANDIDATES.items():
        finish(out := arguments.out / name, shared | {"recompute": False} | settings)
        *_, last = RunFolder(out).evaluations().values()
        validated[name] = last.measured["recall"]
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
