"""Given replies, and the guides that are made of them."""

from dataclasses import replace

import families
import pytest
import scripted
import support
import torch
from scripted import Actor

import callgrove as cg
from callgrove.chat.constraints.options import OutputOptions
from callgrove.chat.customising import customise
from callgrove.chat.messages import assistant_message
from callgrove.chat.replies import encode
from callgrove.chat.template import ChatTemplate
from callgrove.config import Chat
from callgrove.engine.rollouts.background import Background
from callgrove.engine.rollouts.collector import Collector
from callgrove.engine.rollouts.guides import Guide
from callgrove.engine.rollouts.runtime import EpisodeRuntime
from callgrove.engine.rollouts.worker import RolloutWorker
from callgrove.envs import single_turn
from callgrove.envs.built_in.household import chores, household
from callgrove.protocols import Completion, Needs
from callgrove.runs.metrics import describe_groups

WEATHER, CLOCK = support.tool("weather", city="string"), support.tool("clock")
CALL = cg.ToolCall("weather", {"city": "Oslo"})
TASK = cg.Task("0", tuple(support.ask("Oslo?")), (WEATHER, CLOCK), [CALL])
CONFIG = cg.Config(group_size=3, guidance=True)


def group_of(
    task=TASK, say="No.", rollout=single_turn, reward=cg.rewards.calls, batch="1", **settings
):
    actor, config = Actor(say if callable(say) else lambda prompt: say), CONFIG.updated(settings)
    return scripted.collected(rollout, actor, [task], config, reward=reward, batch=batch)[0]


def guide_of(*arguments, **options):
    return group_of(*arguments, **options).guide


def test_a_guide_has_the_prompt_that_the_rollout_gave_the_samples():
    async def rollout(task, ctx):
        await ctx.chat([{"role": "system", "content": "Be brief."}, *task.messages], [WEATHER])

    group = group_of(rollout=rollout)
    samples, guide = group.episodes, group.guide
    assert [e.is_guide for e in (*samples, guide)] == [False, False, False, True]
    assert guide.turns[0].prompt_ids == samples[0].turns[0].prompt_ids
    assert (guide.reply.tool_calls, guide.reward.correct) == ([CALL], True)
    scripted.assert_trains_on_just(['weather(city="Oslo")'], guide)


@pytest.mark.parametrize("name", ["grpo", "rloo", "reinforce_pp_baseline", "reinforce_pp"])
def test_a_guide_takes_the_weight_of_its_groups_samples_and_of_no_others(name):
    group = group_of(say=scripted.in_turn("No.", "clock()", 'weather(city="Rome")'))
    advantage = getattr(cg.advantages, name)
    other = group_of(say=scripted.in_turn("No.", "clock()", 'weather(city="Oslo")'))
    *samples, guide = cg.advantages.with_guides([group, other], advantage([group, other]))
    plain = advantage([replace(group, guide=None), other])
    assert [any(example.advantages) for example in samples[:3] + plain[:1]] == [0, 0, 0, 1]
    assert samples[3:] == plain[3:]
    assert (guide.turns, set(guide.advantages)) == (group.guide.turns, {3.0})


def test_a_guide_counts_in_no_result():
    guided, plain = (describe_groups([group_of(guidance=on)]) for on in (True, False))
    different = {key: guided[key] for key in plain if guided[key] != plain[key]}
    assert different == {"groups/guided": 1.0, "groups/no_signal": 0.0}
    assert guided["reward/mean"] == guided["reward/correct"] == 0


@pytest.mark.parametrize(
    "case",
    [
        {"say": scripted.in_turn("No.", 'weather(city="Oslo")', "No.")},
        {"batch": None},
        {"guidance": False},
        {"reward": lambda task, episode: cg.Reward(episode.is_guide, correct=False)},
        {"reward": lambda task, episode: 0.5},
        {"reward": lambda task, episode: None if episode.is_guide else 0.0},
        {"task": replace(TASK, answer=None), "reward": lambda task, episode: episode.is_guide},
        {"sampling.max_tokens": 5},
    ],
    ids=["right", "evaluation", "off", "wrong", "no better", "unscored", "no answer", "too long"],
)
def test_where_there_is_no_guide(case):
    group = group_of(**case)
    assert (len(group.episodes), group.guide) == (1 if "batch" in case else 3, None)
    assert not group.unscored


def test_a_rollout_runs_no_more_often_where_tasks_have_no_reply():
    runs = []

    async def rollout(task, ctx):
        runs.append(await ctx.chat(task.messages))

    group_of(replace(TASK, answer=None), rollout=rollout, reward=lambda task, episode: False)
    assert len(runs) == 3


def test_a_reward_with_no_verdict_takes_a_guide_that_earns_most():
    assert guide_of(reward=lambda task, episode: len(episode.reply.tool_calls) - 5.0)


def test_a_reward_for_groups_sees_the_guide_among_the_samples():
    def rank(task, episodes):
        return [sum(len(e.reply.text) > len(o.reply.text) for o in episodes) for e in episodes]

    assert guide_of(reward=rank).reward.value == 3


def test_the_call_waits_for_the_turn_that_shows_its_tool():
    async def picking(task, ctx):
        await ctx.chat(support.ask("Which tool?"))
        await ctx.chat(task.messages, task.tools)

    assert [turn.given for turn in guide_of(rollout=picking).turns] == [False, True]

    async def hiding(task, ctx):
        await ctx.chat(task.messages, [CLOCK])

    assert not guide_of(rollout=hiding, say="clock()")


def test_a_task_that_needs_no_call_is_guided_to_words():
    guide = guide_of(replace(TASK, answer=[]), "clock()")
    assert guide.reply.content
    assert guide.reward.correct


def test_a_bare_answer_never_replaces_working():
    def exact(task, episode):
        return episode.reply.text.endswith(task.answer)

    task = cg.Task("0", tuple(support.ask("6 * 7?")), (), "42")
    assert guide_of(task, "41", reward=exact).reply.text == "42"
    assert not guide_of(task, "Six sevens are\n41", reward=exact)
    worked = replace(task, extra={"solution": "Six sevens are\n42"})
    assert guide_of(worked, "Six sevens are\n41", reward=exact).reply.text.startswith("Six")


def test_a_recording_guides_every_turn_of_a_tool_loop():
    def weather(city: str) -> str:
        return "cold"

    async def rollout(task, ctx):
        return (await cg.use_tools(task.messages, ctx, [weather]))[-1].content == "It is cold."

    result = {"role": "tool", "content": "cold"}
    said = [assistant_message("", [CALL]), result, assistant_message("It is cold.")]
    (task,) = support.tasks_in([{"messages": [*TASK.messages, *said], "tools": [WEATHER]}])
    guide = guide_of(task, rollout=rollout)
    scripted.assert_trains_on_just(['weather(city="Oslo")', "It is cold."], guide)
    assert guide.turns[1].parent is guide.turns[0]


def test_the_households_solver_does_every_kind_of_chore():
    tasks = list(chores(30))
    groups = scripted.collected(household, Actor(lambda prompt: "No."), tasks, CONFIG)
    assert all(group.guide.reward.correct and group.rewards == [0, 0, 0] for group in groups)


def test_an_environments_solver_is_asked_only_in_a_guide():
    class Counter:
        def reset(self, seed):
            self.wanted = 1
            return "Count."

        def step(self, action):
            right, self.wanted = action == str(self.wanted), self.wanted + 1
            return "Go on.", right, not right or self.wanted == 3, {}

    async def rollout(task, ctx):
        return await cg.use_env([], ctx, Counter, solver=lambda env: str(env.wanted))

    group = group_of(rollout=rollout)
    assert (group.rewards, group.guide.reward.value) == ([0, 0, 0], 2)
    assert [turn.reply.text for turn in group.guide.turns] == ["1", "2"]


@pytest.mark.parametrize(
    "reply",
    [
        CALL,
        [CALL],
        'weather(city="Oslo")',
        {"name": "weather", "arguments": {"city": "Oslo"}},
        assistant_message("", [CALL]),
        cg.Reply("", [CALL]),
    ],
)
def test_a_given_reply_is_played_in_training_and_never_in_evaluation(reply):
    async def rollout(task, ctx):
        await ctx.chat(task.messages, task.tools, reply=reply)

    played, evaluated = (group_of(rollout=rollout, batch=name) for name in ("1", None))
    assert [(e.is_guide, e.reply.tool_calls) for e in played.episodes] == [(True, [CALL])] * 3
    assert [(e.is_guide, e.reply.text) for e in evaluated.episodes] == [(False, "No.")]


@pytest.mark.parametrize("reply", [[], 7, {"role": "user", "content": "Hi"}])
def test_what_is_no_reply_is_refused(reply):
    async def rollout(task, ctx):
        await ctx.chat(task.messages, reply=reply)

    with pytest.raises(cg.InputError, match="`reply`"):
        group_of(rollout=rollout)


def test_a_guide_leaves_the_importance_weights_of_the_samples_beside_it():
    seen = []

    def loss(inputs):
        seen.append(inputs)
        return inputs.logprobs

    examples = cg.advantages.grpo([group_of()])
    support.learner(support.model(vocab_size=320)).accumulate(examples, loss, Needs(False))
    ((inputs,),) = [seen]
    assert torch.equal(inputs.sampler_logprobs[inputs.given], inputs.old_logprobs[inputs.given])
    assert inputs.sampler_logprobs[inputs.mask & ~inputs.given].unique().tolist() == [-1.0]


THINKERS = {
    "qwen3": "<think>\nHm, well.\n</think>\n\nNo.",
    "qwen3.5": "Hm, well.\n</think>\n\nNo.",
    "gemma4": "<|channel>thought\nHm, well.\n<channel|>No.",
    "gpt-oss": "<|channel|>analysis<|message|>Hm, well.<|end|><|start|>assistant"
    "<|channel|>final<|message|>No.",
    "qwen2.5": "<think>Hm, well.</think>No.",  # It thinks because its prompt asks it to.
}


def guide_in(name, text):
    family = families.FAMILIES[name]
    tokenizer = families.stand_in_tokenizer(families.template(family.template), family.eos)
    customise(tokenizer, Chat(options=family.options))
    template = ChatTemplate(tokenizer)

    class Sampler:
        async def generate(self, request):
            ids = (*encode(tokenizer, text), tokenizer.eos_token_id)
            return Completion(ids, (-1.0,) * len(ids), (0,) * len(ids), "stop")

    runtime = EpisodeRuntime(Sampler(), {"policy": (template, None)}, CONFIG)
    with Background(60) as background:
        collector = Collector(RolloutWorker(runtime, cg.rewards.calls), CONFIG, background)
        (group,) = collector.collect(single_turn, [TASK], batch="1")
    sample, guide = group.episodes[0].turns[0], group.guide.turns[0]
    assert guide.given
    assert guide.prompt_ids[: len(sample.prompt_ids)] == sample.prompt_ids
    lead = guide.prompt_ids[len(sample.prompt_ids) :]
    return guide.reply, template.decode(lead), template.decode(guide.sampled_ids)


@pytest.mark.parametrize("name", THINKERS)
@pytest.mark.parametrize("is_cut_off", [False, True])
def test_a_thinking_model_keeps_its_own_thinking_and_learns_only_the_call(name, is_cut_off):
    text = THINKERS[name]
    reply, lead, learned = guide_in(name, text[: text.index(".") + 1] if is_cut_off else text)
    assert (reply.reasoning, reply.tool_calls) == ("Hm, well.", [CALL])
    assert "Hm, well." in lead
    assert not any(mark in learned for mark in ("Hm", "think>", "<channel|>", "analysis"))


@pytest.mark.parametrize("name", ["qwen3", "qwen3-no-thinking"])
def test_an_empty_block_of_thinking_is_never_learned(name):
    assert "think>" not in guide_in(name, "No.")[2]


def test_a_rollout_that_only_reads_guiding_still_gets_the_tasks_reply():
    effects = []

    async def rollout(task, ctx):
        await ctx.chat(task.messages, task.tools)
        if not ctx.guiding:
            effects.append("sent")

    assert guide_of(rollout=rollout).reply.tool_calls == [CALL]
    assert len(effects) == 3


def test_a_call_waits_for_a_turn_that_allows_it():
    guide = Guide(TASK)
    assert guide.is_needed([])
    assert not guide.next_reply(TASK.tools, OutputOptions(tool_choice="none"))
    assert not guide.next_reply(TASK.tools, OutputOptions(tool_choice="clock"))
    assert guide.next_reply(TASK.tools, OutputOptions(tool_choice="required"))["tool_calls"]


def test_an_expected_reply_that_the_reward_rejects_is_reported(caplog):
    assert guide_of(reward=lambda task, episode: False) is None
    assert "task '0' is not used. The reward finds the expected reply wrong" in caplog.text
