"""Earlier replies, which a client names by their id or sends back in its own spelling."""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence

from callgrove.chat.messages import as_call
from callgrove.envs.memory import Messages
from callgrove.records import Message, Reply, images_in
from callgrove.serving.endpoint.forms import Refused

MAX_RESPONSES = 1024
MAX_CHARACTERS = 2**27


class StoredResponses:
    """The conversations that `previous_response_id` can name. The oldest are dropped."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, tuple[Messages, int]] = OrderedDict()
        self._characters = 0

    def get(self, id: str | None) -> Messages:
        if id and id not in self._kept:
            advice = "Send the whole conversation."
            raise Refused(
                400, f"That response is not kept. {advice}", "previous_response_not_found"
            )
        return self._kept[id][0] if id else ()

    def add(self, id: str, messages: Messages) -> None:
        media = images_in(message for message in messages if not isinstance(message, Reply))
        self._kept[id] = messages, len(repr(messages)) + sum(len(one.data) for one in media)
        self._characters += self._kept[id][1]
        while len(self._kept) > MAX_RESPONSES or self._characters > MAX_CHARACTERS:
            self._characters -= self._kept.popitem(last=False)[1][1]

    def add_alias(self, id: str, known: str) -> None:
        if known in self._kept:
            self.add(id, self._kept[known][0])


class ReplyMatcher:
    """Recognises an episode's replies, though clients change spacing, JSON, ids and thinking."""

    def __init__(self) -> None:
        self._replies: list[Reply] = []
        self._by_length: dict[int, list[tuple[list[Message | Reply], Reply]]] = defaultdict(list)
        """Each reply with the history that it answered, keyed by the length of that history."""

    def add(self, history: Messages, reply: Reply) -> None:
        self._replies.append(reply)
        self._by_length[len(history)].append((list(history), reply))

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

    def _find(self, message: Message, history: list[Message | Reply]) -> Reply | None:
        calls, words = list(map(as_call, message.get("tool_calls", ()))), message["content"].split()

        def is_alike(reply: Reply) -> bool:
            return reply.tool_calls == calls and reply.content.split() == words

        # The same call may have been made twice, in other tokens.
        for asked, reply in reversed(self._by_length.get(len(history), ())):
            if is_alike(reply) and asked == history:
                return reply
        return next(filter(is_alike, reversed(self._replies)), None)
