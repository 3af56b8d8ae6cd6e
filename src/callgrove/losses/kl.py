"""Estimates of the KL to the reference, from `logprob - reference_logprob` of a sampled id."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def k1(gap: Tensor) -> Tensor:
    """Unbiased. As a loss, its expected gradient is zero."""
    return gap


def k2(gap: Tensor) -> Tensor:
    """Biased, but as a loss it has the gradient of KL(policy, reference)."""
    return gap.square() / 2


def k3(gap: Tensor) -> Tensor:
    """Unbiased and never negative. As a loss it has the gradient of KL(reference, policy)."""
    gap = gap.clamp(-20, 20)
    return ((-gap).exp() - 1 + gap).clamp(max=10)


ESTIMATORS = {"k1": k1, "k2": k2, "k3": k3}


def adapted(beta: float, kl: float, target: float, episodes: int, horizon: int) -> float:
    """The next coefficient, after a batch with this KL (arXiv:1909.08593, section 2.2)."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return beta * (1 + error * episodes / horizon)
