"""Which column means what, in the layouts that datasets are published in."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from callgrove.chat.messages import as_text, assistant_message
from callgrove.chat.values import as_list, decoded, lowered
from callgrove.data import bfcl
from callgrove.data.columns import Columns
from callgrove.data.conversations import as_messages, from_glaive, from_transcript, is_message
from callgrove.data.final_answers import boxed, gsm8k_answer
from callgrove.errors import InputError
from callgrove.records import Message

_CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "question", "query", "problem", "instruction", "input")
_ANSWERS = ("answer", "answers", "ground_truth", "tool_calls", "label", "target", "solution")
_ANSWERS_LAST = ("completion", "output", "response")
KNOWN_COLUMNS = frozenset(
    (*_CONVERSATIONS, *_PROMPTS, *_ANSWERS, *_ANSWERS_LAST, "id", "tools", "function", "functions")
) | {"system", "chat", "chosen", "rejected", "reward_model", "data_source"}


@dataclass
class Content:
    """What a layout finds in a row."""

    layout: str
    messages: list[Message]
    answer: Any = None
    tools: Any = None
    extra: dict[str, Any] = field(default_factory=dict)
    reward: str | None = None
    """The built-in reward that such rows are scored with."""


def read_content(row: Columns, answers: bfcl.AnswerFile, earlier: str | None) -> Content:
    """`earlier` is the layout of the file's last good row."""
    if row.has("chosen", "rejected"):
        return _preference(row)
    if row.is_mapped("prompt"):
        return _prompt(row, "columns")
    if row.has("question") and row.has("function") and not row.has("messages"):
        return _bfcl(row, answers)
    final = gsm8k_answer(row.peek("answer", "ground_truth")) if row.has("question") else None
    layouts: tuple[tuple[object, Callable[[Columns], Content]], ...] = (
        (row.has("prompt") and row.has("reward_model", "data_source"), _verl),
        (row.has("problem") and row.has("solution", "answer") and not _is_ours(row), _math),
        (row.peek(*_CONVERSATIONS) is not None, _conversation),
        (row.has("chat") and row.has("system"), _glaive),
        (row.has("query") and row.has("answers") and row.has("tools"), _xlam),
        (row.has("question") and (final or earlier == "gsm8k"), _gsm8k),
        (row.has("instruction"), _alpaca),
        (row.has(*_CONVERSATIONS, *_PROMPTS), _prompt),
    )
    if read := next((read for fits, read in layouts if fits), None):
        return read(row)
    raise InputError(
        f"the row has no `messages` or `prompt`; its keys are {row.listing()}. Say which to use, "
        "as in data.columns.prompt=NAME data.columns.answer=NAME"
    )


def _is_ours(row: Columns) -> bool:
    return row.has("messages") and row.has("tools") and row.has("answer")


def _conversation(row: Columns) -> Content:
    layout = "openai" if row.peek("messages") is not None else "sharegpt"
    messages = as_messages(
        row.take(*_CONVERSATIONS), "messages" if layout == "openai" else "conversations"
    )
    recorded = messages and messages[-1]["role"] == "assistant"
    return Content(layout, messages, row.take("answer") if recorded else _answer(row))


def _prompt(row: Columns, layout: str = "prompt") -> Content:
    messages = _asked(row)
    return Content(layout, messages, _answer(row))


def _asked(row: Columns) -> list[Message]:
    # Beside a question, `input` is its subject, as in Alpaca.
    given, mapped = row.take(*_PROMPTS), row.is_mapped("prompt")
    if isinstance(given, str) and not mapped and (subject := row.take("input")) not in (None, ""):
        given = f"{given}\n\n{as_text(subject)}"
    return (
        []
        if given is None
        else as_messages(as_text(given) if isinstance(given, int | float) else given, "prompt")
    )


def _answer(row: Columns) -> Any:
    """Under another name than `answer` it stays among the other columns too."""
    answer = row.peek(*_ANSWERS, *_ANSWERS_LAST)
    if row.has("answer"):
        row.take("answer")
    return answer


def _alpaca(row: Columns) -> Content:
    history: list[Message] = []
    for pair in as_list(row.take("history") or [], "history"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InputError("`history` must be a list of [question, reply] pairs")
        history += [
            {"role": "user", "content": as_text(pair[0])},
            assistant_message(as_text(pair[1])),
        ]
    if not (asked := _asked(row)):
        return Content("alpaca", [])
    return Content(
        "alpaca",
        history + asked,
        row.take("answer", "output", "response") if row.has("output", "response") else _answer(row),
    )


def _xlam(row: Columns) -> Content:
    calls = as_list(_needed(row.take("answer", "answers"), "answers"), "answers")
    return Content("xlam", _asked(row), calls)


def _glaive(row: Columns) -> Content:
    messages, tools = from_glaive(
        as_text(row.take("system") or ""), as_text(row.take("chat") or "")
    )
    return Content("glaive", messages, tools=tools)


def _bfcl(row: Columns, answers: bfcl.AnswerFile) -> Content:
    identifier = str(row.peek("id"))
    category = bfcl.category_of(identifier)
    messages = as_messages(bfcl.one_turn(row.take("question")), "question")
    truth = row.take("ground_truth")
    calls = bfcl.accepted_calls(answers.truth(identifier) if truth is None else truth)
    return Content("bfcl", messages, calls, row.take("function"), {"category": category})


def _verl(row: Columns) -> Content:
    model = decoded(row.peek("reward_model") or {}, python=True)
    if not isinstance(model, Mapping):
        raise InputError('`reward_model` must be an object such as {"ground_truth": "72"}')
    truth = lowered(model).get("ground_truth")
    answer = _answer(row) if truth is None or row.is_mapped("answer") else truth
    source = str(row.peek("data_source") or "")
    reward = next((name for name in ("gsm8k", "math") if name in source.lower()), None)
    extra = {"category": source} if source else {}
    return Content("verl", _asked(row), answer, extra=extra, reward=reward)


def _gsm8k(row: Columns) -> Content:
    solution = _needed(row.take("answer", "ground_truth"), "answer")
    if (final := gsm8k_answer(solution)) is None:
        raise InputError("its answer does not end in `#### NUMBER`, as those of the rows before do")
    return Content("gsm8k", _asked(row), final, extra={"solution": solution}, reward="gsm8k")


def _math(row: Columns) -> Content:
    answer, solution = row.take("answer"), row.peek("solution")
    if answer is None:
        # A bare value is its own answer. A worked solution must say which part is.
        bare = "" if len(str(solution).split()) > 8 else solution
        answer = (boxed(str(solution)) or [bare])[-1]
    if answer in (None, ""):
        raise InputError("it has no `answer`, and no \\boxed{} answer in its `solution`")
    subject = row.peek("subject", "type")
    messages = as_messages(as_text(_needed(row.take("problem"), "problem")), "problem")
    row.take("messages")  # Such sets repeat the problem and its solution there.
    return Content(
        "math", messages, answer, extra={"category": subject} if subject else {}, reward="math"
    )


def _preference(row: Columns) -> Content:
    given = row.take("prompt") if row.is_mapped("prompt") else row.take(*_CONVERSATIONS)
    prompt = _asked(row) if given is None else as_messages(given, "prompt")
    chosen, rejected = (_side(row, key, whole=not prompt) for key in ("chosen", "rejected"))
    pairs = zip(chosen[:-1], rejected[:-1], strict=False)
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    if any(message["role"] == "user" for message in chosen[:shared]):
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    if chosen == rejected:
        raise InputError("`chosen` and `rejected` are the same")
    row.take("answer")
    return Content("preference", prompt, chosen[:1], extra={"chosen": chosen, "rejected": rejected})


def _side(row: Columns, key: str, *, whole: bool) -> list[Message]:
    """With `whole`, there is no prompt, so text must be the whole conversation."""
    given = _needed(row.take(key), key)
    listed = decoded(given)
    if is_message(listed) or (isinstance(listed, list) and listed and all(map(is_message, listed))):
        messages = as_messages(listed, key)
    else:
        text = given if isinstance(given, str) else json.dumps(given)
        messages = (whole and from_transcript(text)) or [assistant_message(text)]
    if not messages[-1]["content"].strip() and "tool_calls" not in messages[-1]:
        raise InputError(f"`{key}` is empty")
    return messages


def _needed(value: Any, name: str) -> Any:
    if value is None:
        raise InputError(f"`{name}` is missing or empty")
    return value
