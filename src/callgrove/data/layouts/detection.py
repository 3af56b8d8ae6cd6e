"""Pick the layout of a row, read it, and apply the steps that all layouts share.

To add a layout, write a module with `matches(row)` and `read(row)`, as `seal_tools.py` has, and
list the pair in `LAYOUTS`. The layouts that need only a few lines are here.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from callgrove.chat.messages import as_text
from callgrove.data.columns import Columns, canonical
from callgrove.data.final_answers import boxed, gsm8k_answer
from callgrove.data.layouts import acebench, bfcl, preferences, seal_tools, toolrl
from callgrove.data.layouts.api_logs import logged_reply
from callgrove.data.layouts.content import (
    ANSWERS,
    CONVERSATIONS,
    PROMPTS,
    REPLIES,
    SYSTEM,
    TOOLS,
    Content,
    required,
    take_answer,
    take_history,
    take_prompt,
    take_tools,
)
from callgrove.data.layouts.conversations import as_messages, from_glaive, is_learned, replies_in
from callgrove.data.layouts.image_columns import SOUNDS
from callgrove.data.layouts.tools_in_text import extract_tools, with_results_untagged
from callgrove.errors import InputError, LeftOut
from callgrove.records import Message
from callgrove.util.values import as_list, decoded, lowered

KNOWN_COLUMNS = frozenset(CONVERSATIONS + PROMPTS + ANSWERS + TOOLS + SYSTEM).union(
    "id chat chosen rejected reward_model data_source contents calling".split()
)
"""The names by which a table's header is told from a title above it."""

# These columns say whether a row's reply is a good one, as in KTO's unpaired preferences.
_VERDICTS = ("label", "kto_tag", "is_correct", "correct", "desirable")
_GOOD = ("true", "1", "1.0", "yes", "good", "chosen", "desirable", "correct")
_BAD = ("false", "0", "0.0", "-1", "no", "bad", "rejected", "undesirable", "incorrect")


def read_content(row: Columns) -> Content:
    if not (read := next((read for matches, read in LAYOUTS if matches(row)), None)):
        raise InputError(
            f"the row has no `messages` or `prompt`; its keys are {row.listing()}. Say which to "
            "use, as in data.columns.prompt=NAME data.columns.answer=NAME"
        )
    shows_reply = _answer_is_a_reply(row, read)
    content = read(row)
    if not content.messages:
        raise InputError("its prompt is empty")
    if content.messages[-1]["role"] == "assistant" and logged_reply(decoded(row.peek("response"))):
        raise InputError("its `response` goes on from an assistant's message. Join the two")
    messages = with_system(content.messages, as_text(row.take(*SYSTEM) or ""))
    tools = take_tools(row) if content.tools is None else content.tools
    recorded = content.recorded or messages[-1]["role"] == "assistant"
    content = replace(content, messages=messages, tools=tools, recorded=recorded)
    content = _with_completion(content if row.is_mapped("prompt") else _with_tools_read(content))
    if content.recorded or shows_reply:
        reply = content.messages[-1]["content"] if content.recorded else content.answer
        _check_not_marked_bad(row, reply, layout=content.layout)
    return content


def with_system(messages: list[Message], text: str | None) -> list[Message]:
    """Put the text at the start of the system message, unless that holds it already."""
    if not text:
        return messages
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    if f"\n{text.strip()}\n" in f"\n{first['content'].strip()}\n":
        return messages
    return [{**first, "content": f"{text}\n\n{first['content']}".strip()}, *rest]


def _answer_is_a_reply(row: Columns, read: object) -> bool:
    """Whether the answer is a model's reply, which another column may mark as a bad one."""
    reply, source = row.first(*REPLIES), row.first(*ANSWERS)
    if read is preferences.read or not (row.has(reply) or row.is_mapped("answer")):
        return False
    # In TRL's unpaired preferences, `label` says whether the reply is a good one.
    if source == "label" and read is not _alpaca and _word(row.peek("label")) in _GOOD + _BAD:
        raise InputError(
            f"its `label` is true or false, beside a `{reply}`, so either may be the answer. Set "
            f"data.columns.answer={reply} to keep the good replies, or data.columns.answer=label"
        )
    return read is _alpaca or source == reply or row.mapped_to("answer") in REPLIES


def _with_tools_read(content: Content) -> Content:
    """Take out the tools and tool results that some datasets write into the prompt's text."""
    text = "\n".join(message["content"] for message in content.messages[:2])
    if not content.tools and not content.messages[2:] and toolrl.is_toolrl(text):
        messages, tools, reply = toolrl.from_toolrl(text, required(content.answer, "answer"))
        return replace(content, layout="toolrl", messages=messages, answer=[reply], tools=tools)
    layout, messages, tools = extract_tools(content.messages)
    if layout == "hermes" or (layout and not content.tools):
        content = replace(content, layout=layout, messages=messages, tools=content.tools or tools)
    if content.tools is None:
        return content
    return replace(content, messages=with_results_untagged(content.messages))


def _with_completion(content: Content) -> Content:
    """Make an answer of several messages a recording, with the prompt's own replies masked."""
    replies = None if content.recorded else replies_in(content.answer)
    if not replies or (len(replies) == 1 and is_learned(replies[0])):
        return content
    prompt = [{**m, "weight": 0} if m["role"] == "assistant" else m for m in content.messages]
    return replace(content, messages=[*prompt, *replies], answer=None, recorded=True)


def _check_not_marked_bad(row: Columns, reply: Any, layout: str) -> None:
    for key in _VERDICTS:
        if (word := _word(row.peek(key))) not in _BAD:
            continue
        is_declared = row.mapped_to("answer") in ("completion", "response")
        if key == "label" and layout == "alpaca" and (word != "false" or _word(reply) in _BAD):
            continue  # It is the reply's class. There a verdict is called `kto_tag`.
        if key != "label" or word == "false" or is_declared:
            raise LeftOut(f"their `{key}` marks the reply as a bad one")
        raise InputError(
            f"its `label` is {word}, which may be a class or may mark the reply as a bad one. "
            "Write a verdict as true or false, or set data.columns.category=label"
        )


def _word(value: Any) -> str:
    return str(value).strip(" .\n").lower() if isinstance(value, str | int | float) else ""


def _mapped_columns(row: Columns) -> Content:
    """A row whose prompt column the user named with `data.columns.prompt`."""
    return Content("columns", take_prompt(row), take_answer(row))


def _prompt_and_answer(row: Columns) -> Content:
    history, prompt = take_history(row), take_prompt(row)
    if not prompt and (row.peek(*SOUNDS) is not None or row.is_mapped("images")):
        prompt = [{"role": "user", "content": ""}]
    return Content("prompt", prompt and history + prompt, take_answer(row))


def _is_only_spoken(row: Columns) -> bool:
    """A column that we do not know may hold a written request, which must not be lost."""
    known = KNOWN_COLUMNS.union(SOUNDS, ("category", "transcript", "transcription"))
    texts = (key for key, value in row.others().items() if any(map(str.isalpha, str(value or ""))))
    has_clip = row.has(*SOUNDS) or row.is_mapped("images")
    return has_clip and known.issuperset(map(canonical, texts))


def _conversation(row: Columns) -> Content:
    openai = row.peek("messages") is not None
    layout, column = ("openai", "messages") if openai else ("sharegpt", "conversations")
    messages, tools = as_messages(row.take(*CONVERSATIONS), column), take_tools(row)
    # ShareGPT holds only recordings. OpenAI's messages may be a prompt with calls in its history.
    calls = any("tool_calls" in message for message in messages) and not row.has(*ANSWERS)
    recorded = (calls and not openai) or bool(messages and messages[-1]["role"] == "assistant")
    solution = str(row.peek("solution"))  # A converted file is scored as its source was.
    reward = "gsm8k" if gsm8k_answer(solution) else "math" if boxed(solution) else None
    answer = row.take("answer") if recorded else take_answer(row)
    return Content(layout, messages, answer, tools, reward=reward, recorded=recorded)


def _nemo_gym(row: Columns) -> Content:
    request = decoded(row.peek("responses_create_params"))
    if not isinstance(request, Mapping) or not request.get("input"):
        raise InputError("`responses_create_params` must be an object with an `input`")
    system = as_text(request.get("instructions") or "")
    messages = as_messages(request["input"], "input")
    if system:
        messages.insert(0, {"role": "system", "content": system})
    return Content("nemo-gym", messages, take_answer(row), request.get("tools"))


def _alpaca(row: Columns) -> Content:
    history, prompt = take_history(row), take_prompt(row)
    if row.has("output", "response"):
        answer = row.take(row.first("answer", "output", "response"))
    else:
        answer = take_answer(row)
    return Content("alpaca", prompt and history + prompt, answer)


def _xlam(row: Columns) -> Content:
    calls = as_list(required(row.take("answer", "answers"), "answers"), "answers")
    return Content("xlam", take_prompt(row), calls)


def _glaive(row: Columns) -> Content:
    system, chat = (as_text(row.take(key) or "") for key in ("system", "chat"))
    messages, tools = from_glaive(system, chat)
    return Content("glaive", messages, tools=tools, recorded=True)


def _verl(row: Columns) -> Content:
    model = decoded(row.peek("reward_model") or {}, python=True)
    if not isinstance(model, Mapping):
        raise InputError('`reward_model` must be an object such as {"ground_truth": "72"}')
    truth = lowered(model).get("ground_truth")
    answer = take_answer(row) if truth is None or row.is_mapped("answer") else truth
    source = str(row.peek("data_source") or "")
    sources = {"gsm8k": "(?i)gsm8k", "math": "MATH|math_dapo|^aime"}
    reward = next((name for name, known in sources.items() if re.search(known, source)), None)
    extra = {"category": source} if source else {}
    return Content("verl", take_prompt(row), answer, extra=extra, reward=reward)


def _is_gsm8k(row: Columns) -> bool:
    """After one GSM8K row the next is taken for one too, so that a cut answer is reported."""
    if not row.has("question"):
        return False
    return row.file.last_layout == "gsm8k" or bool(gsm8k_answer(row.peek("answer", "ground_truth")))


def _gsm8k(row: Columns) -> Content:
    solution = required(row.take("answer", "ground_truth"), "answer")
    if (final := gsm8k_answer(solution)) is None:
        raise InputError("its answer does not end in `#### NUMBER`, as those of the rows before do")
    return Content("gsm8k", take_prompt(row), final, extra={"solution": solution}, reward="gsm8k")


def _is_math(row: Columns) -> bool:
    return row.has("problem") and row.has("solution", "answer") and not _is_converted(row)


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
    messages = as_messages(prepared or as_text(required(problem, "problem")), "problem")
    if messages and messages[-1]["role"] == "assistant":
        messages.pop()
    extra = {"category": subject} if subject else {}
    return Content("math", messages, answer, extra=extra, reward="math")


def _is_converted(row: Columns) -> bool:
    """Whether `callgrove data convert` wrote the row, which keeps its source's other columns."""
    return row.has_all("messages", "tools", "answer")


# A row is read by the first layout that matches it, so specific layouts go before general ones.
LAYOUTS: list[tuple[Callable[[Columns], bool], Callable[[Columns], Content]]] = [
    (preferences.matches, preferences.read),
    (lambda row: row.is_mapped("prompt"), _mapped_columns),
    (bfcl.matches, bfcl.read),
    (acebench.matches, acebench.read),
    (seal_tools.matches, seal_tools.read),
    (lambda row: row.has("responses_create_params") and not _is_converted(row), _nemo_gym),
    (lambda row: row.has("prompt") and row.has("reward_model", "data_source"), _verl),
    (_is_math, _math),
    (lambda row: row.peek(*CONVERSATIONS) is not None, _conversation),
    (lambda row: row.has_all("chat", "system"), _glaive),
    (lambda row: row.has_all("query", "answers", "tools"), _xlam),
    (_is_gsm8k, _gsm8k),
    (lambda row: row.has("instruction"), _alpaca),
    (lambda row: row.has(*CONVERSATIONS, *PROMPTS) or _is_only_spoken(row), _prompt_and_answer),
]
