"""Replies that were made elsewhere, as episodes that a reward can score."""

from collections.abc import Mapping, Sequence
from typing import Any

from callgrove.chat.messages import as_call, as_list, as_message
from callgrove.chat.parsing import parse_reply
from callgrove.data.files import read_rows
from callgrove.errors import InputError, suggest
from callgrove.records import Episode, Reply, Task, Turn

_SHAPE = 'Write {"id": ..., "reply": ...} on each line.'


def read_replies(path: str, tasks: Sequence[Task]) -> list[tuple[Any, Task, Episode]]:
    """Each line's id as it was written, its task, and an episode of one turn."""
    by_id = {task.id: task for task in tasks}
    found = []
    for row in read_rows(path):
        try:
            if not isinstance(row.value, Mapping) or not {"id", "reply"} <= set(row.value):
                raise InputError(f"{row.problem or 'a key is missing'}. {_SHAPE}")
            name = row.value["id"]
            if (task := by_id.get(str(name))) is None:
                raise InputError(f"no task has the id {name!r}. {suggest(str(name), by_id)}")
            reply = _reply(row.value["reply"])
        except InputError as error:
            raise InputError(f"{row.place}: {error}") from None
        messages, tools = tuple(task.messages), tuple(task.tools)
        turn = Turn(added_ids=(), sampled_ids=(), reply=reply, added_messages=messages, tools=tools)
        found.append((name, task, Episode(row.place, (turn,))))
    if not found:
        raise InputError(f"{path} has no replies. {_SHAPE}")
    return found


def _reply(value: object) -> Reply:
    if isinstance(value, str):
        return parse_reply(value)
    if not isinstance(value, Mapping) or not {"content", "tool_calls"} & set(value):
        raise InputError("`reply` must be text or an OpenAI assistant message.")
    text = as_message({"role": "assistant", "content": value.get("content")})["content"]
    if not value.get("tool_calls"):
        return parse_reply(text)
    try:
        return Reply(text, list(map(as_call, as_list(value["tool_calls"], "tool_calls"))), text)
    except InputError as error:  # The model's mistake, so it is scored and not refused.
        return Reply(text, content=text, parse_error=str(error))
