"""What is minimised. B: examples, T: sampled tokens."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import Field

from callgrove.protocols import Loss, LossInputs, Needs

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["Needs", "clipped", "declare", "k3"]

F = TypeVar("F", bound=Callable[..., Any])
NotNegative = Annotated[float, Field(ge=0)]


def declare(needs: Needs | Callable[..., Needs]) -> Callable[[F], F]:
    """Say what a loss uses, so that the rest is skipped. A function is given its parameters."""

    def mark(loss: F) -> F:
        vars(loss)["needs"] = needs
        return loss

    return mark


def needs_of(loss: Loss) -> Needs:
    inner: Any = loss
    while isinstance(inner, functools.partial):
        inner = inner.func
    needs = getattr(inner, "needs", Needs())
    if isinstance(needs, Needs):
        return needs
    _, *parameters = inspect.signature(loss).parameters.values()
    declared: Needs = needs(**{parameter.name: parameter.default for parameter in parameters})
    return declared


@declare(lambda kl, **_: Needs(reference=kl > 0, entropy_gradient=False, zero_advantages=kl > 0))
def clipped(
    inputs: LossInputs,
    *,
    clip_low: NotNegative = 0.2,
    clip_high: NotNegative = 0.2,
    dual_clip: Annotated[float, Field(gt=1)] = 3.0,
    kl: NotNegative = 0.0,
) -> tuple[Tensor, dict[str, Tensor]]:
    """PPO's surrogate (arXiv:1707.06347) with a dual clip, plus `kl` times KL to the reference."""
    advantage_BT = inputs.advantages
    ratio_BT = (inputs.logprobs - inputs.old_logprobs).clamp(-20, 20).exp()
    plain_BT = -ratio_BT * advantage_BT
    loss_BT = plain_BT.maximum(-ratio_BT.clamp(1 - clip_low, 1 + clip_high) * advantage_BT)
    loss_BT = loss_BT.where(advantage_BT >= 0, loss_BT.minimum(-dual_clip * advantage_BT))
    metrics = {"clip_share": loss_BT != plain_BT}
    # 1 when the sampler ran these very weights; otherwise it corrects for the difference.
    weight_BT = (inputs.old_logprobs - inputs.sampler_logprobs).clamp(-20, 20).exp()
    metrics |= {"importance/mean": weight_BT, "importance/capped": weight_BT > 2}
    loss_BT = loss_BT * weight_BT.clamp(max=2)
    if kl > 0:
        metrics["kl"] = k3(inputs)
        loss_BT = loss_BT + kl * metrics["kl"]
    return loss_BT, metrics


def k3(inputs: LossInputs) -> Tensor:
    """An estimate of the KL to the reference, per token, that is never negative."""
    gap_BT = (inputs.logprobs - inputs.reference_logprobs).clamp(-20, 20)
    return ((-gap_BT).exp() - 1 + gap_BT).clamp(max=10)
