"""A reply that is given to `ctx.chat`, as the ids that the model would have sampled for it.

Such a reply seldom has thinking, and learning it as it stands would teach a model not to think. So
the model thinks for itself first, and that thinking, like an empty block of it, carries no loss.
"""

from bisect import bisect_left
from collections.abc import Sequence

from callgrove.chat.parsing import THINKING, split_thinking
from callgrove.chat.replies import Ids, Prompt, encode
from callgrove.chat.spelling import spell
from callgrove.chat.template import ChatTemplate
from callgrove.records import Message

_CLOSERS = {**THINKING, "<|channel|>analysis": "<|end|><|start|>assistant"}
"""What opens thinking, and all that stands between it and the answer."""
END_OF_THINKING = tuple(_CLOSERS.values())


def has_thinking(message: Message) -> bool:
    return bool(message.get("reasoning_content") or split_thinking(message["content"])[0])


def may_think(template: ChatTemplate, prompt: Prompt) -> bool:
    """Whether the model's template knows of thinking, and this prompt has not turned it off."""
    source = template.tokenizer.get_chat_template(None, list(prompt.tools) or None)
    knows = template.can.reasoning_key or any(mark in source for mark in _CLOSERS)
    return bool(knows) and not prompt.text.rstrip().endswith(END_OF_THINKING)


def spell_given(
    template: ChatTemplate, history: Sequence[Message], prompt: Prompt, reply: Message, own: Ids
) -> tuple[Ids, Ids]:
    """The ids that lead up to the reply, and its own. `own` is what the model began to write."""
    ids = spell(template, history, reply, prompt.tools)[1]
    if has_thinking(reply):
        return (), ids
    cut = _past_thinking(template, prompt, ids) or 0
    return _thinking_in(template, prompt, own) or ids[:cut], ids[cut:]


def _thinking_in(template: ChatTemplate, prompt: Prompt, ids: Ids) -> Ids:
    """The thinking that these sampled ids begin with, closed if it was cut off."""
    if not ids or not (closer := _closer(template, prompt, ids)):
        return ()
    if end := _past_thinking(template, prompt, ids):
        return ids[:end]
    unstopped = tuple(token for token in ids if token not in template.stop_ids)
    return unstopped + encode(template.tokenizer, closer)


def _past_thinking(template: ChatTemplate, prompt: Prompt, ids: Ids) -> int | None:
    closer = _closer(template, prompt, ids)
    if not closer or closer not in template.decode(ids):
        return None
    return bisect_left(range(len(ids)), True, key=lambda end: closer in template.decode(ids[:end]))


def _closer(template: ChatTemplate, prompt: Prompt, ids: Ids) -> str | None:
    """What would close the thinking that the prompt ends with, or that the ids begin with."""
    before, text = prompt.text.rstrip(), template.decode(ids).lstrip()
    opened = (mark for mark in _CLOSERS if before.endswith(mark) or text.startswith(mark))
    return next(map(_CLOSERS.get, opened), None)
