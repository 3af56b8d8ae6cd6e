"""The work that both trainers are given, and running one of them in a process of its own."""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

from workloads import Workload, tool_result

from callgrove import Config, Example, Task
from callgrove.chat.parsing import auto
from callgrove.chat.template import ChatTemplate
from callgrove.models.chats import load_chat
from callgrove.training.setup.offline_examples import OfflineExamples

Job = dict[str, Any]
SAMPLES = 8


class TrainerFailed(Exception):
    pass


def make_job(model: str, workload: Workload, threads: int, device: str = "cpu") -> Job:
    """Of two steps. The first is short: it loads the kernels and allocates the optimiser."""
    template, _ = load_chat(Config(model=model))
    tasks, entry = workload.tasks(template), _entry_maker(model, workload, template)
    warm_up = [Task(str(n), [{"role": "user", "content": str(n)}]) for n in range(len(tasks))]
    if workload.algorithm == "grpo":
        steps = [list(map(entry, own)) for own in (warm_up, tasks)]
    else:
        steps = [[_cut(entry(task)) for task in tasks], list(map(entry, tasks))]
    text, between = tool_result(template)
    return {
        **{"model": model, "algorithm": workload.algorithm, "threads": threads, "steps": steps},
        **{"samples": SAMPLES, "new_tokens": workload.new_tokens, "turns": workload.turns},
        **{"tool_text": text, "tool_ids": between, "warm_up_tokens": 4, "device": device},
    }


def repeated(job: Job, steps: int) -> Job:
    """The short step, and then the whole one so many times."""
    short, whole = job["steps"]
    return {**job, "steps": [short, *[whole] * steps]}


def measure(job: Job) -> dict[str, float]:
    """Figures of the last step, and the peak memory."""
    return list(steps_of(job))[-1]


def steps_of(job: Job) -> Iterator[dict[str, float]]:
    """Figures of each step but the first. Between them, the trainer waits and uses no core."""
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w+") as log:
        (file := Path(scratch, "job.json")).write_text(json.dumps(job))
        command = [sys.executable, Path(__file__).with_name("trainers.py"), file]
        # torch.set_num_threads would make every side's attention slower than its users'.
        env = os.environ | dict.fromkeys(
            ("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(job["threads"])
        )
        if "checkout" in job:
            paths = str(Path(job["checkout"], "src")), env.get("PYTHONPATH")
            env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        if job["trainer"] != "callgrove" or "checkout" in job:
            env.pop("GOMP_SPINCOUNT", None)  # Importing this callgrove has set it.
        with Popen(command, stdin=PIPE, stdout=PIPE, stderr=log, text=True, env=env) as trainer:
            for number in range(len(job["steps"])):
                print(file=trainer.stdin, flush=True)
                if not (line := trainer.stdout.readline()):
                    log.seek(0)
                    raise TrainerFailed(f"{job['trainer']} failed:\n{log.read()[-1500:]}")
                if number:
                    yield _checked(job, json.loads(line))


def _checked(job: Job, figures: dict[str, Any]) -> dict[str, float]:
    if (did := sorted(figures.pop("work"))) != (given := sorted(_work_of(job))):
        raise TrainerFailed(f"{job['trainer']} did {did}, and was given {given}.")
    shown = {key: job[key] for key in ("micro_batch", "sampling") if key in job}
    print(job["trainer"], shown, {k: round(v, 2) for k, v in figures.items()}, file=sys.stderr)
    return figures


def _work_of(job: Job) -> list[list[int]]:
    """For each sequence of the last step: its length, and how many of its ids have a loss."""
    if job["algorithm"] != "grpo":
        sequences = [one for task in job["steps"][-1] for one in task["sequences"]]
        return [[len(one["ids"]), sum(one["mask"])] for one in sequences]
    sampled = job["turns"] * job["new_tokens"]
    added = sampled + (job["turns"] - 1) * len(job["tool_ids"])
    return [[len(task["ids"]) + added, sampled] for task in job["steps"][-1]] * job["samples"]


def _entry_maker(model: str, workload: Workload, template: ChatTemplate) -> Callable[[Task], Job]:
    def prompt(task: Task) -> Job:
        rendered = template.render(task.messages, task.tools)
        shown = {"messages": task.messages, "tools": task.tools}
        return {**shown, "text": rendered.text, "ids": rendered.ids}

    if workload.algorithm == "grpo":
        return prompt
    example_of = OfflineExamples(Config(model=model, algorithm=workload.algorithm), auto).of
    return lambda task: {"sequences": sequences_of(example_of(task), workload.algorithm)}


def sequences_of(example: Example, algorithm: str) -> list[Job]:
    """A pair's two sides, or the one chain that a conversation's turns make."""
    found = []
    for turns in [[turn] for turn in example.turns] if algorithm == "dpo" else [example.turns]:
        ids = turns[-1].prompt_ids + turns[-1].sampled_ids
        mask = [0] * len(ids)
        for turn in turns:
            own = turn.prompt_ids + turn.sampled_ids
            assert ids[: len(own)] == own
            mask[len(turn.prompt_ids) : len(own)] = [1] * len(turn.sampled_ids)
        found.append({"ids": ids, "mask": mask})
    return found


def _cut(task: Job) -> Job:
    """Four ids of the prompt, and four with a loss."""
    sequences = [
        {key: values[first - 4 : first + 4] for key, values in one.items()}
        for one in task["sequences"]
        if (first := one["mask"].index(1))
    ]
    return {"sequences": sequences}
