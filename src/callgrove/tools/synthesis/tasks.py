"""Have a model write tasks, until there are enough that pass their checks and differ.

For each task it first writes the request, and then, shown only that, the answer.
"""

import json
import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from callgrove.chat.schemas import misfit_of_call
from callgrove.chat.tools import parameters_of, tool_name
from callgrove.data.prompt_keys import SPLIT_KEY, content_key
from callgrove.engine.rollouts.collector import Collector
from callgrove.errors import CallgroveError
from callgrove.protocols import Context
from callgrove.records import Task, Tool, ToolCall
from callgrove.tools.synthesis.sources import Passage
from callgrove.training.progress import progress

ATTEMPTS_PER_TASK = 5
_AT_ONCE = 32
TOOLS_SHOWN = 8
_ANSWER_WORDS = 12
_MANNERS = (
    *("a short command", "a polite question", "a casual message", "a formal request"),
    *("a request that first gives a reason", "a message with unusual values"),
)
_FOR_A_TOOL = """An assistant can use this function:
{tool}

Write one message that a user might send, for which the assistant would need this function. Make \
it {manner}. It must give a real value for {values}, and must not name the function. Write only \
the message."""
_FOR_A_PASSAGE = """{passage}

Write one question that a few words of this text answer. Write only the question."""
_ANSWERING = """{passage}

{question} Answer with a few words copied from the text."""


class Rejected(Exception):
    """What the model wrote fails a check. The message is counted, so it is the same each time."""


@dataclass
class SyntheticTasks:
    """The results so far. They are added as they come, so that a failure loses none."""

    model: str
    tasks: list[Task] = field(default_factory=list)
    rejected: Counter[str] = field(default_factory=Counter)
    _seen: set[str] = field(default_factory=set)

    def add(self, outcome: Task | Rejected) -> None:
        if isinstance(outcome, Rejected):
            self.rejected[str(outcome)] += 1
            return
        key = " ".join(re.findall(r"\w+", outcome.messages[0]["content"].casefold()))
        if key in self._seen:
            self.rejected["it repeats another"] += 1
        else:
            self._seen.add(key)
            extra = {**outcome.extra, "made_by": f"model:{self.model}"}
            name = f"made-{content_key(outcome.messages)}"  # So that files can be joined.
            self.tasks.append(replace(outcome, id=name, extra=extra))


def synthesise_tasks(
    results: SyntheticTasks, subjects: Sequence[Any], count: int, collector: Collector, seed: int
) -> None:
    """Add tasks to `results` until it has `count`. `subjects`, tools or passages, take turns."""
    order = random.Random(seed).sample(list(subjects), len(subjects))
    outcomes: dict[int, Task | Rejected] = {}

    async def rollout(task: Task, ctx: Context) -> float:
        subject = order[(number := task.answer) % len(order)]
        try:
            if isinstance(subject, Passage):
                outcomes[number] = await _passage_task(subject, ctx)
            else:
                outcomes[number] = await _tool_task(subject, subjects, ctx)
        except Rejected as reason:
            outcomes[number] = reason
        return 0.0

    tried, most = 0, ATTEMPTS_PER_TASK * count
    with progress(f"Synthesising {count} tasks", count) as advance:
        while len(results.tasks) < count and tried < most:
            size = min(_AT_ONCE, most - tried, count - len(results.tasks))
            attempts = [Task(f"{seed}/{n}", (), answer=n) for n in range(tried, tried + size)]
            tried += size
            try:
                groups = collector.collect(rollout, attempts, batch=None)
            finally:
                for number in sorted(outcomes):
                    results.add(outcomes.pop(number))
            failures = [episode.error for group in groups for episode in group.unscored]
            if len(failures) == size:
                raise CallgroveError(str(failures[0]).removeprefix("The rollout failed: "))
            results.rejected += Counter({"the model failed to answer": len(failures)})
            advance(len(results.tasks))


async def _tool_task(tool: Tool, catalogue: Sequence[Tool], ctx: Context) -> Task:
    rng, name = random.Random(ctx.seed), tool_name(tool)
    schema = parameters_of([tool], name)
    required = schema.get("required") or []
    optional = [key for key in schema.get("properties") or {} if key not in required]
    values = ", ".join([*required, *(key for key in optional if rng.random() < 0.5)])
    shown = json.dumps(tool["function"], ensure_ascii=False)
    instruction = _FOR_A_TOOL.format(
        tool=shown, manner=rng.choice(_MANNERS), values=values or "nothing"
    )
    request = await _generate(instruction, ctx, temperature=1.0)
    if re.search(rf"{re.escape(name)}\s*\(|[\"']name[\"']\s*:", request):
        raise Rejected("the request is itself a call")
    if "_" in name and name in request:
        raise Rejected("the request names the function")

    others = [other for other in catalogue if other is not tool]
    tools = [tool, *rng.sample(others, min(len(others), TOOLS_SHOWN - 1))]
    rng.shuffle(tools)
    reply = await ctx.chat(messages := [{"role": "user", "content": request}], tools, temperature=0)
    if reply.parse_error or not reply.tool_calls:
        raise Rejected("the answer is no call")
    if any(call.name != name for call in reply.tool_calls):
        raise Rejected("the answer calls another tool")
    if not all(misfit_of_call(c.arguments, schema) is None for c in reply.tool_calls):
        raise Rejected("the arguments do not fit the schema")
    calls = [ToolCall(call.name, call.arguments) for call in reply.tool_calls]
    return Task("", messages, tools, calls, {"category": name})


async def _passage_task(passage: Passage, ctx: Context) -> Task:
    question = await _generate(_FOR_A_PASSAGE.format(passage=passage.text), ctx, temperature=1.0)
    if not question.endswith(("?", "\uff1f")) or "\n" in question:
        raise Rejected("it is not one question")
    asking = _ANSWERING.format(passage=passage.text, question=question)
    answer = (await _generate(asking, ctx, temperature=0.0)).rstrip(".")
    pattern = r"\s+".join(map(re.escape, answer.split()))
    found = re.search(rf"(?i)(?<![a-z0-9-])(?<!\d[.,]){pattern}(?![a-z0-9]|[.,]\d)", passage.text)
    if not found or not 0 < len(answer.split()) <= _ANSWER_WORDS:
        raise Rejected("the answer is not a few words of the text")
    if answer.casefold() in question.casefold():
        raise Rejected("the question holds its answer")
    extra = {"source": passage.place, SPLIT_KEY: passage.place}
    return Task("", [{"role": "user", "content": asking}], (), " ".join(found[0].split()), extra)


async def _generate(instruction: str, ctx: Context, *, temperature: float) -> str:
    reply = await ctx.chat([{"role": "user", "content": instruction}], temperature=temperature)
    if ctx.turns[-1].finish_reason == "length":
        raise Rejected("it was cut off by sampling.max_tokens")
    text = reply.content.strip()
    text = text[1:-1] if re.fullmatch(r'["\u201c][^"\u201c]*["\u201d]', text) else text
    if not text.strip():
        raise Rejected("it is empty")
    return text.strip()
