"""One trainer's side of a comparison: reads a job, trains, and writes what it measured."""

import json
import random
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

LEARNING_RATE = 1e-6


def callgrove_steps(job: dict[str, Any], scratch: str) -> tuple[list[float], list[int]]:
    """The seconds of each step, and the length of every prompt with its answer."""
    import callgrove as cg

    seconds, lengths, rewards = [], [], random.Random(0)
    config = cg.Config(
        model=job["model"],
        out=scratch,
        device="cpu",
        precision="fp32",
        reward=lambda task, episode: rewards.random(),
        steps=len(job["steps"]),
        group_size=job["samples"],
        sampling={"max_tokens": job["new_tokens"], "temperature": 1.0},
        optim={"lr": LEARNING_RATE},
        eval={"every": 0},
    )
    with cg.Run(config.updated(job.get("settings", {}))) as run:
        run._engine.templates[
            "policy"
        ].stop_ids = frozenset()  # Fixed lengths, which no user would want.
        for batch in job["steps"]:
            tasks = [cg.Task(str(n), t["messages"], t["tools"]) for n, t in enumerate(batch)]
            started = time.perf_counter()
            groups = run.collect(None, tasks)
            run.update(run.advantages(groups))
            seconds.append(time.perf_counter() - started)
            turns = [episode.turns[0] for group in groups for episode in group.episodes]
            lengths += [len(turn.prompt_ids) + len(turn.sampled_ids) for turn in turns]
    return seconds, lengths


def trl_steps(job: dict[str, Any], scratch: str) -> tuple[list[float], list[int]]:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import BitsAndBytesConfig, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    marks, lengths, rewards = [], [], random.Random(0)

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            marks.append(time.perf_counter())

        on_step_end = on_step_begin

    def reward(prompts: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        encoded = trainer.processing_class(text=prompts)["input_ids"]
        lengths.extend(len(p) + len(c) for p, c in zip(encoded, completion_ids, strict=True))
        return [rewards.random() for _ in prompts]

    never = 0  # An id that stands in for the end of text and is not allowed to be sampled.
    settings = dict(  # noqa: C408
        output_dir=scratch,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": torch.float32},
        gradient_checkpointing=False,
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=len(job["steps"][0]) * job["samples"] // job["micro_batch"],
        use_transformers_continuous_batching=job["continuous_batching"],
        transformers_continuous_batching_config={"max_memory_percent": 0.1},
        num_generations=job["samples"],
        max_completion_length=job["new_tokens"],
        generation_kwargs={"eos_token_id": never, "suppress_tokens": [never]},
        temperature=1.0,
        beta=0.0,
        learning_rate=LEARNING_RATE,
        optim="adamw_torch_fused",
        max_steps=len(job["steps"]),
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
    )
    own = job.get("settings", {})
    generation = settings["generation_kwargs"] | own.get("generation_kwargs", {})
    config, adapting = GRPOConfig(**settings | own | {"generation_kwargs": generation}), {}
    if rank := job.get("lora_rank"):
        adapting["peft_config"] = LoraConfig(
            r=rank, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
        )
    if job.get("bits") == 4:
        adapting["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
    prompts = [{"prompt": task["text"]} for batch in job["steps"] for task in batch]
    trainer = GRPOTrainer(
        job["model"], reward, config, Dataset.from_list(prompts), callbacks=[Clock()], **adapting
    )
    trainer.eos_token_ids = [never]
    trainer.train()
    return [end - start for start, end in zip(marks[::2], marks[1::2], strict=True)], lengths


def peak_gb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def main() -> None:
    job_file, result_file = map(Path, sys.argv[1:])
    job = json.loads(job_file.read_text())
    torch.set_num_threads(job["threads"])
    with tempfile.TemporaryDirectory() as scratch:
        trainer = {"callgrove": callgrove_steps, "trl": trl_steps}[job["trainer"]]
        seconds, lengths = trainer(job, scratch)
    peak = peak_gb()
    result_file.write_text(json.dumps({"seconds": seconds, "lengths": lengths, "rss_gb": peak}))


if __name__ == "__main__":
    main()
