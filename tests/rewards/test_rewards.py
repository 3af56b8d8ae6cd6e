import multiprocessing
import re

import pytest
import support

import callgrove as cg
from callgrove.chat.parsing import parse_reply
from callgrove.data.answers import AcceptedCall

F = cg.ToolCall("f", {"a": 1, "b": "x"})


def score(text, *expected):
    task = cg.Task("t", (), (support.tool("f"), support.tool("g")), list(expected))
    return cg.rewards.calls(task, cg.Episode("e", (support.turn([], [], reply=parse_reply(text)),)))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("Hello", 0.0),
        ("f(a=1", 0.0),
        ("made_up(a=1)", 0.1),
        ("g(a=1, b='x')", 0.2),
        ("f()", 0.5),
        ("f(a=1, b='X')", 0.65),
        ("f(a=True, b='x')", 0.65),
        ("f(a='1', b='x')", 0.65),
        ("f(a=1, b='x', c=0)", 0.7),
        ("f(a=1, b='x')\nf(a=1, b='x')", 0.5),
        ("f(b='x', a=1.0)", 1.0),
    ],
)
def test_partial_credit_and_strict_correctness(text, value):
    reward = score(text, F)
    assert (reward.value, reward.correct) == (pytest.approx(value), value == 1)


def test_when_no_call_is_expected_only_abstaining_is_right():
    assert [score(text).correct for text in ("Hello", "f(a=1)", "f(a=")] == [True, False, False]


def test_parallel_calls_pair_up_in_any_order():
    either, only_one = AcceptedCall("f", {"a": [1, 2]}), AcceptedCall("f", {"a": [1]})
    assert score("f(a=1)\nf(a=2)", either, only_one).correct
    assert not score("f(a=2)\nf(a=2)", either, only_one).correct


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("f(city='new york', box={'w': 1})", True),
        ("f(city='NYC', unit='km', box={'w': 1, 'h': 2})", True),
        ("f(city='NYC', unit='mi', box={'w': 1})", False),
        ("f(city='NYC', box={'h': 2})", False),
        ("f(box={'w': 1})", False),
    ],
)
def test_accepted_values_and_plain_equality_agree(text, right):
    options = {"city": ["New York", "NYC"], "unit": ["km", ""], "box": [{"w": [1], "h": [2, ""]}]}
    assert score(text, AcceptedCall("f", options)).correct == right
    assert (parse_reply(text).tool_calls == [AcceptedCall("f", options)]) == right


def test_a_checker_that_hangs_is_killed():
    def matches(text):
        return bool(re.fullmatch("(a+)+", text))

    assert cg.rewards.killable(matches)("aaa") is True
    with pytest.raises(cg.InputError, match="killed after"):
        cg.rewards.killable(matches, seconds=0.2)("a" * 100 + "b")
    with pytest.raises(cg.InputError, match="TypeError"):
        cg.rewards.killable(matches)(None)
    assert multiprocessing.active_children() == []


def test_running_out_of_tokens_is_not_abstaining():
    cut = support.turn([], [], reply=parse_reply("Let me see"), finish_reason="length")
    assert not cg.rewards.calls(cg.Task("t", (), answer=[]), cg.Episode("e", (cut,))).correct
