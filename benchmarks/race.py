"""Does speed cost learning? 40 steps of the default task, by callgrove and by TRL.

    pip install -c constraints.txt -e '.[bench]'
    python benchmarks/race.py

Running the command again continues it. The method is in docs/performance.md.
"""

import argparse
import json
import os
import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import trl
from datasets import Dataset
from jobs import make_job
from learning import EASY_TASK, finish, paired, read_lines, strict, training_seconds
from step_time import fastest_micro_batch, fastest_sampling
from transformers.trainer_utils import get_last_checkpoint
from trl_steps import Clock, sampling_settings
from workloads import Workload

import callgrove as cg
from callgrove.data.order import take
from callgrove.envs import assistant
from callgrove.models.chats import load_chat
from callgrove.runs.folder import RunFolder

STEPS = 40
MOST_BYTES = 12 * 2**30
"""For each process, so that one that wants more fails, and not the machine."""


def train_ours(out: Path, order: int, sampling: int, settings: dict[str, Any]) -> RunFolder:
    """In a process of its own, whose memory is given back before TRL starts."""
    with ProcessPoolExecutor(1, get_context("spawn")) as apart:
        apart.submit(_train_in_order, out, order, settings | {"seed": sampling}).result()
    return RunFolder(out)


def _train_in_order(out: Path, order: int, settings: dict[str, Any]) -> None:
    """A run has one seed for both, and a repeat must change the sampling alone."""
    with patch(
        "callgrove.training.setup.winnable.take", lambda tasks, _, *rest: take(tasks, order, *rest)
    ):
        finish(out, EASY_TASK | settings)


def fastest(config: cg.Config) -> dict[str, Any]:
    """Sampling by group would change how TRL weighs its loss, and these prompts hardly differ."""
    tasks = assistant.tasks(held_out=False, version=1)[: config.tasks_per_step]
    workload = Workload(lambda _: tasks, new_tokens=config.sampling.max_tokens)
    in_bf16 = config.precision == "bf16"
    job = make_job(config.model, workload, os.cpu_count()) | {"settings": {"bf16": in_bf16}}
    job["micro_batch"] = size = fastest_micro_batch(job)
    # In bf16, continuous batching rounds TRL's trained weights at every step.
    way = "whole" if in_bf16 else fastest_sampling(job, ("whole", "continuous"))
    return {
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": len(tasks) * config.group_size // size,
        **sampling_settings(way, config.group_size),
    }


def peer_settings(config: cg.Config) -> dict[str, Any]:
    optim = config.optim
    return {
        **{"use_cpu": True, "bf16": config.precision == "bf16", "gradient_checkpointing": False},
        "model_init_kwargs": {"dtype": torch.float32},
        **{"num_generations": config.group_size, "shuffle_dataset": False, "beta": 0.0},
        "max_completion_length": config.sampling.max_tokens,
        "temperature": config.sampling.temperature,
        **{"optim": "adamw_torch_fused", "adam_beta2": optim.betas[1], "learning_rate": optim.lr},
        **{"lr_scheduler_type": optim.schedule, "max_grad_norm": optim.max_grad_norm},
        **{"max_steps": config.steps, "seed": config.seed, "report_to": "none"},
        **{"save_steps": 4, "save_total_limit": 1},
    }


def train_peer(config: cg.Config, out: Path) -> None:
    """On the run's tasks in the run's order, with its prompts, its parser and its reward."""
    template, _ = load_chat(config)
    tasks = take(
        assistant.tasks(held_out=False, version=1),
        config.seed,
        range(STEPS * config.tasks_per_step),
    )
    prompts = [template.render(task.messages, task.tools) for task in tasks]

    def value(place: int, ids: list[int]) -> float:
        reply = template.read(prompts[place], tuple(ids), stopped=ids[-1] in template.stop_ids)
        episode = cg.Episode("", (cg.Turn(added_ids=(), sampled_ids=tuple(ids), reply=reply),))
        return cg.rewards.calls(tasks[place], episode, exact_text=True).value

    def reward(place: list[int], completion_ids: list[list[int]], **_: Any) -> list[float]:
        return list(map(value, place, completion_ids))

    def record(figures: dict[str, Any]) -> None:
        with (out / "times.jsonl").open("a") as file:
            print(json.dumps({"step": trainer.state.global_step, "s": figures["s"]}), file=file)

    rows = Dataset.from_list([{"prompt": p.text, "place": n} for n, p in enumerate(prompts)])
    settings = trl.GRPOConfig(output_dir=str(out), **peer_settings(config), **fastest(config))
    trainer = trl.GRPOTrainer(config.model, reward, settings, rows, callbacks=[Clock(record)])
    assert tuple(trainer.processing_class(text=prompts[0].text)["input_ids"]) == prompts[0].ids
    trainer.train(resume_from_checkpoint=get_last_checkpoint(out))


def held_out(model: Path, config: cg.Config) -> list[dict[str, Any]]:
    """As the run evaluates its own weights."""
    with TemporaryDirectory() as out:
        settings = {"model": model, "out": out, "precision": config.precision, "steps": 1}
        with cg.Run(EASY_TASK | settings) as run:
            run.collect(None, run.tasks[:1])  # A run evaluates before it first samples.
        return RunFolder(out).episodes("eval", 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=4, help="of ours, with other samples")
    args = parser.parse_args()
    out = Path("runs", f"race-{args.seed}")
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    train = partial(train_ours, order=args.seed, settings={"steps": STEPS})
    ours = train(out / "ours", sampling=args.seed)
    config, final = cg.Config(**ours.settings()), out / "trl" / f"checkpoint-{STEPS}"
    if not (final / "trainer_state.json").exists():
        train_peer(config, final.parent)

    times = {line["step"]: line["s"] for line in read_lines(final.parent / "times.jsonl")}
    start, peers = ours.episodes("eval", 0), held_out(final, config)
    peer = {"precision": config.precision, "peer_s": sum(times.values())}
    print(json.dumps(peer | {"peer": paired(start, peers, strict)}), flush=True)
    for seed in range(args.seed, args.seed + args.repeats + 1):
        run = ours if seed == args.seed else train(out / f"ours-{seed}", sampling=seed)
        end, seconds = run.episodes("eval", STEPS), training_seconds(run.path)
        own = {"sampling_seed": seed, "ours_s": seconds, "ours": paired(start, end, strict)}
        print(json.dumps(own | {"ours_over_peer": paired(peers, end, strict)}), flush=True)


if __name__ == "__main__":
    main()
