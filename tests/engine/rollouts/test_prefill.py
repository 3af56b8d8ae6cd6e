"""A reply that is begun for the model, and one that is given under a constraint."""

import pytest
import scripted
import support
from scripted import TEMPLATE, in_turn

import callgrove as cg

TOOL = support.tool("add", n="integer")


def test_a_prefill_is_part_of_the_reply_and_carries_no_loss():
    async def rollout(task, ctx):
        reply = await ctx.chat(task.messages, prefill="So, the")
        await ctx.chat([*task.messages, reply, *support.ask("And?")], prefill="A.", stop=".")

    episode = scripted.episode(rollout, in_turn(" city.", " B. C"))
    first, second = episode.turns
    assert (first.reply.text, second.reply.text) == ("So, the city.", "A. B")
    assert second.parent is first
    assert TEMPLATE.decode(first.prompt_ids).endswith("assistant\nSo, the")
    assert [TEMPLATE.decode(t.sampled_ids) for t in episode.turns] == [" city.<|im_end|>", " B."]


def played(**options):
    async def rollout(task, ctx):
        await ctx.chat(task.messages, [TOOL], **options)

    return scripted.episode(rollout, in_turn())


@pytest.mark.parametrize(
    ("options", "trained"),
    [
        ({"reply": "the city", "prefill": "the"}, " city"),
        ({"reply": "the city", "prefill": "the ci"}, "ty"),
        ({"reply": cg.ToolCall("add", {"n": 1}), "prefill": "add(", "tool_choice": "add"}, "n=1)"),
    ],
)
def test_a_given_reply_is_learned_from_the_end_of_its_prefill(options, trained):
    (turn,) = played(**options).turns
    assert TEMPLATE.decode(turn.sampled_ids) == f"{trained}<|im_end|>"
    assert turn.reply.text == options["prefill"] + trained
    assert (turn.constraint is not None) == ("tool_choice" in options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reply": "the city", "prefill": "a"}, "must begin with the prefill 'a'"),
        ({"reply": "No.", "tool_choice": "required"}, "does not fit its tool_choice"),
        ({"reply": cg.ToolCall("add", {"n": "x"}), "tool_choice": "add"}, "does not fit"),
        ({"tool_choice": "add", "stop": ")"}, "`stop` could cut a required call"),
    ],
)
def test_what_does_not_go_together_is_refused(options, cause):
    assert cause in played(**options).error
