"""Find how a model writes calls and thinking, from what its chat template makes of probes."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from callgrove.chat.abilities import CALL, MARK, QUESTION, TOOL
from callgrove.chat.messages import assistant_message
from callgrove.chat.parsing import THINKING, split_thinking
from callgrove.chat.replies import Prompt
from callgrove.chat.spelling import spell
from callgrove.chat.template import ChatTemplate
from callgrove.errors import InputError
from callgrove.records import Message

CALL_ID = str(CALL.id)
"""In a frame's text, this stands for any id."""
GEMMA_QUOTE = '<|"|>'
_ANALYSIS = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"


@dataclass(frozen=True)
class Style:
    """How a call's arguments are written: `open`, then each as `key`, its value and `end`."""

    name: Literal["json", "python", "xml", "gemma"]
    open: str
    key: str
    quote: str
    end: str
    separator: str
    close: str

    def written(self, key: str, text: str) -> str:
        value = f"{self.quote}{text}{self.quote}"
        return f"{self.open}{self.key % key}{value}{self.end}{self.close}"


JSON = Style("json", "{", '"%s": ', '"', "", ", ", "}")
_STYLES = (
    JSON,
    Style("python", "(", "%s=", '"', "", ", ", ")"),
    Style("xml", "", "<parameter=%s>\n", "", "\n</parameter>\n", "", ""),
    Style("gemma", "{", "%s:", GEMMA_QUOTE, "", ",", "}"),
)


@dataclass(frozen=True)
class Frame:
    """Calls are `start` NAME `after_name` ARGUMENTS, and again after each `between`, then `end`."""

    start: str
    after_name: str
    style: Style
    between: str | None
    """None if a reply holds only one call."""
    end: str
    stop_id: int


def call_frame(template: ChatTemplate) -> Frame:
    refusal = (
        f"The calls of {template.tokenizer.name_or_path!r} cannot be constrained, since %s. Leave "
        "out tool_choice, and offer no tools beside a response_format."
    )
    try:
        one, stop_id = answer_of(template, assistant_message("", [CALL]))
    except InputError as error:
        raise InputError(refusal % error) from None
    start, _, rest = one.partition(CALL.name)
    for style in _STYLES:
        after_name, arguments, end = rest.partition(style.written("key", "value"))
        if arguments and CALL.name not in end:
            frame = Frame(start, after_name, style, None, end, stop_id)
            break
    else:
        raise InputError(refusal % f"its chat template writes one in an unknown way: {one!r}")
    with suppress(InputError):  # The template takes one call at a time.
        two, _ = answer_of(template, assistant_message("", [CALL, CALL]))
        parts = two.split(f"{CALL.name}{after_name}{arguments}")
        if len(parts) == 3 and parts[::2] == [start, end]:
            return replace(frame, between=parts[1])
    return frame


def content_frame(template: ChatTemplate) -> tuple[str, int]:
    """What comes before a reply's content, which is gpt-oss's channel, and the id after it."""
    answer, stop_id = answer_of(template, assistant_message(MARK))
    return answer.partition(MARK)[0].strip(), stop_id


def answer_of(template: ChatTemplate, reply: Message) -> tuple[str, int]:
    """A reply as the model writes it after its thinking, and its stop id."""
    tools = [TOOL] if "tool_calls" in reply else []
    prompt_ids, ids = spell(template, [QUESTION], reply, tools)
    text = template.decode(ids[:-1])
    answer = split_thinking(text, _opened(template.decode(prompt_ids)))[1] or ""
    return text if answer == text else answer.lstrip(), ids[-1]


def thinking_marks(template: ChatTemplate, prompt: Prompt) -> tuple[str, str] | None:
    """What opens and closes this reply's thinking. The first is empty if the prompt has done it."""
    if opened := _opened(prompt.text):
        return "", THINKING[opened]
    if prompt.text.rstrip().endswith(tuple(THINKING.values())):
        return None
    source = template.tokenizer.get_chat_template(None, list(prompt.tools) or None)
    return next((marks for marks in (_ANALYSIS, *THINKING.items()) if marks[0] in source), None)


def call_marks(frame: Frame) -> list[str]:
    """The tags by which a text is read as making a call. Python's calls and Llama's have none."""
    return re.findall(r"<[^<>\s]+>?|\[\w+\]", frame.start)


def _opened(prompt: str) -> str | None:
    return next((mark for mark in THINKING if prompt.rstrip().endswith(mark)), None)
