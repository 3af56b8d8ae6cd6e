"""Read a data set through once, in little memory, and say what a run would make of it."""

import heapq
import random
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from callgrove.chat.template import ChatTemplate
from callgrove.config import Config, Source
from callgrove.data.expected import plain_answer
from callgrove.data.reading import Tally, TaskReader
from callgrove.data.tasks import Recording, content_key
from callgrove.errors import InputError
from callgrove.records import Task
from callgrove.rewards.function_calls import calls_in
from callgrove.rollouts.asking import check_length
from callgrove.run.functions import load_function
from callgrove.run.given import GivenExamples

RENDERED, LONGEST = 2000, 50
"""Tokens are counted on a random sample of tasks, and on those with the most text."""

_Numbered = tuple[int, Task]


@dataclass
class Inspection:
    tally: Tally
    duplicates: int = 0
    overlap: int | None = None
    tokens: dict[str, Any] | None = None
    prompt: str | None = None
    """This, the answer and the other columns are the first task's."""
    answer: Any = None
    other_columns: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def inspect_data(source: Source, config: Config) -> Inspection:
    examples = (
        GivenExamples(config, load_function("parser", config.parser)) if config.offline else None
    )
    reader = TaskReader(source, config.data, purpose=examples.purpose if examples else None)
    found, seen, unanswered, toolless = Inspection(reader.tally), set(), 0, 0
    sample: list[_Numbered] = []
    longest: list[tuple[int, int, _Numbered]] = []
    draws = random.Random(0)
    for count, task in enumerate(reader.tolerant()):
        seen.add(int(content_key(task.messages), 16))
        if isinstance(task, Recording):  # Its last prompt stands for it.
            task = replace(task, messages=task.messages[: task.replies[-1]])
        entry = reader.tally.rows - 1, task
        unanswered += task.answer is None and not config.offline
        toolless += bool(calls_in(task.answer)) and not task.tools
        if count < RENDERED:
            sample.append(entry)
        elif 0 < (place := draws.randrange(count + 1)) < RENDERED:  # The first stays, to be shown.
            sample[place] = entry
        size = sum(len(message["content"]) for message in task.messages) + 400 * len(task.tools)
        (heapq.heappush if count < LONGEST else heapq.heappushpop)(longest, (size, count, entry))
    reader.check_not_empty()

    if duplicates := reader.tally.tasks - len(seen):
        found.duplicates = duplicates
        found.notes.append(f"{duplicates} tasks repeat the prompt of an earlier one.")
    if unanswered:
        found.notes.append(f"{unanswered} tasks have no answer, which most built-in rewards need.")
    if toolless:
        found.notes.append(f"{toolless} tasks expect a call and have no tools to show.")
    found.notes += reader.notes()
    if config.data.eval:
        others = TaskReader(config.data.eval, config.data, "test").checked()
        found.overlap = sum(int(content_key(task.messages), 16) in seen for task in others)
        found.notes.append(f"{found.overlap} tasks of data.eval are in this data too.")
    if sample:
        first = sample[0][1]
        found.answer, found.other_columns = plain_answer(first.answer), list(map(str, first.extra))
        _count_tokens(found, sample, [entry for _, _, entry in longest], config)
    return found


def _count_tokens(
    found: Inspection, sample: list[_Numbered], longest: list[_Numbered], config: Config
) -> None:
    from callgrove.models.loading import load_chat  # Imports torch.

    try:
        template, context_length = load_chat(config, load_function("parser", config.parser))
    except InputError as error:
        if config.model_fields_set & {"model", "chat", "parser"}:
            raise
        found.notes.append(f"Tokens were not counted. {error}")
        return
    lengths = _lengths(found, template, {task.id: (row, task) for row, task in sample + longest})
    if not (sampled := [lengths[task.id] for _, task in sample if task.id in lengths]):
        return
    found.tokens = {
        "total": round(fmean(sampled) * found.tally.tasks),
        "mean": round(fmean(sampled), 1),
        "max": max(lengths.values()),
        "estimated": found.tally.tasks > RENDERED,
    }
    refusals = []
    for name, length in lengths.items():
        try:
            check_length(length, config.sampling.max_tokens, config, context_length)
        except InputError as error:
            refusals.append(f"such as task {name!r}: {error}")
    if refusals:
        found.notes.append(
            f"{len(refusals)} of the {len(lengths)} counted are too long, {refusals[0]}"
        )


def _lengths(
    found: Inspection, template: ChatTemplate, tasks: dict[str, _Numbered]
) -> dict[str, int]:
    controls = [t.content for t in template.tokenizer.added_tokens_decoder.values() if t.special]
    lengths, templated = {}, 0
    for row, task in tasks.values():
        try:
            prompt = template.render(task.messages, task.tools)
        except InputError as error:
            found.tally.add_problem(row, f"task {task.id!r}: {error}")
            continue
        lengths[task.id], found.prompt = len(prompt.ids), found.prompt or prompt.text
        templated += task.messages[-1]["content"].startswith(tuple(controls))
    if templated:
        found.notes.append(
            f"{templated} prompts begin with a control token, which stays text. If they already "
            "hold a chat template, give them as messages instead."
        )
    return lengths
