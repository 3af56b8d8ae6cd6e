"""What all policy losses share: importance weights, KL, entropy, distillation and aggregation.

`with_options` is the arithmetic, and `policy_loss` wraps a per-token term in it. `declare` and
`needs_of` say what a loss reads, so that the learner can skip the rest.
"""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, overload

from pydantic import Field

from callgrove.config import Count, CountOrZero, NotNegative
from callgrove.errors import InputError
from callgrove.losses.distillation import Divergence, divergence, sampled_reverse_kl
from callgrove.protocols import Loss, LossInputs, Needs

if TYPE_CHECKING:
    from torch import Tensor

Aggregation = Literal["token_mean", "sequence_mean", "sequence_sum", "constant"]
Importance = Literal["token", "sequence", "token_mask", "sequence_mask", "off"]
Output = tuple["Tensor", dict[str, "Tensor"]]
F = TypeVar("F", bound=Callable[..., Any])


def with_options(
    inputs: LossInputs,
    policy_BT: "Tensor",
    *,
    kl: NotNegative = 0.0,
    kl_estimator: Literal["k2", "k3"] = "k3",
    entropy: NotNegative = 0.0,
    distill: NotNegative = 0.0,
    distill_top_k: CountOrZero = 16,
    distill_divergence: Divergence = "forward",
    importance: Importance = "token",
    importance_cap: Annotated[float, Field(ge=1)] = 2.0,
    aggregation: Aggregation = "token_mean",
    divisor: Count | None = None,
) -> Output:
    """weight * policy + kl * KL - entropy * H + distill * the teacher's divergence, aggregated."""
    weight_BT, metrics = importance_weights(inputs, importance, importance_cap)
    loss_BT = weight_BT * policy_BT
    if kl:
        estimate = {"k2": k2, "k3": k3}[kl_estimator]
        metrics["kl"] = estimate(inputs.logprobs - inputs.reference_logprobs)
        loss_BT = loss_BT + kl * metrics["kl"]
    if entropy:
        loss_BT = loss_BT - entropy * inputs.entropy
    if distill:
        gap_BT = (
            divergence(inputs, distill_divergence)
            if distill_top_k
            else weight_BT * sampled_reverse_kl(inputs)
        )
        loss_BT, metrics["teacher/divergence"] = loss_BT + distill * gap_BT, gap_BT
    metrics["kl/old"] = k3(inputs.old_logprobs - inputs.logprobs)
    return aggregate(loss_BT, inputs.mask, aggregation, divisor), metrics


def k2(gap: "Tensor") -> "Tensor":
    """A biased KL estimate. As a loss it has the gradient of KL(policy, reference)."""
    return gap.square() / 2


def k3(gap: "Tensor") -> "Tensor":
    """Unbiased and never negative. As a loss it has the gradient of KL(reference, policy)."""
    gap = gap.clamp(-20, 20)
    return ((-gap).exp() - 1 + gap).clamp(max=10)


def importance_weights(inputs: LossInputs, kind: Importance, cap: float) -> Output:
    """Weights that correct for the sampler's difference from the learner, and 1 if it has none."""
    gap_BT = inputs.old_logprobs - inputs.sampler_logprobs
    if kind.startswith("sequence"):
        gap_BT = gap_BT.sum(-1, keepdim=True).expand_as(gap_BT)
    ratio_BT = gap_BT.clamp(-20, 20).exp()
    metrics = {"importance/mean": ratio_BT, "importance/capped": ratio_BT > cap}
    if kind == "off":
        return ratio_BT.new_ones(()), metrics
    return ratio_BT.where(ratio_BT <= cap, 0.0 if kind.endswith("mask") else cap), metrics


def aggregate(
    loss_BT: "Tensor", mask_BT: "Tensor", mode: Aggregation, divisor: int | None = None
) -> "Tensor":
    """The learner divides a value per token by the step's tokens, and others by its examples."""
    if mode == "token_mean":
        return loss_BT
    total_B = loss_BT.where(mask_BT, 0.0).sum(-1)
    if mode == "sequence_mean":
        return total_B / mask_BT.sum(-1)
    if mode == "sequence_sum":
        return total_B
    if divisor is None:
        raise InputError("aggregation=constant needs a divisor, such as sampling.max_tokens.")
    return total_B / divisor


_, _, *_OPTIONS = inspect.signature(with_options).parameters.values()


@overload
def policy_loss(term: Callable[..., Any], /) -> Callable[..., Output]: ...
@overload
def policy_loss(**defaults: Any) -> Callable[[Callable[..., Any]], Callable[..., Output]]: ...
def policy_loss(term: Callable[..., Any] | None = None, /, **defaults: Any) -> Any:
    """Make a loss with all of `with_options`' parameters from a term per token.

    `defaults` replace those of the options. Only what the term declares unneeded is skipped.
    """
    if term is None:
        return functools.partial(policy_loss, **defaults)
    names = {option.name for option in _OPTIONS}
    signature = inspect.signature(term)
    if unfit := sorted(defaults.keys() - names) + sorted(names & signature.parameters.keys()):
        raise InputError(
            f"policy_loss adds the parameters {', '.join(sorted(names))}, so {term.__name__} "
            f"cannot have or set {unfit[0]!r}. Rename it."
        )

    def needs(**given: Any) -> Needs:
        own = {name: value for name, value in given.items() if name not in names}
        own_needs = needs_of(functools.partial(term, **own))
        kl, entropy = given["kl"], given["entropy"]
        distills = given["distill"] > 0
        return Needs(
            reference=own_needs.reference or kl > 0,
            entropy_gradient=own_needs.entropy_gradient or entropy > 0,
            zero_advantages=own_needs.zero_advantages or kl > 0 or entropy > 0 or distills,
            top_k=max(own_needs.top_k, distills * given["distill_top_k"]),
            top_of=own_needs.top_of,
        )

    @declare(needs)
    @functools.wraps(term)
    def loss(inputs: LossInputs, **given: Any) -> Output:
        options = defaults | {name: given.pop(name) for name in names & given.keys()}
        output = term(inputs, **given)
        policy_BT, metrics = output if isinstance(output, tuple) else (output, {})
        if getattr(policy_BT, "shape", None) != inputs.mask.shape:
            raise InputError(f"Under policy_loss, {term.__name__} must give a value per token.")
        total, shared = with_options(inputs, policy_BT, **options)
        return total, shared | metrics

    options = [o.replace(default=defaults.get(o.name, o.default)) for o in _OPTIONS]
    parameters = sorted([*signature.parameters.values(), *options], key=lambda p: p.kind)
    vars(loss)["__signature__"] = signature.replace(parameters=parameters)
    return loss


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
    # A bound parameter shows in the signature as its default.
    _, *parameters = inspect.signature(loss).parameters.values()
    declared: Needs = needs(**{parameter.name: parameter.default for parameter in parameters})
    return declared
