"""The learner gives each token the experts that the sampler did."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import support
import torch
from unusual_models import ON_TREE

import callgrove as cg
from callgrove.engine.learning import packing
from callgrove.engine.sampling.routes import RouteCache
from callgrove.models.loading import ModelSpec, load_model
from callgrove.protocols import Needs, Request

GROUPED = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
MODELS = {
    kind: ON_TREE[kind] for kind in ("qwen3_next", "granitemoehybrid", "nemotron_h", "gpt_oss")
}
MODELS["glm4_moe"] = GROUPED | {"moe_intermediate_size": 16, "first_k_dense_replace": 1}
MODELS["hunyuan_v1_moe"] = {"num_experts": 4, "moe_topk": 2, "head_dim": 8}
MODELS["gemma4_text"] = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
MODELS["gemma4_text"] |= {"moe_intermediate_size": 16, "hidden_size_per_layer_input": 0}


def loaded(folder, **settings):
    config = cg.Config(model=str(folder), device=support.DEVICE, precision="fp32").updated(settings)
    return load_model(ModelSpec(config), trainable=True)


def two_turns(model):
    first = support.generate(model, [Request((1, 2, 3, 4, 5, 6), 5, 1.0, 0, experts_from=0)])[0]
    prompt = (1, 2, 3, 4, 5, 6, *first.ids, 7, 8)
    second = support.generate(model, [Request(prompt, 5, 1.0, 0, experts_from=10)])[0]
    parent = support.turn(prompt[:6], first.ids, logprobs=first.logprobs, experts=first.experts)
    child = support.turn((7, 8), second.ids, logprobs=second.logprobs, experts=second.experts)
    return parent, replace(child, parent=parent)


@pytest.mark.parametrize("kind", MODELS)
def test_the_learner_follows_a_sampler_that_chose_other_experts(kind, tmp_path):
    support.network(kind, **MODELS[kind]).save_pretrained(tmp_path)
    model, record = loaded(tmp_path), RouteCache.recorder

    def with_other_experts(*arguments):
        return lambda layer, own: record(*arguments)(layer, (own + 1) % 4)

    with patch.object(RouteCache, "recorder", with_other_experts):
        turns = two_turns(model)
    learner, sampled = support.learner(model), [list(turn.logprobs) for turn in turns]
    learner._is_initial = True
    for found, expected in zip(learner.compute_logprobs(turns), sampled, strict=True):
        assert found == pytest.approx(expected, abs=1e-5)
    assert learner.compute_logprobs(turns[1:])[0] == pytest.approx(sampled[1], abs=1e-5)
    unreplayed = support.learner(loaded(tmp_path, replay_routing=False)).compute_logprobs(turns)
    assert unreplayed[1] != pytest.approx(sampled[1], abs=1e-4)
    assert learner.compute_logprobs(turns, reference=True) == unreplayed


@pytest.mark.parametrize(("kind", "tree"), [("phimoe", True), ("mixtral", False)])
def test_experts_that_are_not_replayed_are_warned_of_once(kind, tree, tmp_path, caplog):
    support.network(kind, num_local_experts=4).save_pretrained(tmp_path)
    two_turns(loaded(tmp_path, tree=tree))
    assert caplog.text.count("cannot be replayed") == 1


def test_the_router_learns_and_recomputing_or_sharing_a_prefix_keeps_the_gradient(tmp_path):
    support.network("mixtral", num_local_experts=4).save_pretrained(tmp_path)
    experts = np.random.default_rng(0).permuted(np.tile(np.arange(4), (14, 2, 1)), axis=-1)[..., :2]
    turns = [support.turn([1, 2, 3] * 4, [n, 9, 9], experts=experts) for n in range(4)]
    examples, found = [cg.Example((turn,), (1.0,) * 3) for turn in turns], []
    for settings in ({"recompute": False}, {"kept_tokens": 4}, {"replay_routing": False}):
        with patch.object(packing, "_PASS", -1000):  # So that a prefix is shared if it can be.
            learner = support.learner(model := loaded(tmp_path, **settings))
            learner.accumulate(examples, cg.losses.nll, Needs(reference=False))
        found.append(support.gradients(model))
    support.assert_same(found[1], found[0])
    router = "model.layers.0.mlp.gate.weight"
    assert found[0][router].any()
    assert not torch.allclose(found[0][router], found[2][router], atol=1e-4)


def test_a_run_replays_each_turn_and_stores_no_experts(settings, tmp_path):
    tokenizer, seen = support.tokenizer(), []
    network = support.network("mixtral", num_local_experts=4, vocab_size=len(tokenizer))
    for part in (tokenizer, network):
        part.save_pretrained(tmp_path / "experts")

    async def twice(task, ctx):
        said = await ctx.chat(task.messages, stop=["e"])
        await ctx.chat([*task.messages, said, *support.ask("More.")])
        seen.append((ctx.training, ctx.turns))

    out = cg.train(settings, model=tmp_path / "experts", rollout=twice, steps=1).out
    for training, turns in seen:
        read = [len(t.added_ids + t.sampled_ids) - (t.parent is None) for t in turns]
        held = [turn.experts if turn.experts is None else len(turn.experts) for turn in turns]
        assert held == (read if training else [None, None])
    assert support.training_lines(out)[0]["logprob_gap/max"] < 1e-4
    assert "experts" not in support.read_lines(out / "episodes/step-000001.jsonl")[0]["turns"][0]
