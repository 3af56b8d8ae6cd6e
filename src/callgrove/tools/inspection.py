"""Read a data set through once, in little memory, and say what a run would make of it."""

import heapq
import random
from collections import Counter
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from callgrove.chat.template import ChatTemplate
from callgrove.config import Config, Source
from callgrove.data.derived import derived_from, shares_of
from callgrove.data.expected import plain_answer
from callgrove.data.layouts.call_text import looks_like_call
from callgrove.data.neighbours import ToolPool
from callgrove.data.prompt_keys import content_key
from callgrove.data.reading import Problem, Purpose, RowCounts, TaskReader
from callgrove.data.recordings import Recording, prompt_keys, tasks_in
from callgrove.engine.rollouts.requests import check_length
from callgrove.errors import InputError
from callgrove.records import Task
from callgrove.rewards.function_calls import calls_in
from callgrove.training.setup.offline_examples import OfflineExamples
from callgrove.training.setup.prepare import load_functions
from callgrove.training.setup.resolving import with_reward_for
from callgrove.training.setup.winnable import AnswerCheck

RENDERED, LONGEST = 2000, 50
"""Tokens are counted, and answers checked, on a random sample of tasks and those with most text."""
_MOST_CHARACTERS = 20_000_000
"""The most text to tokenise, since each task of a long recording repeats all that came before."""

_Numbered = tuple[int, Task]
_Chat = tuple[ChatTemplate, int | None]


@dataclass
class Inspection:
    row_counts: RowCounts
    duplicates: int = 0
    overlap: int | None = None
    tokens: dict[str, Any] | None = None
    prompt: str | None = None
    """The prompt, the answer and the other columns are those of the first task."""
    answer: Any = None
    other_columns: list[str] = field(default_factory=list)
    unwinnable: list[Problem] = field(default_factory=list)
    """The tasks that a run would leave out. If they would stop it, they are problems instead."""
    notes: list[str] = field(default_factory=list)


def inspect_data(source: Source, config: Config) -> Inspection:
    parser = load_functions(config, ["parser"])["parser"]
    purpose = Purpose(parser=parser) if config.plays else OfflineExamples(config, parser).purpose
    reader = TaskReader(source, config.data, purpose=purpose)
    found, unanswered, count = Inspection(reader.row_counts), 0, 0
    seen: set[int] = set()
    sample: list[_Numbered] = []
    longest: list[tuple[int, int, _Numbered]] = []
    rng = random.Random(0)
    derived, taken = Counter(dict.fromkeys(shares_of(config.data), 0)), set[str]()
    pool = ToolPool()
    if config.data.borrowed_tools:
        for row in TaskReader(source, config.data, purpose=purpose).tolerant():
            pool.add(row.tools)
    for row in reader.tolerant():
        if derived:
            made = derived_from(row, config.data, taken, pool)
            derived.update(task.extra["category"] for _, task in made)
        keys = [content_key(row.messages)] if purpose.recordings else prompt_keys(row)
        seen.update(int(key, 16) for key in keys)
        for task in [row] if purpose.recordings else tasks_in(row):
            entry, last = (reader.row_counts.rows - 1, task), task
            if task.answer is None and not config.offline:
                unanswered += 1
            if count < RENDERED:
                sample.append(entry)
            elif 0 < (place := rng.randrange(count + 1)) < RENDERED:  # The first is to be shown.
                sample[place] = entry
            count += 1
        keep = heapq.heappush if len(longest) < LONGEST else heapq.heappushpop
        keep(longest, (_size(last), count, entry))
    reader.check_not_empty()

    if duplicates := reader.row_counts.tasks - len(seen):
        found.duplicates = duplicates
        found.notes.append(f"{duplicates} tasks repeat the prompt of an earlier one.")
    if unanswered:
        found.notes.append(f"{unanswered} tasks have no answer, which most built-in rewards need.")
    found.notes += [f"data.{kind} adds {added} tasks." for kind, added in derived.items()]
    found.notes += reader.notes()
    if config.data.eval:
        others = TaskReader(config.data.eval, config.data, "test", Purpose(parser=parser)).checked()
        found.overlap = sum(int(key, 16) in seen for row in others for key in prompt_keys(row))
        found.notes.append(f"{found.overlap} tasks of data.eval are in this data too.")
    if sample:
        first = sample[0][1]
        found.answer, found.other_columns = plain_answer(first.answer), list(map(str, first.extra))
        chat = _load_chat(found, config, parser)
        _check_answers(found, sample, config.updated({"data.train": source}), chat)
        if chat:
            _count_tokens(found, sample, [entry for _, _, entry in longest], config, chat)
    return found


def _size(task: Task) -> int:
    return sum(len(message["content"]) + 200 for message in task.messages) + 400 * len(task.tools)


def _load_chat(found: Inspection, config: Config, parser: Any) -> _Chat | None:
    """The chat template and context length, or None if the default model is out of reach."""
    from callgrove.models.chats import load_chat  # Imports torch.

    try:
        return load_chat(config, parser)
    except InputError as error:
        if config.model_fields_set & {"model", "chat", "parser"}:
            raise
        found.notes.append(f"Tokens were not counted, and no answer was written out. {error}")
        return None


def _check_answers(
    found: Inspection, sample: list[_Numbered], config: Config, chat: _Chat | None
) -> None:
    row_counts, config = found.row_counts, with_reward_for(config, found.row_counts.reward)
    if config.reward.use is None and not config.offline:
        # The user has yet to name the reward that these need, which is no fault of the file.
        others = [task for _, task in sample if not _is_about_calls(task)]
        if any(task.answer is not None for task in others):
            found.notes.append(
                "The default reward, `calls`, cannot score answers that are not calls. To check "
                "them, and to train, add reward=exact, gsm8k, math or FILE.py:FUNCTION."
            )
        sample = [(row, task) for row, task in sample if _is_about_calls(task)]
    functions = load_functions(config, ["rollout", "reward", "parser"])
    check = AnswerCheck(config, functions, lambda: chat and chat[0])
    failures = [
        Problem(row, f"task {task.id!r} cannot be won: {cause}")
        for row, task in sample
        if (cause := check.cause(task))
    ]
    is_whole = row_counts.tasks <= RENDERED
    if check.is_too_many(len(failures), len(sample), len(sample) if is_whole else row_counts.tasks):
        for failure in failures:
            row_counts.add_problem(failure.row, failure.message)
    elif failures:
        found.unwinnable = failures
        counted = f"{len(failures)} of the {len(sample)} tasks that were checked"
        listing = [failure.message for failure in failures[:20]]
        found.notes.append("\n".join([f"A run would leave out {counted}:", *listing]))
    if check.too_long:
        found.notes.append(check.note_on_length())


def _is_about_calls(task: Task) -> bool:
    if task.answer is None:
        return False
    is_call = isinstance(task.answer, str) and looks_like_call(task.answer, task.tools)
    return bool(task.tools) or calls_in(task.answer) is not None or is_call


def _count_tokens(
    found: Inspection,
    sample: list[_Numbered],
    longest: list[_Numbered],
    config: Config,
    chat: _Chat,
) -> None:
    template, context_length = chat
    every = 1 + sum(_size(task) for _, task in sample) // _MOST_CHARACTERS
    sample = sample[::every]
    lengths = _lengths(found, template, {task.id: (row, task) for row, task in sample + longest})
    if not (sampled := [lengths[task.id] for _, task in sample if task.id in lengths]):
        return
    found.tokens = {
        "total": round(fmean(sampled) * found.row_counts.tasks),
        "mean": round(fmean(sampled), 1),
        "max": max(lengths.values()),
        "estimated": found.row_counts.tasks > len(sample),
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
        if isinstance(task, Recording):  # Its last prompt stands for it.
            task = replace(task, messages=task.messages[: task.replies[-1]])
        try:
            prompt = template.render(task.messages, task.tools)
        except InputError as error:
            found.row_counts.add_problem(row, f"task {task.id!r}: {error}")
            continue
        lengths[task.id], found.prompt = len(prompt.ids), found.prompt or prompt.text
        if task.messages[-1]["content"].startswith(tuple(controls)):
            templated += 1
    if templated:
        found.notes.append(
            f"{templated} prompts begin with a control token, which stays text. If they already "
            "hold a chat template, give them as messages instead."
        )
    return lengths
