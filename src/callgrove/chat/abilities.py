"""Probe what a chat template can render, since many silently drop what they cannot."""

from collections.abc import Callable, Sequence

from callgrove.chat.messages import REASONING_KEYS, assistant_message
from callgrove.chat.tools import as_tool
from callgrove.errors import InputError
from callgrove.records import Message, Tool, ToolCall

Render = Callable[[Sequence[Message], Sequence[Tool], bool], str]
"""Takes messages, tools and whether to ask for a reply. Gives "" if the template refuses."""

MARK = "callgrove_probe"
QUESTION: Message = {"role": "user", "content": "Hello"}
CALL = ToolCall("look_up", {"key": "value"}, "abcdefghi")
TOOL = as_tool(
    {
        "name": CALL.name,
        "description": MARK,
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "A key."}},
            "required": ["key"],
        },
    }
)


class Abilities:
    def __init__(self, render: Render) -> None:
        def shows(*messages: Message, tool: Tool | None = None, ask: bool = True) -> bool:
            return MARK in render(messages, [tool] if tool else [], ask)

        def shows_in_reply(reply: Message) -> bool:
            return shows(QUESTION, reply, tool=unmarked if self.tools else None, ask=False)

        if not shows({**QUESTION, "content": MARK}):
            raise InputError(
                "The chat template leaves out a user's text. "
                "Set chat.template=FILE.jinja to one that takes plain text."
            )
        unmarked = as_tool({**TOOL["function"], "description": "Finds."})
        marked = ToolCall(CALL.name, {"key": MARK}, "jklmnopqr")
        system: Message = {"role": "system", "content": MARK}
        result: Message = {"role": "tool", "content": MARK, "tool_call_id": CALL.id}
        plain, calling = assistant_message("Hi"), assistant_message("", [CALL])

        self.tools = shows(QUESTION, tool=TOOL)
        self.bare_tools = shows(QUESTION, tool=as_tool({"name": MARK}))
        """Whether it takes tools with no description or properties."""
        self.whole_tools = shows(QUESTION, tool={**unmarked["function"], MARK: 1})
        """Whether it prints a tool as it is, whatever its keys."""
        referring = {"properties": {"key": {"$ref": "#/$defs/Key"}}, "type": "object"}
        referring["$defs"] = {"Key": {"type": "string", "description": MARK}}
        self.references = shows(
            QUESTION, tool=as_tool({**unmarked["function"], "parameters": referring})
        )
        """Whether it shows what a `$ref` leads to."""
        self.calls = shows_in_reply(assistant_message("", [marked]))
        self.parallel_calls = shows_in_reply(assistant_message("", [CALL, marked]))
        self.lone_results = shows(QUESTION, plain, result, plain, QUESTION, tool=unmarked)
        """Whether it shows a tool's result that follows no call, as after a malformed one."""
        keys = (
            k for k in REASONING_KEYS for m in (plain, calling) if shows_in_reply({**m, k: MARK})
        )
        self.reasoning_key = next(keys, None)
        thinking = {self.reasoning_key: "Hm"} if self.reasoning_key else {}
        with_words = [
            {**assistant_message(t, [c]), **thinking} for t, c in ((MARK, CALL), ("Hi", marked))
        ]
        self.text_beside_calls = all(map(shows_in_reply, with_words))

        self.system = shows(system, QUESTION)
        answered = calling, {**result, "content": "1"}
        self.system_after_results = shows(system, QUESTION, *answered, tool=unmarked)
        """Mistral's v0.3 and Nemo templates lose the system message when a result comes last."""
        keeps_first = shows(system, QUESTION, plain, {**system, "content": "Go on."}, QUESTION)
        self.late_system = keeps_first and shows(QUESTION, plain, system, QUESTION)

        self.repeated_roles = shows({"role": "user", "content": MARK}, QUESTION)
        # Some templates join two replies into one, whose words then come before its calls.
        earlier = assistant_message("", [marked]) if self.tools else assistant_message(MARK)
        later = f"{MARK}!"
        both = render([QUESTION, earlier, assistant_message(later), QUESTION], [unmarked], True)
        self.repeated_replies = both.count(MARK) == 2 and both.rfind(MARK) == both.find(later)
        """One reply straight after another, as when a call's result was not recorded."""
