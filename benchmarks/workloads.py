"""The tasks that both trainers are timed on."""

import itertools
import os
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from callgrove.chat.template import ChatTemplate
from callgrove.config import Data
from callgrove.data.reading import Purpose, TaskReader
from callgrove.envs import assistant
from callgrove.records import Task

DATA = Path(os.environ.get("CALLGROVE_DATA", Path(__file__).resolve().parents[2] / "shared/data"))
TASKS = 4
SHARED_TOKENS, OWN_TOKENS, TOOL_TOKENS = 300, 20, 48


@dataclass(frozen=True)
class Workload:
    tasks: Callable[[ChatTemplate], list[Task]]
    algorithm: str = "grpo"
    new_tokens: int = 32
    turns: int = 1


def toolbox(template: ChatTemplate) -> list[Task]:
    """A tool list that all tasks share, and a few tokens of their own."""

    def ids(request: str, tools: list[Any]) -> tuple[int, ...]:
        return template.render([{"role": "user", "content": request}], tools).ids

    def shared(tools: list[Any]) -> int:
        pairs = zip(ids("Yes", tools), ids("No", tools), strict=False)
        return next(index for index, (first, second) in enumerate(pairs) if first != second)

    tools = list(assistant.tasks(held_out=True, version=1)[0].tools)
    for tool in list(tools):
        again = {**tool["function"], "name": f"{tool['function']['name']}_later"}
        if shared([*tools, {**tool, "function": again}]) <= SHARED_TOKENS:
            tools.append({**tool, "function": again})

    def described(text: str) -> list[Any]:
        return [*tools[:-1], {"function": {**tools[-1]["function"], "description": text}}]

    tools = described(_padded("Do it", lambda text: shared(described(text)), SHARED_TOKENS))
    starts = ["Check the weather in Oslo", "Buy six eggs", "Warm the hall", "Fly me to Rome"]
    total = SHARED_TOKENS + OWN_TOKENS
    requests = [_padded(start, lambda text: len(ids(text, tools)), total) for start in starts]
    return [Task(text, [{"role": "user", "content": text}], tools) for text in requests]


def sampled(file: str, count: int, *, whole: bool = False) -> Callable[..., list[Task]]:
    """The same rows each time. A conversation that is `whole` is one task."""

    def tasks(template: ChatTemplate) -> list[Task]:
        reader = TaskReader(str(DATA / file), Data(), purpose=Purpose(recordings=whole))
        return random.Random(0).sample(list(reader.checked()), count)

    return tasks


def tool_result(template: ChatTemplate) -> tuple[str, list[int]]:
    """Its text, and all the ids between a reply and the next, the template's own among them."""
    asked = [{"role": "user", "content": "Hi"}]
    before = len(template.render(asked, []).ids) + 1

    def between(text: str) -> list[int]:
        more = [{"role": "assistant", "content": "Hi"}, {"role": "user", "content": text}]
        return list(template.render([*asked, *more], []).ids[before:])

    text = _padded("Done", lambda text: len(between(text)), TOOL_TOKENS)
    return text, between(text)


def long_prompts(template: ChatTemplate) -> list[Task]:
    """Of 1,000 tokens, which share nothing but the template's own beginning."""

    def tokens(text: str) -> int:
        return len(template.render([{"role": "user", "content": text}], []).ids)

    texts = [_padded(f"{start} it", tokens, 1000) for start in ("Read", "Buy", "Warm", "Fly")]
    return [Task(text[:8], [{"role": "user", "content": text}]) for text in texts]


def _padded(text: str, tokens: Callable[[str], int], target: int) -> str:
    words = itertools.cycle("as soon as you can and then tell me how it went".split())
    while tokens(text) < target:
        text += f" {next(words)}"
    assert tokens(text) == target
    return text


_MULTIPLE = "bfcl/BFCL_v4_multiple.json"
WORKLOADS = {
    "toolbox": Workload(toolbox),
    "bfcl": Workload(sampled(_MULTIPLE, TASKS)),
    "agent": Workload(sampled(_MULTIPLE, 2), turns=4),
    "long": Workload(sampled("gsm8k/train.jsonl", 2), new_tokens=256),
    "dpo": Workload(sampled("llama-factory/dpo_en_demo.json", 8), "dpo"),
    "sft": Workload(sampled("llama-factory/glaive_toolcall_en_demo.json", 8, whole=True), "sft"),
}
