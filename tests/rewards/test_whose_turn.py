"""A reward judges the trained policy: its own words, against the tools that it was shown."""

import json
from functools import partial

import pytest
import scripted
import support
from pydantic_core import to_json
from scripted import Actor, in_turn
from support import episode
from web import api

import callgrove as cg
from callgrove import rewards
from callgrove.engine.rollouts.rewarding import Sum
from callgrove.rewards.peers import adapted
from callgrove.runs.episodes import restored, stored
from callgrove.runs.metrics import describe_groups
from callgrove.training.evaluation import evaluation_of

DIM, PLAY, STOP = (support.tool(name, level="integer") for name in ("dim", "play", "stop"))
DIMMED, PLAYED = (cg.ToolCall(name, {"level": 1}) for name in ("dim", "play"))


def task(*expected, request="Darker, please."):
    return cg.Task("t", support.ask(request), (DIM, PLAY, STOP), list(expected))


@pytest.mark.parametrize("reward", [rewards.calls, rewards.schema])
def test_when_the_tool_is_hidden_declining_is_right_and_no_call_is_paid(reward):
    texts = ("I have no tool for that.", "play(level=1)", "dim(level=1)", "")
    given = [(task(DIMMED), episode(text, [PLAY])) for text in texts]
    assert [(reward(*one).value, reward(*one).correct) for one in given] == [
        (1, True),
        *[(0, False)] * 3,
    ]
    assert [rewards.format(*one) for one in given] == [1, 0, 0, 0]
    texts = ("play(level=1)", "I cannot.")
    assert [reward(task(DIMMED, PLAYED), episode(t, [PLAY])).value for t in texts] == [1, 0]


def test_a_tool_of_the_catalogue_that_was_not_shown_does_not_exist():
    assert rewards.calls(task(DIMMED), episode("stop()", [DIM, PLAY])).value == 0


@pytest.mark.parametrize("reward", [rewards.calls, rewards.schema])
def test_nothing_is_hidden_when_no_turn_lists_tools_or_one_listed_it_before(reward):
    assert reward(task(DIMMED), episode("dim(level=1)")) == reward(
        task(DIMMED), episode("dim(level=1)", [DIM])
    )
    assert reward(task(DIMMED), episode("I cannot.")).value == 0
    turns = (*episode("Hm.", [DIM]).turns, *episode("I cannot.", [PLAY]).turns)
    assert reward(task(DIMMED), cg.Episode("e", turns)).value == 0


def test_a_row_that_lacks_its_own_tool_does_not_pay_for_declining():
    faulty = task(cg.ToolCall("brighten", {}))
    assert rewards.calls(faulty, episode("I cannot.", faulty.tools)).value == 0


def test_tools_that_the_prompt_describes_are_not_counted_as_hidden():
    def share(prompt):
        played = episode("No.", added_messages=tuple(support.ask(prompt)))
        return describe_groups([cg.Group(task(DIMMED), (played,))])["tools/expected_not_shown"]

    assert (share("You have dim(level)."), share("Darker.")) == (0, 1)


@pytest.mark.parametrize("reward", [rewards.calls, Sum({"calls": (rewards.calls, 1.0)})])
def test_a_shortlist_that_misses_is_trained_to_decline_and_gains_no_accuracy(reward):
    tasks = [task(DIMMED, request="Darker while I play."), task(request="Who sang this?")]
    collect = partial(
        scripted.collected,
        partial(cg.envs.ROLLOUTS["shortlist"], k=1),
        Actor(lambda prompt: "I cannot."),
        tasks,
        cg.Config(group_size=1, retriever={"model": "keywords"}),
        reward=reward,
    )
    trained = describe_groups(collect())
    assert [trained[key] for key in ("reward/mean", "reward/correct")] == [1, 1]
    held_out = evaluation_of(collect(batch=None))
    assert (held_out.accuracy, held_out.reward) == (0.5, 1)


OPENING, ANSWER, THANKS = "I need six sevens.", "42", "Thanks! " * 20


def with_a_user(reward):
    async def rollout(task, ctx):
        asked = await ctx.chat(task.messages, policy="user")
        answer = await ctx.chat(support.ask(asked.content))
        await ctx.chat(support.ask(answer.content), policy="user")

    config = cg.Config(group_size=1, policies={"user": {"trainable": False}})
    given, actor = cg.Task("t", support.ask("Ask."), answer="42"), in_turn(OPENING, ANSWER, THANKS)
    return scripted.collected(rollout, Actor(actor), [given], config, reward=reward)[0]


def test_a_frozen_users_words_are_not_the_policys():
    group = with_a_user(rewards.exact)
    (played,) = group.episodes
    own = len(played.turns[1].sampled_ids)
    assert (played.reply.text, group.rewards) == (ANSWER, [1])
    assert played.transcript.endswith(f"{ANSWER}<|im_end|>")
    assert OPENING in played.prompt_text
    assert rewards.length(group.task, played, free=own - 1, limit=own + 1) == -0.5
    assert describe_groups([group])["replies/tokens"] == own

    row = json.loads(to_json(stored(played)))
    assert [turn.get("frozen") for turn in row["turns"]] == [True, None, True]
    assert restored(row).reply.text == ANSWER


def test_other_trainers_rewards_and_judges_are_not_given_a_frozen_users_words_as_replies():
    def verl(data_source, solution_str, ground_truth):
        return float(solution_str == ANSWER)

    def trl(completions, **columns):
        return [float([m["content"] for m in one] == [ANSWER]) for one in completions]

    assert with_a_user(adapted(verl)).rewards == with_a_user(adapted(trl)).rewards == [1]

    def judge(body, headers):
        (attempt,) = json.loads(body["messages"][1]["content"])["attempts"]
        said = [(message["role"], message["content"]) for message in attempt]
        return json.dumps({"scores": [int(said == [("user", OPENING), ("assistant", ANSWER)])]})

    with api(judge) as url:
        assert with_a_user(partial(rewards.judge, url=url, model="m")).rewards == [1]
