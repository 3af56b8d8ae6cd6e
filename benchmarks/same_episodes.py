"""Given the same episodes, do callgrove and TRL move the weights alike?

    pip install -c constraints.txt -e '.[bench]'
    python benchmarks/same_episodes.py

Running the command again continues it. The method is in docs/performance.md.
"""

import argparse
import json
import math
import os
import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import trl
from datasets import Dataset
from learning import EASY_TASK, finish, paired, strict
from transformers import AutoModelForCausalLM
from transformers.trainer_utils import get_last_checkpoint

import callgrove as cg
from callgrove.data.order import take
from callgrove.runs.folder import RunFolder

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


def held_out(model: Path, config: cg.Config) -> list[dict[str, Any]]:
    """As the run evaluates its own weights."""
    with TemporaryDirectory() as out:
        settings = {"model": model, "out": out, "precision": config.precision, "steps": 1}
        with cg.Run(EASY_TASK | settings) as run:
            run.collect(None, run.tasks[:1])  # A run evaluates before it first samples.
        return RunFolder(out).episodes("eval", 0)


def replay(run: RunFolder, config: cg.Config, out: Path) -> None:
    """TRL learns from the run's ids and rewards, and computes all else itself."""
    steps = [run.episodes("step", step + 1) for step in range(config.steps)]

    def rollout(prompts: list[str], _: Any) -> dict[str, Any]:
        episodes = steps[trainer.state.global_step]
        turns = [episode["turns"][0] for episode in episodes]
        return {
            "prompt_ids": [turn["added_ids"] for turn in turns],
            "completion_ids": [turn["sampled_ids"] for turn in turns],
            "logprobs": None,
            "earned": [episode["reward"]["value"] for episode in episodes],
        }

    def reward(earned: list[float], **_: Any) -> list[float]:
        return earned

    batch = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": len(steps[0]) // 2}
    settings = trl.GRPOConfig(output_dir=str(out), **peer_settings(config), **batch)
    rows = Dataset.from_list([{"prompt": "unused"}] * config.steps * config.tasks_per_step)
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    trainer = trl.GRPOTrainer(config.model, reward, settings, rows, rollout_func=rollout)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(out))


def weights(model: Path | str) -> torch.Tensor:
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return torch.nn.utils.parameters_to_vector(network.parameters()).detach()


def distance(first: torch.Tensor, second: torch.Tensor) -> float:
    return math.hypot(*(part.norm().item() for part in (first - second).split(2**16)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=4)
    args = parser.parse_args()
    out, settings = Path("runs", f"same-episodes-{args.steps}"), {"precision": "fp32", **vars(args)}
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    run, other = (train_ours(out / f"ours-{seed}", 0, seed, settings) for seed in (0, 1))
    config, final = cg.Config(**run.settings()), out / "trl" / f"checkpoint-{args.steps}"
    if not (final / "trainer_state.json").exists():
        replay(run, config, final.parent)

    ours, ends = weights(run.path / "model"), run.episodes("eval", args.steps)
    moved = distance(ours, weights(config.model))
    print(json.dumps({"ours": paired(run.episodes("eval", 0), ends, strict)}))
    for name, model, own in (
        ("TRL, same episodes", final, held_out(final, config)),
        ("ours, other samples", other.path / "model", other.episodes("eval", args.steps)),
    ):
        apart = {"apart_over_moved": distance(ours, weights(model)) / moved}
        print(json.dumps({name: apart | {"over_ours": paired(ends, own, strict)}}))


if __name__ == "__main__":
    main()
