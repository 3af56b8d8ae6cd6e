"""Find our own replies in the history that an agent sends, so that their ids are used again."""

from collections.abc import Sequence

from callgrove.chat.messages import as_call
from callgrove.envs.memory import Messages
from callgrove.records import Message, Reply


class Said:
    """An episode's replies. Clients change a reply's spacing, JSON, ids and thinking."""

    def __init__(self) -> None:
        self._replies: list[tuple[Messages, Reply]] = []

    def add(self, history: Messages, reply: Reply) -> None:
        self._replies.append((history, reply))

    def restored(self, messages: Sequence[Message]) -> Messages:
        history: list[Message | Reply] = []
        ids: dict[object, str | None] = {}
        for message in messages:
            if message["role"] == "assistant" and (reply := self._find(message, history)):
                theirs = (call.get("id") for call in message.get("tool_calls", ()))
                ids = {id: call.id for id, call in zip(theirs, reply.tool_calls, strict=True) if id}
                history.append(reply)
            elif message.get("tool_call_id") in ids:
                history.append({**message, "tool_call_id": ids[message["tool_call_id"]]})
            else:
                history.append(message)
        return history

    def _find(self, message: Message, history: Messages) -> Reply | None:
        calls, words = list(map(as_call, message.get("tool_calls", ()))), message["content"].split()
        alike = [
            (asked, reply)
            for asked, reply in reversed(self._replies)
            if reply.tool_calls == calls and reply.content.split() == words
        ]
        # The same call may have been made twice, in other tokens.
        in_place = (reply for asked, reply in alike if list(asked) == list(history))
        return next(in_place, alike[0][1] if alike else None)
