"""Whole runs: a small random model learns, and a step is timed beside TRL's."""

import json
import random
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from findings import Findings
from jobs import SAMPLES, Job, TrainerFailed, make_job, repeated, steps_of
from random_models import SPECIAL_WORDS, VOCABULARY, save_random_model, word_tokenizer
from workloads import Workload

import callgrove as cg

KINDS, WORDS, REPLY_TOKENS = 2, 12, 4
LEARNING_STEPS, AVERAGED_STEPS = 40, 5
LEAST_REWARD = 0.8
"""A model that does not read the prompt can earn a half."""


class Step(NamedTuple):
    size: str
    vocabulary: int
    tasks: int
    shared_tokens: int
    own_tokens: int
    new_tokens: int
    peer_micro_batches: tuple[int, ...]


STEPS = {
    "cuda": Step("1.5b", VOCABULARY, 8, 700, 40, 32, (8, 16)),
    "cpu": Step("tiny", 1024, 2, 700, 40, 8, (4,)),
}
TIMED_STEPS = 3


def learning(device: str, findings: Findings) -> None:
    """A prompt's first word says which words are paid, so attention has to learn as well."""
    rng, size = random.Random(0), WORDS + len(SPECIAL_WORDS)
    rows = [
        {"prompt": " ".join(map(str, [n % KINDS, *rng.choices(range(KINDS, WORDS), k=3)]))}
        for n in range(200)
    ]
    lines: list[dict[str, float]] = []
    with TemporaryDirectory() as scratch:
        save_random_model("tiny", word_tokenizer(size), model := Path(scratch, "model"), size)
        settings = {
            **{"model": model, "out": Path(scratch, "run"), "device": device, "precision": "bf16"},
            **{"data.train": rows, "reward": _share_of_asked_kind, "steps": LEARNING_STEPS},
            **{"tasks_per_step": 8, "sampling.max_tokens": REPLY_TOKENS, "optim.lr": 1e-3},
            **{"eval.every": 0, "checkpoint.every": 0},
        }
        out = cg.train(settings, on_step=lines.append).out
        if reason := json.loads(Path(out, "run.json").read_text())["flat_reason"]:
            raise RuntimeError(f"The model is not on the tree: {reason}")
    rewards = [line["reward/mean"] for line in lines]
    gap = max(line["logprob_gap/mean"] for line in lines)
    findings.note(size="tiny", rewards=rewards, largest_logprob_gap=gap)
    computed, flat = (
        sum(line[f"tokens/{kind}"] for line in lines) for kind in ("computed", "flat")
    )
    findings.note(tokens={"flat": flat, "computed": computed})
    findings.at_most("reward of the first step", rewards[0], 1 / KINDS)
    findings.at_least("reward of the last steps", fmean(rewards[-AVERAGED_STEPS:]), LEAST_REWARD)


def _share_of_asked_kind(task: cg.Task, episode: cg.Episode) -> float:
    asked = int(task.messages[0]["content"].split()[0])
    numbers = [token - len(SPECIAL_WORDS) for token in episode.turns[-1].sampled_ids]
    return sum(number >= 0 and number % KINDS == asked for number in numbers) / REPLY_TOKENS


def step(device: str, findings: Findings) -> None:
    """One trainer after the other, since both at once would not fit on a GPU of 80 GB."""
    shape = STEPS[device]
    findings.note(
        **shape._asdict(), samples=SAMPLES, precision="bf16" if device == "cuda" else "fp32"
    )
    with TemporaryDirectory() as folder:
        tokenizer = word_tokenizer(shape.vocabulary)
        save_random_model(shape.size, tokenizer, Path(folder), shape.vocabulary)
        workload = Workload(lambda template: _tasks(shape), new_tokens=shape.new_tokens)
        job = make_job(folder, workload, torch.get_num_threads(), device)
        ours = _timed(job | {"trainer": "callgrove"})
        findings.note(callgrove=ours)
        times: list[float] = []
        for size in shape.peer_micro_batches:
            name = f"trl, micro-batches of {size}"
            try:
                theirs = _timed(job | {"trainer": "trl", "micro_batch": size})
            except TrainerFailed as error:
                if not times or "out of memory" not in str(error):
                    raise
                findings.note(**{name: "out of memory"})
                break
            times.append(theirs["s"])
            findings.note(**{name: theirs})
            findings.at_least("TRL's fastest step over ours", min(times) / ours["s"], 1)


def _tasks(shape: Step) -> list[cg.Task]:
    rng = random.Random(0)

    def text(tokens: int) -> str:
        return " ".join(map(str, rng.choices(range(1000), k=tokens)))

    shared = text(shape.shared_tokens)
    prompts = [f"{shared} {text(shape.own_tokens)}" for _ in range(shape.tasks)]
    return [cg.Task(str(n), [{"role": "user", "content": one}]) for n, one in enumerate(prompts)]


def _timed(job: Job) -> dict[str, float | list[float]]:
    """Medians. The first whole step is left out, since it compiles kernels."""
    first, *steps = steps_of(repeated(job, 1 + TIMED_STEPS))
    medians = {key: median(one[key] for one in steps) for key in first}
    return {**medians, "each_s": [one["s"] for one in steps], "first_s": first["s"]}
