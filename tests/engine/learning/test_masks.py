"""The learner scores the distribution that a constrained reply was sampled from."""

import json
from dataclasses import replace

import families
import numpy as np
import pytest
import support
import torch

import callgrove as cg
from callgrove.chat.constraints.matching import Cursor, Lexicon
from callgrove.chat.schemas import misfit_of_call
from callgrove.engine.learning import logits
from callgrove.engine.sampling import choice
from callgrove.protocols import Needs, Request
from callgrove.records import Constraint
from callgrove.runs.episodes import restored, stored
from callgrove.util.storage import plain

TOKENIZER = support.tokenizer()
TOOL = support.tool("weather", "Forecast.", city="string", days="integer")
DIGITS = TOKENIZER.convert_tokens_to_ids(list("0123456789"))
LETTERS = TOKENIZER.convert_tokens_to_ids(list("xyz"))
EQUALS = TOKENIZER.convert_tokens_to_ids("=")
WIDTH = len(TOKENIZER) + 5  # A head often has rows that are no token's.
GRAMMARS = {
    'start: /[0-9]/ "=" /[0-9]{2}/': [DIGITS, [EQUALS], DIGITS, DIGITS],
    "start: /[0-9xyz]{4}/": [DIGITS + LETTERS] * 4,
    None: [list(range(WIDTH))] * 4,
}


def loss(inputs):
    return -inputs.advantages * inputs.logprobs - 0.3 * inputs.entropy


def model_on(path):
    model = support.model(tree=path == "tree", vocab_size=WIDTH)
    model.lexicon, model.has_plain_head = Lexicon(lambda: TOKENIZER), path != "own head"
    return model


@pytest.mark.parametrize("path", ["tree", "flat", "own head"])
def test_logprobs_and_gradients_are_those_of_a_softmax_over_the_allowed_ids(path, monkeypatch):
    # Some slices have none allowed.
    monkeypatch.setitem(logits.LOGITS_PER_SLICE, support.DEVICE, 2**10)
    model, plainly = model_on(path), model_on("flat")
    requests = [  # One prompt, so that nodes are shared by different masks.
        Request((5, 6, 7), 4, 0.7, seed, constraint=grammar and Constraint(grammar))
        for grammar in GRAMMARS
        for seed in range(3)
    ]
    turns, total = [], 0
    for request, sampled in zip(requests, support.generate(model, requests), strict=True):
        own = {"logprobs": sampled.logprobs, "temperature": 0.7, "constraint": request.constraint}
        turns.append(support.turn(request.prompt_ids, sampled.ids, **own))
        rows = plainly.flat_logits(np.array(request.prompt_ids + sampled.ids[:-1]), 4)[0] / 0.7
        allowed = GRAMMARS[request.constraint and request.constraint.grammar]
        for row, ids, token, given in zip(
            rows, allowed, sampled.ids, sampled.logprobs, strict=True
        ):
            logprobs = row[ids].log_softmax(0)
            assert logprobs[ids.index(token)].item() == pytest.approx(given, abs=1e-4)
            total += -logprobs[ids.index(token)] + 0.3 * (logprobs.exp() * logprobs).sum()
    (total / (4 * len(turns))).backward()

    examples = [cg.Example((turn,), (1.0,) * 4) for turn in turns]
    metrics = support.learner(model).accumulate(examples, loss, Needs(reference=False))
    assert metrics["logprob_gap/max"] < 1e-4
    support.assert_same(support.gradients(model), support.gradients(plainly))


def test_forced_ids_have_no_gradient_and_a_turn_that_breaks_its_grammar_is_refused():
    model = model_on("tree")
    turn = support.turn([5], DIGITS[:3], constraint=Constraint("start: /[0-9]+/", forced_from=0))
    learner = support.learner(model)
    assert learner.compute_logprobs([turn]) == [(0.0,) * 3]
    learner.accumulate([cg.Example((turn,), (1.0,) * 3)], loss, Needs(reference=False))
    assert not any(gradient.any() for gradient in support.gradients(model).values())
    with pytest.raises(cg.InputError, match="do not fit its constraint"):
        learner.compute_logprobs([replace(turn, constraint=Constraint("start: /x+/"))])


def test_a_request_beside_constrained_ones_is_sampled_as_it_is_alone():
    free = Request((5, 6, 7), 8, 1.0, 1)
    held = replace(free, constraint=Constraint("start: /[0-9]+/"))
    (alone,), (beside, _) = (support.generate(model_on("tree"), r) for r in ([free], [free, held]))
    assert beside.ids == alone.ids
    assert torch.allclose(torch.tensor(beside.logprobs), torch.tensor(alone.logprobs), atol=1e-5)


@support.on_cpu
def test_what_a_grammar_forces_is_drafted_and_changes_no_reply(monkeypatch):
    model, passes = model_on("tree"), []
    model.network.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    grammar = Constraint('start: /[0-9]/ "=ABCDEFGH=" /[a-z]{3}/ " the weather KLMNOP" /[0-9]/')
    requests = [Request((5, 6), 60, 1.0, n, frozenset({0}), constraint=grammar) for n in range(4)]
    drafted, with_drafts = support.generate(model, requests), len(passes)
    monkeypatch.setattr(Cursor, "forced", lambda self: [])
    for found, expected in zip(drafted, support.generate(model, requests), strict=True):
        assert found.ids == expected.ids
        assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    assert 2 * with_drafts < len(passes) - with_drafts


def test_a_draw_that_rounding_puts_on_a_ruled_out_id_takes_an_allowed_one(monkeypatch):
    monkeypatch.setattr(
        choice, "_drawn", lambda p, rows, draws: p.new_full([len(rows)], EQUALS).long()
    )
    request = Request((5,), 3, 1.0, 0, constraint=Constraint("start: /[0-9]{3}/"))
    assert set(support.generate(model_on("tree"), [request])[0].ids) <= set(DIGITS)


async def two_calls(task, ctx):
    first = await ctx.chat(task.messages, [TOOL], tool_choice="required", prefill="weather(")
    messages = [*task.messages, first, {"role": "tool", "content": "Rain."}]
    second = await ctx.chat(messages, [TOOL], tool_choice="required")
    for reply in (first, second):
        assert (reply.parse_error, bool(reply.tool_calls)) == (None, True)
        assert not any(
            misfit_of_call(c.arguments, TOOL["function"]["parameters"]) for c in reply.tool_calls
        )


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"tree": False},
        {"mesh": {"tensor": 2}},
        pytest.param({"mesh": {"pipeline": 2}}, marks=pytest.mark.slow),
        pytest.param({"mesh": {"context": 2}}, marks=pytest.mark.slow),
        pytest.param({"staleness": 1, "sampler": {"replicas": 1}}, marks=pytest.mark.slow),
    ],
    ids=lambda more: json.dumps(more),
)
def test_random_weights_train_on_valid_calls_within_the_guard(settings, more):
    short = {"steps": 2, "sampling": {"max_tokens": 32}, "loss": {"kl": 0.1, "entropy": 0.01}}
    out = cg.train(settings | short | more, rollout=two_calls).out
    first, second = support.training_lines(out)
    assert (first["episodes/unscored"], second["episodes/unscored"]) == (0, 0)
    assert first["logprob_gap/max"] < 1e-3
    assert second.get("logprob_gap/max", 0) < 1e-3
    assert (first["kl"] < 1e-6 < second["kl"], first["grad_norm"] > 0) == (True, True)

    for row in support.read_lines(out / "episodes" / "step-000001.jsonl"):
        one, two = (episode := restored(row)).turns
        assert one.reply.text.startswith("weather(")
        assert TOKENIZER.decode(one.added_ids).endswith("assistant\nweather(")
        assert (one.constraint.grammar, two.constraint.prefilled) == (two.constraint.grammar, 0)
        assert ("grammar" in row["turns"][1]["constraint"]) == (two.parent is None)
        assert restored(plain(stored(episode))) == episode


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gpt-oss"])
def test_a_guide_is_played_under_the_constraint_after_the_models_own_thinking(name, tmp_path):
    families.build(name, tmp_path)
    call, turns = cg.ToolCall("weather", {"days": 2, "city": "Oslo"}), []

    async def rollout(task, ctx):
        await ctx.chat(task.messages, task.tools, tool_choice="required", thinking_budget=5)
        turns.extend(ctx.turns)

    row = {"prompt": "Oslo, 2 days", "tools": [TOOL], "answer": [vars(call) | {"id": None}]}
    small = {"steps": 1, "tasks_per_step": 1, "group_size": 3, "sampling.max_tokens": 110}
    small |= {"precision": "fp32", "warm_start": 0}
    out = cg.train(small, model=tmp_path, data=[row], rollout=rollout, out=tmp_path / "run").out
    (line,) = support.training_lines(out)
    assert (line["groups/guided"] > 0, line["grad_norm"] > 0) == (True, True)
    assert line["logprob_gap/max"] < 1e-3
    (guide,) = (turn for turn in turns if turn.given)
    assert guide.reply.tool_calls == [call]
    assert all(turn.reply.tool_calls and turn.constraint for turn in turns)
