"""The kind of each error, and what is marked in the reply."""

from functools import partial

import pytest
import support

import callgrove as cg
from callgrove.data.matching import AcceptedCall
from callgrove.runs.episodes import rows_of
from callgrove.runs.outcomes import change, outcomes
from callgrove.util.storage import plain

TOOLS = [support.tool("f", city="string", days="integer"), support.tool("g")]
OSLO, LIMA = (cg.ToolCall("f", {"city": city, "days": 2}) for city in ("Oslo", "Lima"))


def outcome(answer, *texts, reward=cg.rewards.calls):
    task = cg.Task("t", support.ask("Hi"), TOOLS, answer)
    played = [support.episode(text, TOOLS) for text in texts]
    scored = tuple(cg.Episode("e", one.turns, reward(task, one)) for one in played)
    return outcomes(plain(list(rows_of([cg.Group(task, scored)]))))["t"]


@pytest.mark.parametrize(
    ("answer", "text", "error", "marked"),
    [
        ([OSLO], 'f(city="oslo", days=2)', None, []),
        ([OSLO], 'f(city="OSLO", days=3)', "wrong arguments", [("days=3", "wrong")]),
        ([OSLO], 'f(city="Oslo")', "wrong arguments", [("days", "missing")]),
        ([OSLO], 'f(city="Oslo", days=2, x=1)', "wrong arguments", [("x=1", "wrong")]),
        ([OSLO], "g()", "wrong tool", [("g", "wrong")]),
        ([OSLO], "It rains.", "no call", []),
        ([], "g()", "unneeded call", [("g", "wrong")]),
        ([OSLO, LIMA], 'f(city="Lima", days=2)', "missing call", [("f()", "missing")]),
        ([OSLO], '[g(), f(city="Oslo", days=2)]', "extra call", [("g", "wrong")]),
        (
            [OSLO, LIMA],
            '[f(city="Lima", days=1), f(city="Oslo", days=2)]',
            "wrong arguments",
            [("days=1", "wrong")],
        ),
        (
            [AcceptedCall("f", {"city": ["Oslo", "Kristiania"], "days": [2]})],
            'f(city="Kristiania", days=5)',
            "wrong arguments",
            [("days=5", "wrong")],
        ),
    ],
)
def test_the_error_is_named_and_marked_by_the_rewards_own_rules(answer, text, error, marked):
    found = outcome(answer, text)
    assert (found.error, [piece for piece in found.pieces if piece.mark]) == (error, marked)


def test_only_the_reply_that_the_reward_judged_is_blamed():
    task = cg.Task("t", support.ask("Hi"), TOOLS, [OSLO])

    def after(*texts, **more):
        turns = tuple(support.episode(text, TOOLS).turns[0] for text in texts)
        scored = cg.Episode("e", turns, cg.rewards.calls(task, cg.Episode("e", turns)), **more)
        return outcomes(plain(list(rows_of([cg.Group(task, (scored,))]))))["t"]

    assert after('f(city="Oslo", days=2)', "It is sunny.").error == "no call"
    found = after("g()", 'f(city="Oslo", days=1)')
    assert (found.error, [p.text for p in found.pieces if p.mark]) == (
        "wrong arguments",
        ["days=1"],
    )
    assert after("g()", ended="turns").error == "out of turns"


def test_text_that_must_be_exact_is_marked():
    exact = partial(cg.rewards.calls, exact_text=True)
    found = outcome([OSLO], 'f(city="oslo", days=2)', reward=exact)
    assert (found.error, ('city="oslo"', "wrong") in found.pieces) == ("wrong arguments", True)


def test_an_answer_in_words_is_not_blamed_on_calls():
    found = outcome("4", "5", reward=lambda task, episode: cg.Reward(0, False))
    assert (found.error, found.expected, found.pieces) == ("wrong answer", "4", [("5", "")])


def test_of_several_samples_a_wrong_one_is_shown():
    assert outcome([], "No.", "g()", "No.").reply == "g()"


def test_what_is_still_wrong_stands_apart_from_what_is_still_right():
    right, wrong = outcome([], "No."), outcome([], "g()")
    pairs = (right, right), (wrong, wrong), (wrong, right), (right, wrong)
    assert [change(*pair) for pair in pairs] == ["still right", "still wrong", "fixed", "broken"]
