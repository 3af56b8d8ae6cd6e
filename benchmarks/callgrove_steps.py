"""callgrove's side of a job."""

import random
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import arithmetic
from arithmetic import timed
from jobs import Job
from trainers import LEARNING_RATE, Report

import callgrove as cg
from callgrove.training.updater import with_model_outputs

Batch = tuple[Sequence[cg.Example], float, float]
"""With the seconds of its sampling, and of all that came before its update."""


def train(job: Job, scratch: str, report: Report) -> None:
    precision = "fp32" if job["device"] == "cpu" else "bf16"
    config = cg.Config(model=job["model"], out=scratch, device=job["device"], precision=precision)
    config = config.updated({"steps": len(job["steps"]), "optim.lr": LEARNING_RATE})
    config = config.updated({"eval.every": 0, "checkpoint.every": 0})
    is_rl = job["algorithm"] == "grpo"
    # The ids come from the job, so the data only has to suit the algorithm.
    row = {"prompt": "a"} | (
        {"chosen": "b", "rejected": "c"} if job["algorithm"] == "dpo" else {"completion": "b"}
    )
    own = _rl_settings(job) if is_rl else {"algorithm": job["algorithm"], "data.train": [row]}
    with cg.Run(config.updated(own).updated(job.get("settings", {}))) as run:
        for examples, sampling, before in (_from_rollouts if is_rl else _from_given_ids)(run, job):
            metrics, seconds = timed(run.update, examples)
            update = run._folder.metrics()[-1]["time/update"]
            times = {"s": before + seconds, "sampling_s": sampling, "update_s": update}
            tokens = {f"tokens_{kind}": metrics[f"tokens/{kind}"] for kind in ("flat", "computed")}
            chains = [example.turns for example in examples]
            if job["algorithm"] == "dpo":
                chains = [(turn,) for own in chains for turn in own]
            flops = arithmetic.of_update(run.engine.models["policy"].model.network, examples)
            rest = {"rest_s": times["s"] - sampling - update, "update_gflop": flops / 1e9}
            report({**times, **rest, **tokens, "work": list(map(_work, chains))})


def _rl_settings(job: Job) -> dict[str, Any]:
    rewards = random.Random(0)
    sampling = {"max_tokens": job["new_tokens"], "temperature": 1.0}
    return {"reward": lambda task, episode: rewards.random(), "sampling": sampling} | {
        "algorithm": "grpo",
        "group_size": job["samples"],
    }


def _from_rollouts(run: cg.Run, job: Job) -> Iterator[Batch]:
    run.engine.templates["policy"].stop_ids = frozenset()  # Fixed lengths, which no user wants.

    async def rollout(task: cg.Task, ctx: cg.Context) -> None:
        messages, limit = list(task.messages), job["new_tokens" if run.step else "warm_up_tokens"]
        for _ in range(job["turns"]):
            reply = await ctx.chat(messages, tools=task.tools, max_tokens=limit)
            messages += [reply, {"role": "user", "content": job["tool_text"]}]

    def collect(batch: list[Job]) -> list[cg.Group]:
        tasks = [cg.Task(str(n), one["messages"], one["tools"]) for n, one in enumerate(batch)]
        return run.collect(rollout, tasks)

    for batch in job["steps"]:
        groups, sampling = timed(collect, batch)
        examples, seconds = timed(run.advantages, groups)
        yield examples, sampling, sampling + seconds


def _from_given_ids(run: cg.Run, job: Job) -> list[Batch]:
    batches = [[_example(task) for task in batch] for batch in job["steps"]]
    if job["algorithm"] == "sft":
        return [(examples, 0.0, 0.0) for examples in batches]
    # As in a run, the reference scores them all before the first update.
    scored = [timed(_with_reference, run, examples) for examples in batches]
    return [(examples, 0.0, seconds) for examples, seconds in scored]


def _with_reference(run: cg.Run, examples: list[cg.Example]) -> list[cg.Example]:
    return with_model_outputs(run.engine, examples, ["reference"])


def _example(task: Job) -> cg.Example:
    turns, signs = [], []
    for one, sign in zip(task["sequences"], (1.0, -1.0), strict=False):
        signs += [sign] * sum(one["mask"])
        end, ids = 0, tuple(one["ids"])
        for has_loss, run in groupby(one["mask"]):
            start, end = end, end + len(list(run))
            if has_loss:
                turns.append(cg.Turn(added_ids=ids[:start], sampled_ids=ids[start:end]))
    return cg.Example(tuple(turns), tuple(signs))


def _work(turns: Sequence[cg.Turn]) -> list[int]:
    last = turns[-1]
    return [len(last.prompt_ids + last.sampled_ids), sum(len(t.sampled_ids) for t in turns)]
