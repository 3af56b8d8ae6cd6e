import math
from functools import partial

import pytest
import support
import torch

import callgrove as cg
from callgrove.algorithms.losses.needs import needs_of
from callgrove.protocols import Needs


def advantages(*groups):
    return [example.advantages[0] for example in cg.advantages.grpo(groups)]


def inputs(ratio, advantage, *, sampler=0.0, reference=None):
    def one(value):
        return torch.tensor([[value]])

    logprobs = one(math.log(ratio)).requires_grad_()
    rest = one(0.0), one(sampler), one(advantage), one(0.0), one(True), one(0)
    return cg.LossInputs(logprobs, *rest, None if reference is None else one(reference))


def test_worked_example():
    expected = [1.499997, -0.499999, -0.499999, -0.499999]
    assert advantages(support.group(1, 0, 0, 0)) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("rewards", [(0.1 + 0.2, 0.3), (0.7,) * 3, (1e9 + 1e-7, 1e9), (5.0,), ()])
def test_rewards_equal_within_rounding_give_exactly_zero(rewards):
    assert advantages(support.group(*rewards)) == [0.0] * len(rewards)


def test_a_small_real_difference_is_kept():
    assert advantages(support.group(1000.01, 1000.0)) == pytest.approx([0.707, -0.707], abs=1e-3)


def test_groups_of_unequal_size_stay_apart():
    values = advantages(support.group(10, 12), support.group(0, 1, 2))
    assert values == pytest.approx([-0.7071, 0.7071, -1, 0, 1], abs=1e-4)


@pytest.mark.parametrize(
    ("ratio", "advantage", "value", "gradient"),
    [(1.5, 1.0, -1.28, 0), (0.5, -1.0, 0.8, 0), (5, -1.0, 3, 0), (1, 2.0, -2, -2), (2, -1.0, 2, 2)],
)
def test_clipping(ratio, advantage, value, gradient):
    given = inputs(ratio, advantage)
    loss, metrics = cg.losses.clipped(given, clip_high=0.28)
    loss.sum().backward()
    assert (loss.item(), given.logprobs.grad.item()) == pytest.approx((value, gradient))
    assert metrics["clip_share"].item() == (gradient == 0)


def test_a_stale_sample_is_weighted_up_to_twice():
    weighted = [cg.losses.clipped(inputs(1, -1.0, sampler=s))[0].item() for s in (0.5, -3.0)]
    assert weighted == pytest.approx([math.exp(-0.5), 2])


def test_kl():
    loss, metrics = cg.losses.clipped(inputs(1, 0.0, reference=-0.5), kl=0.1)
    assert (metrics["kl"].item(), loss.item()) == pytest.approx((0.1065, 0.01065), abs=1e-4)


def test_only_what_is_declared_unneeded_is_skipped():
    assert needs_of(cg.losses.clipped) == Needs(False, False, False)
    assert needs_of(partial(cg.losses.clipped, kl=0.1)) == Needs(True, False, True)
    assert needs_of(lambda inputs: inputs.logprobs) == Needs(True, True, True)
