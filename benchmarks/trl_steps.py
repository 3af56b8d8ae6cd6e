"""TRL's side of a job."""

import os
import random
from typing import Any

import torch
import trl
from arithmetic import now, timed
from datasets import Dataset
from huggingface_hub import is_offline_mode
from jobs import Job
from peft import LoraConfig
from trainers import LEARNING_RATE, Report
from transformers import BitsAndBytesConfig, TrainerCallback

NEVER = 0
"""An id that stands in for the end of text, and is not allowed to be sampled."""
MOST_KEPT = 1400
"""Tokens. The activations of a longer pair do not fit in memory, so it alone is checkpointed."""


class Clock(TrainerCallback):
    """It also holds what the step did."""

    def __init__(self, report: Report) -> None:
        self.report, self.started, self.reference = report, 0.0, 0.0
        self.work: list[list[int]] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.started, self.work = now(), []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.report({"s": now() - self.started + self.reference, "work": self.work})


def train(job: Job, scratch: str, report: Report) -> None:
    sequences = len(job["steps"][0]) * (job["samples"] if job["algorithm"] == "grpo" else 1)
    settings = {
        "output_dir": scratch,
        "use_cpu": job["device"] == "cpu",
        "bf16": job["device"] == "cuda",
        "model_init_kwargs": {"dtype": torch.float32},
        "gradient_checkpointing": False,
        "per_device_train_batch_size": job["micro_batch"],
        "gradient_accumulation_steps": sequences // job["micro_batch"],
        "learning_rate": LEARNING_RATE,
        "optim": "adamw_torch_fused",
        "max_steps": len(job["steps"]),
        "save_strategy": "no",
        "report_to": "none",
    }
    if is_offline_mode():  # On a GPU transformers would fetch kernels from the Hub, and raise.
        settings["model_init_kwargs"]["use_kernels"] = False
    clock, make = Clock(report), {"grpo": _grpo, "dpo": _dpo, "sft": _sft}[job["algorithm"]]
    make(job, settings | job.get("settings", {}), clock).train()


def sampling_settings(way: str, samples: int) -> dict[str, Any]:
    """Prompts that are sampled together are padded to the longest, in the update too."""
    return {
        "generation_batch_size": samples if way == "by_group" else None,
        "use_transformers_continuous_batching": way == "continuous",
        "transformers_continuous_batching_config": {"max_memory_percent": 0.1},
    }


def _grpo(job: Job, settings: dict[str, Any], clock: Clock) -> Any:
    rewards, between = random.Random(0), job["tool_ids"]

    def reward(prompts: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        unsampled = (job["turns"] - 1) * len(between)
        encoded = trainer.processing_class(text=prompts)["input_ids"]
        pairs = zip(encoded, completion_ids, strict=True)
        clock.work += [[len(prompt + reply), len(reply) - unsampled] for prompt, reply in pairs]
        trainer.generation_config.max_new_tokens = job["new_tokens"]  # The warm-up is over.
        return [rewards.random() for _ in prompts]

    def with_tools(prompts: list[str], _: Any) -> dict[str, Any]:
        """What its own tool loop does, with results of a fixed length."""
        first = trainer.processing_class(text=prompts)["input_ids"]
        replies, mask = [[] for _ in first], []
        for turn in range(job["turns"]):
            replies = [reply + between * bool(turn) for reply in replies]
            asked = [prompt + reply for prompt, reply in zip(first, replies, strict=True)]
            sampled = trainer._generate_single_turn(asked, None, {}, 1)[0]
            replies = [reply + list(new) for reply, new in zip(replies, sampled, strict=True)]
            mask += [0] * len(between) * bool(turn) + [1] * len(sampled[0])
        masks = [mask] * len(first)
        return {"prompt_ids": first, "completion_ids": replies, "logprobs": None, "env_mask": masks}

    generation = {"eos_token_id": NEVER, "suppress_tokens": [NEVER]}
    own = {
        **sampling_settings(job.get("sampling", "whole"), job["samples"]),
        "num_generations": job["samples"],
        "max_completion_length": job["new_tokens"],
        "temperature": 1.0,
        "beta": 0.0,
        "shuffle_dataset": False,
    }
    generation |= settings.get("generation_kwargs", {})
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    trainer = trl.GRPOTrainer(
        job["model"],
        reward,
        trl.GRPOConfig(**own | settings | {"generation_kwargs": generation}),
        Dataset.from_list([{"prompt": task["text"]} for step in job["steps"] for task in step]),
        callbacks=[clock],
        rollout_func=with_tools if job["turns"] > 1 else None,
        **_adapting(job),
    )
    trainer.eos_token_ids = [NEVER]
    trainer.generation_config.max_new_tokens = job["warm_up_tokens"]
    return trainer


def _adapting(job: Job) -> dict[str, Any]:
    adapting: dict[str, Any] = {}
    if rank := job.get("lora_rank"):
        adapting["peft_config"] = LoraConfig(
            r=rank, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
        )
    if job.get("bits") == 4:
        adapting["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
    return adapting


def _dpo(job: Job, settings: dict[str, Any], clock: Clock) -> Any:
    class Trainer(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
            return dataset

        def _precompute_ref_logps(self, *args: Any) -> Dataset:
            self.times: list[float] = []
            scored, short = super()._precompute_ref_logps(*args), len(job["steps"][0])
            clock.reference = sum(self.times[short // job["micro_batch"] :]) / len(job["steps"][1:])
            return scored

        def compute_ref_log_probs(self, *args: Any) -> Any:
            found, seconds = timed(super().compute_ref_log_probs, *args)
            self.times.append(seconds)
            return found

        def training_step(self, model: Any, inputs: Any, *args: Any) -> Any:
            clock.work += _work(inputs["attention_mask"], inputs["completion_mask"])
            if job["device"] == "cpu" and inputs["input_ids"].numel() > MOST_KEPT:
                model.activation_checkpointing_enable()
            else:
                model.activation_checkpointing_disable()
            return super().training_step(model, inputs, *args)

    def row(chosen: Job, rejected: Job) -> Job:
        start = chosen["mask"].index(1)
        replies = {"chosen_ids": chosen["ids"][start:], "rejected_ids": rejected["ids"][start:]}
        return {"prompt_ids": chosen["ids"][:start], **replies}

    rows = [row(*task["sequences"]) for step in job["steps"] for task in step]
    config = trl.DPOConfig(**settings, **_AS_GIVEN, precompute_ref_log_probs=True)
    return Trainer(job["model"], None, config, None, Dataset.from_list(rows), callbacks=[clock])


def _sft(job: Job, settings: dict[str, Any], clock: Clock) -> Any:
    class Trainer(trl.SFTTrainer):
        def training_step(self, model: Any, inputs: Any, *args: Any) -> Any:
            clock.work += _work(inputs["attention_mask"], inputs["labels"] >= 0)
            return super().training_step(model, inputs, *args)

    def row(one: Job) -> Job:
        pairs = zip(one["ids"], one["mask"], strict=True)
        return {"input_ids": one["ids"], "labels": [i if kept else -100 for i, kept in pairs]}

    rows = [row(*task["sequences"]) for step in job["steps"] for task in step]
    config = trl.SFTConfig(**settings, **_AS_GIVEN)
    return Trainer(job["model"], config, None, Dataset.from_list(rows), callbacks=[clock])


_AS_GIVEN = {"max_length": None, "train_sampling_strategy": "sequential"}


def _work(present: torch.Tensor, with_loss: torch.Tensor) -> list[list[int]]:
    return torch.stack([present.sum(1), with_loss.sum(1)], 1).tolist()
