"""Training time to 80% held-out accuracy on the built-in task: callgrove's defaults beside TRL.

TRL's fastest way there is SFT, so this compares recipes as well as trainers. Both run in fp32.

    pip install -c constraints.txt -e '.[bench]'
    python benchmarks/race.py

Running the command again skips finished runs. The method is in docs/performance.md.
"""

import argparse
import json
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import assistants
import torch
import trl
from datasets import Dataset
from jobs import sequences_of
from transformers import AutoTokenizer, TrainerCallback

import callgrove as cg
from callgrove.chat.parsing import auto
from callgrove.data.order import take
from callgrove.envs import assistant
from callgrove.training.measuring import Measurement
from callgrove.training.setup.offline_examples import OfflineExamples

GOAL = 0.8
MOST_SECONDS = 3600
FIRST_CHECK, GROWTH = 60, 1.15
"""Accuracy is checked after so many seconds, and then whenever they have grown by this factor."""
TRIAL_SECONDS = 200
PEER_TRIALS = ((1, 2e-5), (1, 5e-5), (2, 5e-5), (2, 1e-4), (4, 1e-4), (4, 2e-4), (8, 2e-4))
"""Batch sizes and learning rates."""
_HOPELESS = 0.6
"""With less on a fifth of the tasks, a check skips the rest. A trial never does."""
_PEER_EXAMPLES = 4096
MODEL = cg.Config().model
Result = dict[str, Any]


def accuracy(network: Any, tasks: Sequence[cg.Task], hopeless: float) -> float:
    """Greedy, by callgrove for both sides."""
    with TemporaryDirectory() as folder:
        network.save_pretrained(folder)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        config = cg.Config(model=folder, sampling={"max_tokens": 64})

        def marks(own: Sequence[cg.Task]) -> list[bool]:
            groups = Measurement(config, own, None, None).take()[1]
            return [bool(group.episodes and group.episodes[0].reward.correct) for group in groups]

        if fmean(right := marks(tasks[::5])) >= hopeless:
            right += marks([task for place, task in enumerate(tasks) if place % 5])
        return fmean(right)


class Referee:
    """Counts the processor seconds of training, which leave out loading and its own checks."""

    def __init__(self, *, is_trial: bool = False) -> None:
        self._tasks = assistants.validation() if is_trial else assistant.tasks(held_out=True)
        self._due, self._most = (TRIAL_SECONDS,) * 2 if is_trial else (FIRST_CHECK, MOST_SECONDS)
        self._hopeless = 0 if is_trial else _HOPELESS
        self._seconds = self._started = 0.0
        self.checks: list[Result] = []

    def start(self) -> None:
        self._started = time.process_time()

    def is_over(self, network: Any, step: int, *, is_last: bool = False) -> bool:
        self._seconds += time.process_time() - self._started
        if is_due := is_last or self._seconds >= self._due:
            found = accuracy(network, self._tasks, self._hopeless)
            self.checks.append({"step": step, "s": round(self._seconds, 1), "accuracy": found})
            self._due = self._seconds * GROWTH
        self.start()
        return is_due and (found >= GOAL or self._seconds >= self._most)


def train_ours(referee: Referee, seed: int) -> list[Result]:
    settings = {"precision": "fp32", "eval.every": 0, "checkpoint.every": 0}
    with TemporaryDirectory() as out, cg.Run(settings, seed=seed, out=out) as run:
        network = run.engine.models["policy"].model.network
        referee.start()
        for step, _ in enumerate(run.steps(), 1):
            run.train_step()
            if referee.is_over(network, step, is_last=step == run.config.steps):
                break
    return referee.checks


def train_peer(referee: Referee, seed: int, batch: int, lr: float) -> list[Result]:
    """SFT on the calls that our guides hold, with our prompts, in the order of our tasks."""

    class Stop(TrainerCallback):
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            referee.start()

        def on_step_end(self, _: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
            control.should_training_stop |= referee.is_over(model, state.global_step)

    class Trainer(trl.SFTTrainer):
        def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
            return dataset

    example_of, rows = OfflineExamples(cg.Config(algorithm="sft"), auto).of, []
    for task in take(assistant.tasks(held_out=False), seed, range(_PEER_EXAMPLES)):
        (one,) = sequences_of(example_of(task), "sft")
        labels = [i if kept else -100 for i, kept in zip(one["ids"], one["mask"], strict=True)]
        rows.append({"input_ids": one["ids"], "labels": labels})
    with TemporaryDirectory() as out:
        settings = {
            **{"output_dir": out, "use_cpu": True, "bf16": False, "gradient_checkpointing": False},
            **{"model_init_kwargs": {"dtype": torch.float32}, "optim": "adamw_torch_fused"},
            **{"per_device_train_batch_size": batch, "learning_rate": lr, "seed": seed},
            **{"lr_scheduler_type": "constant", "train_sampling_strategy": "sequential"},
            **{"max_length": None, "save_strategy": "no", "report_to": "none"},
        }
        data = Dataset.from_list(rows)
        Trainer(MODEL, trl.SFTConfig(**settings), None, data, callbacks=[Stop()]).train()
    return referee.checks


def last_check(file: Path, train: Callable[..., list[Result]], *args: Any, **kwargs: Any) -> Result:
    """Each run has a process of its own, and is made once."""
    if not file.exists():
        with ProcessPoolExecutor(1, get_context("spawn")) as apart:
            file.write_text(json.dumps(apart.submit(train, *args, **kwargs).result()))
    checks = json.loads(file.read_text())
    line = {"run": file.stem, "reached": checks[-1]["accuracy"] >= GOAL, "checks": checks[-2:]}
    print(json.dumps(line), flush=True)
    return checks[-1]


def best_for_peer(out: Path) -> tuple[int, float]:
    """The batch size and rate that get furthest on the validation tasks in a fixed time."""

    def trial(own: tuple[int, float]) -> float:
        file = out / "trial-{}-{}.json".format(*own)
        return last_check(file, train_peer, Referee(is_trial=True), 100, *own)["accuracy"]

    return max(PEER_TRIALS, key=trial)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--sides", nargs="+", choices=["ours", "trl"], default=["ours", "trl"])
    parser.add_argument("--out", type=Path, default=Path("runs/race"))
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = (
        "1"  # For the runs' processes, whose seconds are the processor's.
    )
    args.out.mkdir(parents=True, exist_ok=True)
    best = best_for_peer(args.out) if "trl" in args.sides else ()
    for seed, side in product(args.seeds, args.sides):
        train, settings = (train_peer, best) if side == "trl" else (train_ours, ())
        last_check(args.out / f"{side}-{seed}.json", train, Referee(), seed, *settings)


if __name__ == "__main__":
    main()
