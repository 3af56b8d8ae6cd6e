"""The ids that a given reply is trained on, under real chat templates."""

import families
import pytest
import support

import callgrove as cg
from callgrove.chat.spelling import spell
from callgrove.chat.template import ChatTemplate

THINKING = "<think>\nWHY\n</think>\n\nANSWER"
R1_END = "<｜end▁of▁sentence｜>"  # noqa: RUF001


def spelled(name, content, **more):
    text = families.template(name)
    tokenizer = families.stand_in_tokenizer(text, R1_END if R1_END in text else "<|im_end|>")
    tokenizer.add_tokens(["<｜User｜>", "<｜Assistant｜>"], special_tokens=True)  # noqa: RUF001
    template, reply = ChatTemplate(tokenizer), {"role": "assistant", "content": content, **more}
    prompt, ids = spell(template, support.ask("hi"), reply, [])
    assert prompt == template.render(support.ask("hi"), []).ids
    assert ids[-1] in template.stop_ids
    return template.decode(ids[:-1])


@pytest.mark.parametrize(
    ("name", "plain", "thinking"),
    [
        ("qwen2_5", "ANSWER", THINKING),
        ("qwen3", "<think>\n\n</think>\n\nANSWER", THINKING),
        ("qwen3_5_think", "\n</think>\n\nANSWER", "WHY\n</think>\n\nANSWER"),
        ("deepseek_r1_distill", "\n</think>\n\nANSWER", "WHY\n</think>\n\nANSWER"),
        ("mistral_medium_3_5", "ANSWER", "[THINK]WHY[/THINK]ANSWER"),
    ],
)
def test_a_reply_continues_the_prompt_in_the_models_own_form(name, plain, thinking):
    assert spelled(name, "ANSWER") == plain
    assert spelled(name, THINKING) == thinking


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("qwen3_5_nothink", "prompt turns off"),
        ("gemma4", "template leaves out"),
        ("deepseek_r1_distill_v2", "template leaves out"),
    ],
)
def test_thinking_that_would_be_lost_or_misplaced_is_refused(name, cause):
    assert spelled(name, "ANSWER") == "ANSWER"
    with pytest.raises(cg.InputError, match=cause):
        spelled(name, THINKING)
    with pytest.raises(cg.InputError, match=cause):
        spelled(name, "ANSWER", reasoning_content="WHY")
