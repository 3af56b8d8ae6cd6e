"""On the flat path, a padded batch gives what transformers gives for one sequence at a time."""

import meshes
import pytest
import support
import torch
import unusual_models

import callgrove as cg
from callgrove.models.model import Model
from callgrove.models.probe import probe_head
from callgrove.protocols import Needs

NEEDS = Needs(reference=False)


def reinforce(inputs):
    return -inputs.advantages * inputs.logprobs


def example(*turns):
    return cg.Example(turns, (1.0,) * sum(len(turn.sampled_ids) for turn in turns))


def episode(first, count):
    """Each turn adds five ids."""
    turns = []
    for _ in range(count):
        turns.append(support.turn([first, 2, 3], [4, 5], parent=turns[-1] if turns else None))
    return turns


def watched(network, budget=10_000):
    """A learner, and the shape of the ids in each of its passes."""
    model, shapes = Model(network), []
    probe_head(model)
    learner = support.learner(model, budget)
    embeddings = network.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    return learner, shapes


def one_at_a_time(network, examples):
    """Log-probabilities and the gradient of `reinforce`, with no code of ours."""
    logprobs = []
    for turn in (turn for one in examples for turn in one.turns):
        ids = torch.tensor([turn.prompt_ids + turn.sampled_ids[:-1]])
        logits = network(ids, use_cache=False).logits[0, -len(turn.sampled_ids) :]
        rows = (logits / turn.temperature).log_softmax(-1)
        logprobs.append(rows[range(len(rows)), turn.sampled_ids])
    advantages = torch.tensor([value for one in examples for value in one.advantages])
    (-advantages * torch.cat(logprobs)).mean().backward()
    return {"logprobs": torch.cat(logprobs).detach(), **support.gradients(Model(network))}


def learned(learner, examples):
    scores = learner.compute_logprobs([turn for one in examples for turn in one.turns])
    learner.accumulate(examples, reinforce, NEEDS)
    return {"logprobs": torch.tensor(sum(scores, ())), **support.gradients(learner.model)}


UNUSUAL = {kind: unusual_models.ON_TREE[kind] for kind in ("qwen3_5_text", "gpt_oss")}
NOT_PLAIN = {"logit_scale": 3.0}
"""Llama ignores this setting, so only its forward gives its logits."""


@pytest.mark.parametrize(
    ("kind", "options"), (UNUSUAL | unusual_models.FLAT | {"llama": NOT_PLAIN}).items()
)
def test_batches_equal_one_sequence_at_a_time(kind, options):
    examples = [*meshes.examples(0), example(*episode(1, 4))]
    expected = one_at_a_time(support.network(kind, **options), examples)
    for budget in (70, 10_000):
        learner, shapes = watched(support.network(kind, **options), budget)
        support.assert_same(learned(learner, examples), expected)
        assert max(rows for rows, _ in shapes) > 2
        assert all(rows == 1 or rows * width <= budget for rows, width in shapes)
    assert learner.model.has_plain_head == (kind != "llama")


def test_padding_counts_against_the_budget_and_like_lengths_go_together():
    learner, shapes = watched(support.network("llama"), budget=40)
    lengths = [4, 10, 5, 9, 4, 10, 5, 9, 4, 30]
    examples = [example(support.turn([n] * length, [1])) for n, length in enumerate(lengths)]
    metrics = learner.accumulate(examples, reinforce, NEEDS)
    assert shapes == [(1, 30), (4, 10), (5, 5)]
    assert (metrics["tokens/flat"], metrics["tokens/computed"]) == (90, 95)


def test_short_rows_are_not_padded_to_a_long_one_only_because_they_fit():
    learner, shapes = watched(support.network("llama"), budget=200)
    learner.compute_logprobs(
        [support.turn([n] * length, [1]) for n, length in enumerate([60, 2, 2])]
    )
    assert shapes == [(1, 60), (2, 2)]


@pytest.mark.parametrize("budget", [10, 100])
def test_a_turn_that_begins_a_later_one_is_not_computed_again(budget):
    learner, shapes = watched(support.network("llama"), budget)
    first, second = episode(1, 6), episode(7, 6)
    # The same ids with no parent, as when turns are written out by hand.
    spelled = [support.turn(turn.prompt_ids, turn.sampled_ids) for turn in second]
    learner.compute_logprobs(first + spelled)
    learner.accumulate([example(*first), example(*spelled)], reinforce, NEEDS)
    learner.accumulate(list(map(example, first + spelled)), reinforce, NEEDS)
    assert shapes == 3 * ([(2, 29)] if budget == 100 else [(1, 29)] * 2)


def test_dynamic_rope_batches_only_the_rows_that_it_does_not_stretch():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    options = {"rope_parameters": rope, "max_position_embeddings": 16}
    examples = [example(*episode(1, 3)), example(*episode(6, 2)), example(*episode(7, 4))]
    learner, shapes = watched(support.network("llama", **options))
    expected = one_at_a_time(support.network("llama", **options), examples)
    support.assert_same(learned(learner, examples), expected)
    assert shapes[:2] == [(3, 14), (1, 19)]


def with_capacity(layer, inputs, output):
    """As experts that take only the first three quarters of a pass's tokens."""
    places = torch.arange(output[..., 0].numel()).view(output.shape[:-1])
    return output * (places < 0.75 * places.numel())[..., None]


def looking_ahead(layer, inputs, output):
    return output + output.mean(1, keepdim=True)


@pytest.mark.parametrize("change", [with_capacity, looking_ahead])
def test_a_model_whose_rows_depend_on_their_batch_takes_one_at_a_time(change, caplog):
    networks = [support.network("mixtral", num_local_experts=4) for _ in range(2)]
    for network in networks:
        network.model.layers[0].mlp.register_forward_hook(change)
    examples = [*meshes.examples(0), example(*episode(1, 3))]
    learner, shapes = watched(networks[0])
    support.assert_same(learned(learner, examples), one_at_a_time(networks[1], examples))
    assert {rows for rows, _ in shapes} == {1}
    assert "one sequence at a time" in caplog.text


def test_a_head_that_is_not_plain_makes_logits_only_for_sampled_ids():
    network, made = support.network("llama", **NOT_PLAIN), []
    learner, _ = watched(network)
    network.lm_head.register_forward_hook(lambda _, inputs, logits: made.append(logits.shape[:2]))
    learner.compute_logprobs([*episode(1, 5), *episode(7, 3)])
    assert made == [(1, 2 * 8)]
