"""Recurrent layers, sinks and soft caps on the tree, against the model's own forward pass."""

import asyncio
import random
from functools import cache
from unittest.mock import patch

import pytest
import support
import torch
from hypothesis import given
from hypothesis import strategies as st
from unusual_models import ON_TREE

import callgrove as cg
from callgrove.engine.learning import packing
from callgrove.engine.sampling import decoders
from callgrove.engine.sampling.sampler import BuiltinSampler
from callgrove.models.loading import ModelSpec, load_model
from callgrove.models.memory.recompute import recompute_activations
from callgrove.models.tree import attention, scoring
from callgrove.protocols import Needs, Request

QWEN = "qwen3_5_text"


@cache
def model(kind, tree=True):
    return support.model(kind, tree=tree, **ON_TREE[kind])


def episodes(seed):
    """Few distinct ids, so that they fork early and late, after one token or many."""
    draws = random.Random(seed)

    def ids(most):
        return [draws.randint(1, 2) for _ in range(draws.randint(1, most))]

    examples, prompt = [], [3] * 9
    for number in range(8):
        turns = [support.turn(prompt * (number > 0) + ids(3), ids(4))]
        while draws.random() < 0.5:
            turns.append(support.turn(ids(3), ids(4), parent=turns[-1]))
        count = sum(len(turn.sampled_ids) for turn in turns)
        examples.append(cg.Example(tuple(turns), (draws.random() - 0.5,) * count))
    return examples


def gradient(subject, examples, budget=10_000):
    support.learner(subject, budget).accumulate(examples, cg.losses.nll, Needs(reference=False))
    return {name: p.grad.clone() for name, p in subject.trained.items() if p.grad is not None}


def assert_sampled_by_the_model(kind, pairs):
    for request, completion in pairs:
        ids = torch.tensor([request.prompt_ids + completion.ids], device=support.DEVICE)
        logits = model(kind, tree=False).network(ids).logits[0, len(request.prompt_ids) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(logits)), completion.ids].tolist()
        assert completion.logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", ON_TREE)
@pytest.mark.parametrize("least", [1, 12])
def test_the_gradient_equals_the_flat_one(kind, least):
    examples = episodes(least)
    with patch.object(attention, "block_size", lambda device: least):
        support.assert_same(gradient(model(kind), examples), gradient(model(kind, False), examples))


@pytest.mark.parametrize("kind", [QWEN, "granitemoehybrid", "gpt_oss"])
def test_a_prefix_with_passes_of_its_own_keeps_the_gradient(kind):
    subject, examples = support.model(kind, **ON_TREE[kind]), episodes(0)
    subject.kept_tokens = 8
    recompute_activations(subject)
    with patch.object(packing, "_PASS", -1000):  # So that a prefix is shared wherever it can be.
        assert any(length for length, _ in support.learner(subject)._by_shared_prefix(examples))
        found = gradient(subject, examples)
    support.assert_same(found, gradient(model(kind, False), examples))


@pytest.mark.parametrize("kind", ON_TREE)
def test_lora_has_the_flat_gradient(kind, tmp_path):
    model(kind, False).network.save_pretrained(tmp_path)
    config = cg.Config(
        model=str(tmp_path), device=support.DEVICE, precision="fp32", lora={"rank": 2}
    )
    found = []
    for tree in (True, False):
        subject = load_model(ModelSpec(config.updated({"tree": tree})), trainable=True)
        assert subject.on_tree == tree
        torch.manual_seed(0)
        for parameter in subject.trained.values():
            torch.nn.init.normal_(parameter, std=0.02)
        found.append(gradient(subject, episodes(1)))
    support.assert_same(*found)


@support.on_cpu
def test_a_shared_stem_goes_through_a_recurrent_layer_once():
    subject, shapes = support.model(QWEN, **ON_TREE[QWEN]), []
    last = subject.network.model.layers[0].linear_attn.out_proj
    last.register_forward_hook(lambda _, inputs, out: shapes.append(out.shape[:2].numel()))
    turns = [support.turn([1] * 200, [2, 2, n, 9, 9]) for n in range(3, 7)]
    support.learner(subject).compute_logprobs(turns)
    assert sum(shapes) == 202 + 4 * 2


def conversations(subject, prompts, cache_tokens):
    """Each goes on from its reply, and then from the middle of that, as if thinking were cut."""
    sampler, done = BuiltinSampler(subject, cache_tokens), []

    async def converse(seed, prompt):
        for kept in (4, 1, 0):
            request = Request(prompt, 2 + seed % 3, 1.0, seed)
            done.append((request, reply := await sampler.generate(request)))
            prompt += (*reply.ids[:kept], 1 + seed % 2)

    async def all_of_them():
        await asyncio.gather(*(converse(seed, tuple(one)) for seed, one in enumerate(prompts)))

    asyncio.run(all_of_them())
    return done


@pytest.mark.parametrize("kind", ON_TREE)
def test_sampling_over_several_turns_equals_the_models_own(kind, monkeypatch):
    monkeypatch.setattr(scoring, "_MOST_SCORES", 300)
    prompts = [[3] * 9 + [1], [3] * 9 + [1], [3] * 9 + [2, 2], [3] * 4, [5]]
    assert_sampled_by_the_model(kind, conversations(model(kind), prompts, 4096))


@given(
    st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=9), min_size=1, max_size=5),
    st.sampled_from([1, 30, 4096]),
    st.sampled_from([2, 128]),
)
def test_states_stay_right_when_the_cache_evicts_and_passes_are_cut(prompts, cache_tokens, chunk):
    with (
        patch.object(decoders, "block_size", lambda device: chunk),
        patch.object(decoders, "PREFILL_TOKENS", 2 * chunk),
    ):
        done = conversations(model("lfm2"), prompts, cache_tokens)
    assert_sampled_by_the_model("lfm2", done)


def test_a_later_turn_and_a_later_sample_go_on_from_a_kept_state():
    subject, counts = support.model(QWEN, **ON_TREE[QWEN]), []
    subject.network.get_input_embeddings().register_forward_hook(
        lambda _, inputs, out: counts.append(inputs[0].numel())
    )
    sampler, prompt = BuiltinSampler(subject, 4096), (7,) * 50

    def reply(ids, count=1):
        return asyncio.run(sampler.generate(Request(ids, count, 0.0, 0))).ids

    reply(prompt + reply(prompt, 2) + (1, 2))
    reply(prompt)
    reply((*prompt[:20], 8))
    reply((*prompt[:20], 9))
    assert counts == [50, 1, 3, 1, 21, 1]


def test_the_states_that_are_held_are_bounded():
    subject = model(QWEN)
    sampler = BuiltinSampler(subject, 64)
    for seed in range(20):
        asyncio.run(sampler.generate(Request((seed, 1, 2), 2, 1.0, seed)))
    states = sampler._decoder._states
    assert 2 < len(states._states) <= states._capacity == 64 * 2 * 128 // subject.state_bytes
