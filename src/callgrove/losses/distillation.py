"""How far the policy is from its teacher at each token of its own samples (arXiv:2306.13649).

B: examples, T: their sampled tokens, K: the top ids at each.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Literal

from callgrove.protocols import LossInputs

if TYPE_CHECKING:
    from torch import Tensor

Divergence = Literal["forward", "reverse", "jsd"]
_LEAST_REST = 1e-6


def divergence(inputs: LossInputs, kind: Divergence) -> Tensor:
    """Over the top ids, with the rest as one more outcome. `forward` is KL(teacher, policy)."""
    ours_BTK, theirs_BTK = map(_with_rest, (inputs.top_logprobs, inputs.teacher_top_logprobs))
    if kind == "jsd":
        mean_BTK = ours_BTK.logaddexp(theirs_BTK) - math.log(2)
        return (_kl(ours_BTK, mean_BTK) + _kl(theirs_BTK, mean_BTK)) / 2
    return _kl(theirs_BTK, ours_BTK) if kind == "forward" else _kl(ours_BTK, theirs_BTK)


def sampled_reverse_kl(inputs: LossInputs) -> Tensor:
    """From the sampled ids alone: its mean is KL(policy, teacher), and so is its gradient's."""
    gap_BT = (inputs.logprobs - inputs.teacher_logprobs).detach()
    return gap_BT * (inputs.logprobs - inputs.old_logprobs).exp()


def _with_rest(logprobs_BTK: Tensor) -> Tensor:
    import torch

    rest_BT1 = (1 - logprobs_BTK.exp().sum(-1, keepdim=True)).clamp(min=_LEAST_REST)
    return torch.cat([logprobs_BTK, rest_BT1.log()], -1)


def _kl(first_BTK: Tensor, second_BTK: Tensor) -> Tensor:
    return (first_BTK.exp() * (first_BTK - second_BTK)).sum(-1)
