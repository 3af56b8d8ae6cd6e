"""Which column means what, in the layouts that datasets are published in."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from typing import Any

from callgrove.chat.messages import as_text, assistant_message
from callgrove.chat.values import as_list, decoded, lowered
from callgrove.data import bfcl
from callgrove.data.columns import Columns
from callgrove.data.conversations import (
    as_messages,
    from_glaive,
    from_hermes,
    from_transcript,
    is_message,
)
from callgrove.data.final_answers import boxed, gsm8k_answer
from callgrove.errors import InputError
from callgrove.records import Message

_CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "question", "query", "problem", "instruction", "input")
_ANSWERS = ["answer", "answers", "ground_truth", "tool_calls", "label", "target", "solution"]
_ANSWERS += ["completion", "output", "response"]
_TOOLS = ("tools", "functions", "function", "available_tools")
_SYSTEM = ("system", "system_prompt")
KNOWN_COLUMNS = frozenset(
    [*_CONVERSATIONS, *_PROMPTS, *_ANSWERS, *_TOOLS, *_SYSTEM, "id", "chat", "chosen", "rejected"]
) | {"reward_model", "data_source"}


@dataclass(frozen=True)
class Content:
    """What a layout finds in a row."""

    layout: str
    messages: list[Message]
    answer: Any = None
    tools: Any = None
    """As the row lists them: "" if it has the column and no value, None if it has no column."""
    extra: dict[str, Any] = field(default_factory=dict)
    reward: str | None = None
    """The built-in reward that such rows are scored with."""
    recorded: bool = False
    """Whether the assistant's messages are the answers."""


def read_content(row: Columns, answers: bfcl.AnswerFile, earlier: str | None) -> Content:
    """`earlier` is the layout of the file's last good row, by which a cut answer is noticed."""
    final = gsm8k_answer(row.peek("answer", "ground_truth")) if row.has("question") else None
    converted = row.has("messages") and row.has("tools") and row.has("answer")
    layouts: tuple[tuple[object, Callable[[Columns], Content]], ...] = (
        (row.has("chosen", "rejected", "preferred_output"), _preference),
        (row.is_mapped("prompt"), partial(_prompt, layout="columns")),
        (
            row.has("question") and row.has("function") and not converted,
            partial(_bfcl, answers=answers),
        ),
        (row.has("responses_create_params") and not converted, _nemo_gym),
        (row.has("prompt") and row.has("reward_model", "data_source"), _verl),
        (row.has("problem") and row.has("solution", "answer") and not converted, _math),
        (row.peek(*_CONVERSATIONS) is not None, _conversation),
        (row.has("chat") and row.has("system"), _glaive),
        (row.has("query") and row.has("answers") and row.has("tools"), _xlam),
        (row.has("question") and (final or earlier == "gsm8k"), _gsm8k),
        (row.has("instruction"), _alpaca),
        (row.has(*_CONVERSATIONS, *_PROMPTS), _prompt),
    )
    if not (read := next((read for fits, read in layouts if fits), None)):
        raise InputError(
            f"the row has no `messages` or `prompt`; its keys are {row.listing()}. Say which to "
            "use, as in data.columns.prompt=NAME data.columns.answer=NAME"
        )
    if read is not _preference:
        _check_label(row)
    content = read(row)
    if not content.messages:
        raise InputError("its prompt is empty")
    messages, system = content.messages, row.take(*_SYSTEM)
    if system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": as_text(system)}, *messages]
    tools = _tools(row) if content.tools is None else content.tools
    recorded = content.recorded or messages[-1]["role"] == "assistant"
    return replace(content, messages=messages, tools=tools, recorded=recorded)


def _check_label(row: Columns) -> None:
    """In TRL's unpaired preferences, `label` says whether the reply is a good one."""
    reply = row.first("completion", "response")
    is_verdict = str(row.peek("label")).lower() in ("true", "false", "0", "1", "0.0", "1.0")
    if is_verdict and row.has(reply) and row.first(*_ANSWERS) == "label":
        raise InputError(
            f"its `label` is true or false, beside a `{reply}`, so either may be the answer. Keep "
            f"only the good replies and set data.columns.answer={reply}, or set "
            "data.columns.answer=label"
        )


def _tools(row: Columns) -> Any:
    listed = row.has(*_TOOLS)
    tools = row.take(*_TOOLS)
    return "" if listed and tools is None else tools


def _conversation(row: Columns) -> Content:
    openai = row.peek("messages") is not None
    layout, column = ("openai", "messages") if openai else ("sharegpt", "conversations")
    messages, tools = as_messages(row.take(*_CONVERSATIONS), column), _tools(row)
    if messages and (tools is not None or "<tools>" in messages[0]["content"]):
        messages, in_prompt = from_hermes(messages)
        layout, tools = (layout, tools) if in_prompt is None else ("hermes", tools or in_prompt)
    # ShareGPT holds only recordings. OpenAI's messages may be a prompt with calls in its history.
    calls = any("tool_calls" in message for message in messages) and not row.has(*_ANSWERS)
    recorded = (calls and not openai) or bool(messages and messages[-1]["role"] == "assistant")
    solution = str(row.peek("solution"))  # A converted file is scored as its source was.
    reward = "gsm8k" if gsm8k_answer(solution) else "math" if boxed(solution) else None
    answer = row.take("answer") if recorded else _answer(row)
    return Content(layout, messages, answer, tools, reward=reward, recorded=recorded)


def _nemo_gym(row: Columns) -> Content:
    request = decoded(row.peek("responses_create_params"))
    if not isinstance(request, Mapping) or not request.get("input"):
        raise InputError("`responses_create_params` must be an object with an `input`")
    text = as_text(request.get("instructions") or "")
    system = [{"role": "system", "content": text}] * bool(text)
    messages = [*system, *as_messages(request["input"], "input")]
    return Content("nemo-gym", messages, _answer(row), request.get("tools"))


def _prompt(row: Columns, layout: str = "prompt") -> Content:
    messages = _asked(row)
    return Content(layout, messages, _answer(row))


def _asked(row: Columns) -> list[Message]:
    if (given := row.take(*_PROMPTS)) is None:
        return []
    if isinstance(given, str | int | float) and not row.is_mapped("prompt"):
        # Beside a question, these hold its subject, as in Alpaca and Dolly.
        subjects = [
            row.take(key)
            for key in ("input", "context")
            if isinstance(row.peek(key), str | int | float)
        ]
        given = "\n\n".join(filter(None, map(as_text, [given, *subjects])))
    return as_messages(given, "prompt")


def _answer(row: Columns) -> Any:
    """Under another name than `answer` it stays among the other columns too."""
    key = row.first(*_ANSWERS)
    return row.take(key) if key == "answer" else row.peek(key)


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
    answer = (
        row.take(row.first("answer", "output", "response"))
        if row.has("output", "response")
        else _answer(row)
    )
    return Content("alpaca", history + asked, answer)


def _xlam(row: Columns) -> Content:
    calls = as_list(_needed(row.take("answer", "answers"), "answers"), "answers")
    return Content("xlam", _asked(row), calls)


def _glaive(row: Columns) -> Content:
    messages, tools = from_glaive(
        as_text(row.take("system") or ""), as_text(row.take("chat") or "")
    )
    return Content("glaive", messages, tools=tools, recorded=True)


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
    sources = {"gsm8k": "(?i)gsm8k", "math": "MATH|math_dapo|^aime"}
    reward = next((name for name, known in sources.items() if re.search(known, source)), None)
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
        bare = "" if re.search(r"(?<![\\\w])[A-Za-z]{2,} [A-Za-z]{2,}", str(solution)) else solution
        answer = (boxed(str(solution)) or [bare])[-1]
    if answer in (None, ""):
        raise InputError("it has no `answer`, and no \\boxed{} answer in its `solution`")
    subject = row.peek("subject", "type")
    # Some sets also hold the problem as a prompt with instructions, or with its solution.
    prepared, problem = row.take("prompt", "messages"), row.take("problem")
    messages = as_messages(prepared or as_text(_needed(problem, "problem")), "problem")
    if messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return Content(
        "math", messages, answer, extra={"category": subject} if subject else {}, reward="math"
    )


def _preference(row: Columns) -> Content:
    given = row.take("prompt") if row.is_mapped("prompt") else row.take(*_CONVERSATIONS)
    keys, tools = ("chosen", "rejected"), None
    if row.has("preferred_output") and isinstance(
        request := row.peek("input"), Mapping
    ):  # OpenAI's.
        keys, tools = ("preferred_output", "non_preferred_output"), request.get("tools")
        given = row.take("input").get("messages", [])
    prompt = _asked(row) if given is None else as_messages(given, "prompt")
    chosen, rejected = (_side(row, key, whole=not prompt) for key in keys)
    pairs = zip(chosen[:-1], rejected[:-1], strict=False)
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    if any(message["role"] == "user" for message in chosen[:shared]):
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    if chosen == rejected:
        raise InputError("`chosen` and `rejected` are the same")
    given, pair = row.take("answer"), {"chosen": chosen, "rejected": rejected}
    return Content("preference", prompt, chosen[:1] if given is None else given, tools, pair)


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
