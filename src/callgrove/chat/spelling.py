"""Tokenize a reply from offline data as the ids that the model would have to sample."""

from collections.abc import Sequence
from functools import partial

from callgrove.chat.abilities import QUESTION
from callgrove.chat.messages import as_call
from callgrove.chat.parsing import THINKING, split_thinking
from callgrove.chat.replies import Ids, Prompt, encode, header_end, shared_length
from callgrove.chat.template import ChatTemplate
from callgrove.errors import InputError
from callgrove.records import Message, Tool, ToolCall


def spell(
    template: ChatTemplate, history: Sequence[Message], reply: Message, tools: Sequence[Tool]
) -> tuple[Ids, Ids]:
    """The prompt as it is sent when sampling, and the reply up to its stop token."""
    prompt = template.render(history, tools)
    ids = _continuation(template, prompt, template.transcript([*history, reply], tools))
    if ids is None:  # Some templates render the history differently once a reply follows it.
        asked = template.render([QUESTION], tools)
        whole = template.transcript([QUESTION, reply], tools)
        ids = _continuation(template, asked, whole) or _after_header(template, asked, whole, reply)
    ids = _to_stop(template, ids)
    _check_thinking(template, prompt, ids, reply)
    calls = list(map(as_call, reply.get("tool_calls", ())))
    read = template.read(prompt, ids, stopped=True).tool_calls if calls and tools else calls
    if len(read) != len(calls) or not all(map(partial(_is_read_as, template), calls, read)):
        raise InputError(
            "in this model's format, a reply's calls would not be read back from "
            f"{template.decode(ids)[:200]!r}"
        )
    return prompt.ids, ids


def _is_read_as(template: ChatTemplate, written: ToolCall, read: ToolCall) -> bool:
    """A syntax may change a value's type or its margins, and a tokenizer may normalise it."""
    if (written.name, set(written.arguments)) != (read.name, set(read.arguments)):
        return False
    pairs = ((value, read.arguments[key]) for key, value in written.arguments.items())
    return all(
        got.strip() in (value.strip(), template.decode(encode(template.tokenizer, value)).strip())
        for value, got in pairs
        if isinstance(value, str) and isinstance(got, str)
    )


def _continuation(template: ChatTemplate, prompt: Prompt, whole: Ids) -> Ids | None:
    shared = shared_length(prompt.ids, whole)
    if shared == len(prompt.ids):
        return whole[shared:]
    if not template.decode(whole).startswith(prompt.text):
        return None
    # One token holds both the prompt's end and the reply's start.
    while len(text := template.decode(whole[:shared])) < len(prompt.text):
        shared += 1
    return encode(template.tokenizer, text[len(prompt.text) :]) + whole[shared:]


def _after_header(template: ChatTemplate, prompt: Prompt, whole: Ids, reply: Message) -> Ids:
    """The reply's ids, where the prompt ends in thinking tags that a transcript leaves out."""
    start = header_end(template.tokenizer, prompt.ids, whole)
    shut = next((mark for mark in THINKING.values() if prompt.text.rstrip().endswith(mark)), "")
    if shut and (text := template.decode(whole[start:])).startswith(shut):  # As in DeepSeek V3.2.
        return encode(template.tokenizer, text.removeprefix(shut))
    close = next((THINKING[mark] for mark in THINKING if prompt.text.rstrip().endswith(mark)), "")
    if not close or close in template.decode(whole[start:]):
        return whole[start:]
    gap = "" if template.decode(whole[start:]).startswith("\n") else "\n\n"
    return encode(template.tokenizer, f"{_thought(reply)}\n{close}{gap}") + whole[start:]


def _thought(reply: Message) -> str:
    return str(reply.get("reasoning_content") or split_thinking(reply["content"])[0]).strip()


def _check_thinking(template: ChatTemplate, prompt: Prompt, ids: Ids, reply: Message) -> None:
    if not (thought := _thought(reply)):
        return
    if prompt.text.rstrip().endswith(tuple(THINKING.values())):
        raise InputError(
            "a reply has thinking, which this model's prompt turns off. Remove it, or set "
            "chat.options.enable_thinking=true"
        )
    # As the tokenizer gives it back, since it may normalise text.
    if template.decode(encode(template.tokenizer, thought)).strip() not in template.decode(ids):
        raise InputError(
            "a reply has thinking, which this model's chat template leaves out. Remove it, or set "
            "chat.template to one that keeps it"
        )


def _to_stop(template: ChatTemplate, ids: Ids) -> Ids:
    end = next((at for at, token in enumerate(ids, 1) if token in template.stop_ids), None)
    if end is None:
        if template.tokenizer.eos_token_id is None:
            raise InputError("the model has no token that ends a reply")
        return (*ids, template.tokenizer.eos_token_id)
    if template.tokenizer.decode(ids[end:], skip_special_tokens=True).strip():
        raise InputError(
            "in this model's format, a reply would stop before its end, as one with several "
            "calls does where a message can hold only one"
        )
    return ids[:end]
