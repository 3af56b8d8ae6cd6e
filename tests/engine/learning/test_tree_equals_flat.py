from functools import cache
from unittest.mock import patch

import pytest
import support
import torch
from hypothesis import given
from hypothesis import strategies as st

import callgrove as cg
from callgrove.engine.learning import packing
from callgrove.engine.learning.logits import LOGITS_PER_SLICE
from callgrove.models.kernels import matmul
from callgrove.models.kernels.matmul import speed_up_linears
from callgrove.models.kernels.norms import speed_up_norms
from callgrove.models.memory.recompute import recompute_activations
from callgrove.models.tree import attention, blocks
from callgrove.protocols import Needs

# Few distinct ids, so that sequences share prefixes, repeat, and contain one another.
ids = st.lists(st.integers(1, 3), min_size=1, max_size=7)
model = cache(support.model)


@st.composite
def batches(draw):
    prefix, examples = draw(ids), []
    for _ in range(draw(st.integers(1, 6))):
        turns = []
        for _ in range(draw(st.integers(1, 3))):
            parent = draw(st.sampled_from([None, *turns]))
            prompt = (prefix if parent is None and draw(st.booleans()) else []) + draw(ids)
            temperature = draw(st.sampled_from([1.0, 0.7]))
            turns.append(support.turn(prompt, draw(ids), parent=parent, temperature=temperature))
        count = sum(len(turn.sampled_ids) for turn in turns)
        advantages = st.lists(st.sampled_from([-1.0, 0.3, 2.0]), min_size=count, max_size=count)
        examples.append(cg.Example(tuple(turns), tuple(draw(advantages))))
    return examples


def token_loss(inputs):
    return -inputs.advantages * inputs.logprobs - 0.1 * inputs.entropy


def example_loss(inputs):
    """Not a sum over tokens, so it is right only if it sees each example whole."""
    return (inputs.logprobs * inputs.advantages * (1 + inputs.turn)).mul(0.1).sum(1) ** 2


def by_plain_transformers(kind, examples):
    """Log-probabilities and the gradient of `token_loss`, with no code of ours."""
    network, logprobs, losses = support.network(kind), [], []
    for example in examples:
        advantages = iter(example.advantages)
        for turn in example.turns:
            logits = network(torch.tensor([turn.prompt_ids + turn.sampled_ids])).logits[0]
            for offset, token in enumerate(turn.sampled_ids):
                row = logits[len(turn.prompt_ids) - 1 + offset] / turn.temperature
                distribution = torch.distributions.Categorical(logits=row)
                logprobs.append(distribution.log_prob(torch.tensor(token)))
                losses.append(-next(advantages) * logprobs[-1] - 0.1 * distribution.entropy())
    torch.stack(losses).mean().backward()
    gradients = {name: p.grad for name, p in network.named_parameters()}
    return {"logprobs": torch.stack(logprobs).detach(), **gradients}


@pytest.mark.parametrize("kind", support.ARCHITECTURES)
@given(batches(), *map(st.sampled_from, ([1, 4, 128], [50, 10**6], [0, 10**6])), st.booleans())
def test_tree_and_flat_both_equal_plain_transformers(kind, examples, block, size, pairs, flash):
    expected = by_plain_transformers(kind, examples)
    turns = [turn for example in examples for turn in example.turns]
    with (
        patch.object(blocks, "block_size", lambda device: block),
        patch.object(attention, "KEPT_PAIRS", pairs),
        patch.object(matmul, "MKL_IS_FAST", flash),
        patch.dict(LOGITS_PER_SLICE, cpu=size),
        patch("callgrove.engine.learning.logits.KEPT_LOGITS", pairs),
    ):
        for subject in (model(kind), model(kind, tree=False)):
            learner = support.learner(subject)
            logprobs = torch.tensor(
                [value for turn in learner.compute_logprobs(turns) for value in turn]
            )
            learner.accumulate(examples, token_loss, Needs(reference=False))
            support.assert_same({"logprobs": logprobs, **support.gradients(subject)}, expected)


@pytest.mark.parametrize("loss", [token_loss, example_loss])
@pytest.mark.parametrize("tree", [True, False])
@given(examples=batches(), budget=st.sampled_from([1, 12, 30]))
def test_micro_batch_size_does_not_change_the_gradient(loss, tree, examples, budget):
    subject = model("qwen3", tree=tree)
    whole = support.learner(subject).accumulate(examples, loss, Needs(reference=False))
    expected = support.gradients(subject)
    split = support.learner(subject, budget).accumulate(examples, loss, Needs(reference=False))
    support.assert_same(support.gradients(subject), expected)
    assert split["loss"] == pytest.approx(whole["loss"], rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("tree", [True, False])
@given(batches())
def test_recomputing_activations_keeps_the_gradient_and_runs_each_layer_again(tree, examples):
    found, passes = support.model("qwen3-mixed", tree=tree), []
    recompute_activations(found)
    learner = support.learner(found)
    found.network.model.layers[0].input_layernorm.register_forward_hook(lambda *_: passes.append(1))
    learner.accumulate(examples, token_loss, Needs(reference=False))
    expected = by_plain_transformers("qwen3-mixed", examples)
    del expected["logprobs"]
    support.assert_same(support.gradients(found), expected)
    assert len(passes) == 2


def behind(prefix, example):
    turns = (
        support.turn([*prefix, *turn.prompt_ids], turn.sampled_ids, temperature=turn.temperature)
        for turn in example.turns
    )
    return cg.Example(tuple(turns), example.advantages)


@pytest.mark.parametrize("kind", ["qwen2", "qwen3-mixed"])
@given(batches(), st.sampled_from([2, 10, 30]), st.sampled_from([1, 10_000]))
def test_shared_prefixes_keep_the_gradient(kind, examples, kept, budget):
    found = support.model(kind)
    found.kept_tokens = kept
    recompute_activations(found)
    examples = [behind(prefix, one) for prefix in ([4] * 6, [5, 6] * 2, []) for one in examples]
    with patch.object(packing, "_PASS", -1000):  # So that a prefix is shared wherever it can be.
        support.learner(found, budget).accumulate(examples, token_loss, Needs(reference=False))
    expected = by_plain_transformers(kind, examples)
    del expected["logprobs"]
    support.assert_same(support.gradients(found), expected)


@pytest.mark.parametrize("trained", ["", "layers.0.self_attn.v_proj", "layers.1.mlp"])
@pytest.mark.parametrize(
    ("kept", "passes"),
    [
        pytest.param(400, [99, 299, 299, 299], marks=support.on_cpu),
        (180, [99, *[150] * 6, 99]),  # The prefix is too long to keep, and is computed again.
    ],
)
@pytest.mark.usefixtures("cheap_passes")
def test_micro_batches_compute_their_shared_prefix_once_and_no_branch_twice(trained, kept, passes):
    examples = [
        cg.Example((support.turn([1, 2] * 50, [n] * 150),), (n - 4.5,) * 150) for n in range(3, 9)
    ]
    found, rows = support.model("qwen3"), []
    found.kept_tokens = kept
    for name, parameter in found.network.named_parameters():
        parameter.requires_grad_(trained in name)
    recompute_activations(found)
    norm = found.network.model.layers[0].input_layernorm
    norm.register_forward_hook(lambda _, inputs, output: rows.append(output.shape[1]))
    metrics = support.learner(found).accumulate(examples, token_loss, Needs(reference=False))
    assert rows == passes
    assert metrics["tokens/computed"] == 99 + sum(count for count in passes if count != 99)
    expected = by_plain_transformers("qwen3", examples)
    gradients = {name: parameter.grad for name, parameter in found.trained.items()}
    support.assert_same(gradients, {name: expected[name] for name in gradients})


@support.on_cpu
@pytest.mark.usefixtures("cheap_passes")
def test_a_kept_prefix_counts_against_kept_tokens():
    examples = [cg.Example((support.turn([1, 2] * 50, [n] * 150),), (1.0,) * 150) for n in (3, 4)]
    found, rows = support.model("qwen3"), []
    found.kept_tokens = 200
    recompute_activations(found)
    norm = found.network.model.layers[0].input_layernorm
    norm.register_forward_hook(lambda _, inputs, output: rows.append(output.shape[1]))
    support.learner(found, 150).accumulate(examples, token_loss, Needs(reference=False))
    assert (rows, found.kept_tokens) == ([99, *[150] * 4], 200)


EXAMPLES = [
    cg.Example((support.turn([1, 2, 3, 4, 5], [6, n, 7, 8]),), (n - 1.5,) * 4) for n in (1, 2)
]
"""A tree of 10 nodes."""


@pytest.mark.parametrize(("kept", "again"), [(4, [0, 1]), (5, [0]), (10, [])])
def test_kept_tokens_spare_the_last_layers_their_second_pass(kept, again):
    found, passes = support.model("qwen3"), []
    found.kept_tokens = kept
    recompute_activations(found)
    for index, layer in enumerate(found.network.model.layers):
        layer.input_layernorm.register_forward_hook(lambda *_, n=index: passes.append(n))
    support.learner(found).accumulate(EXAMPLES, token_loss, Needs(reference=False))
    expected = by_plain_transformers("qwen3", EXAMPLES)
    del expected["logprobs"]
    support.assert_same(support.gradients(found), expected)
    assert sorted(passes[2:]) == again


@support.on_cpu
@pytest.mark.skipif(not matmul.HAS_ONEDNN, reason="It needs an x86 CPU.")
@pytest.mark.parametrize("kind", ["qwen2", "mistral-window"])  # Qwen2 has biases.
def test_onednn_gives_the_same_gradient(kind, monkeypatch):
    monkeypatch.setattr(matmul, "SMALLEST", 0)
    monkeypatch.setattr(matmul, "MKL_IS_FAST", False)
    found = support.model(kind)
    speed_up_linears(found.network)
    with torch.profiler.profile() as profile:
        support.learner(found).accumulate(EXAMPLES, token_loss, Needs(reference=False))
    assert "aten::linear" not in {event.name for event in profile.events()}
    expected = by_plain_transformers(kind, EXAMPLES)
    del expected["logprobs"]
    support.assert_same(support.gradients(found), expected)


@support.on_cpu
@pytest.mark.parametrize("kind", ["qwen3", "mistral-window"])  # Qwen3 also has norms on its heads.
@pytest.mark.parametrize("trained", ["", "proj"])
def test_fused_norms_and_attention_give_the_same_gradient(kind, trained, monkeypatch):
    monkeypatch.setattr(matmul, "MKL_IS_FAST", True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    found, plain = support.model(kind), support.model(kind, tree=False)
    for subject in (found, plain):
        torch.manual_seed(0)
        for name, parameter in subject.network.named_parameters():
            parameter.requires_grad_(trained in name)
            if "norm" in name:
                parameter.data.normal_()
    speed_up_norms(found.network)
    with torch.profiler.profile() as profile:
        support.learner(found).accumulate(EXAMPLES, token_loss, Needs(reference=False))
    names = {event.name for event in profile.events()}
    assert {"_RMSNormBackward", "FlashAttentionBackward"} <= names
    assert "RsqrtBackward0" not in names
    support.learner(plain).accumulate(EXAMPLES, token_loss, Needs(reference=False))
    support.assert_same(*({k: p.grad for k, p in one.trained.items()} for one in (found, plain)))


@pytest.mark.parametrize("kind", ["gemma2", "olmo2", "phi"])
def test_a_norm_that_is_not_llamas_is_left_alone(kind):
    speed_up_norms(network := support.network(kind))
    assert not any("forward" in vars(module) for module in network.modules())


@pytest.mark.parametrize(
    ("kind", "options"),
    [("phi", {}), ("granite", {"logits_scaling": 3.0}), ("llama", {"tie_word_embeddings": True})],
)
def test_a_head_with_a_bias_a_scale_or_tied_weights_gets_its_gradient(kind, options):
    tree, flat = (support.model(kind, tree=tree, **options) for tree in (True, False))
    with patch.dict(LOGITS_PER_SLICE, cpu=50):
        for subject in (tree, flat):
            support.learner(subject, 8).accumulate(EXAMPLES, token_loss, Needs(reference=False))
    support.assert_same(support.gradients(tree), support.gradients(flat))
