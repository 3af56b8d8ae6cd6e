"""Log-probabilities and entropies from hidden states, a slice of the vocabulary at a time.

Unless they are few, no logits are kept: the backward pass makes each slice again.
E: entries (one per sampled id), R: rows, D: width, V: vocabulary, S: a slice of it.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from callgrove.models.kernels.matmul import product
from callgrove.models.model import Model

LOGITS_PER_SLICE = {"cpu": 2**20, "mps": 2**23, "cuda": 2**25, "meta": 2**25}
"""The CPU's figure keeps a slice in the processor's cache."""
KEPT_LOGITS = 2**25
"""The most that a CPU keeps for the backward pass: 128 MiB."""


@dataclass(frozen=True)
class Entries:
    """Which log-probabilities are wanted: for each entry, a row of logits and a target id."""

    rows_E: Tensor
    targets_E: Tensor
    temperatures_R: Tensor
    adjusted: Callable[[Tensor], Tensor]
    """What the model does to its head's outputs, such as a soft cap."""
    dtype: torch.dtype
    """The type that the matrix products run in."""
    peers: Any = None
    """The ranks that each hold a part of the vocabulary. Targets count from this one's first id."""
    masked: Callable[[Tensor, int], Tensor] | None = None
    """Applies the rows' grammars to a slice of logits, given its first column."""

    def slices(self, vocabulary: int) -> Iterator[slice]:
        logits = LOGITS_PER_SLICE[self.rows_E.device.type]
        # There is a least width, since narrow products are slow.
        size = max(logits // len(self.temperatures_R), math.isqrt(logits) // 4)
        size = 1 << size.bit_length() - 1
        return (slice(start, start + size) for start in range(0, vocabulary, size))

    def cut(self, weight_VD: Tensor, bias_V: Any, part: slice) -> tuple[Tensor, Tensor | None]:
        bias_S = None if bias_V is None else bias_V[part].to(self.dtype)
        return weight_VD[part].to(self.dtype), bias_S

    def logits(self, outputs_RS: Tensor, part: slice) -> Tensor:
        logits_RS = self.adjusted(outputs_RS.float()) / self.temperatures_R[:, None]
        return self.masked(logits_RS, part.start) if self.masked else logits_RS

    def all_reduce(self, own: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        if self.peers is not None:
            dist.all_reduce(own := own.clone(), op, self.peers)
        return own

    def within(self, part: slice, size: int) -> tuple[Tensor, Tensor]:
        """Whether each target is in this slice, and its column, clamped into the slice."""
        columns_E = self.targets_E - part.start
        return (columns_E >= 0) & (columns_E < size), columns_E.clamp(0, size - 1)


@dataclass(frozen=True)
class _Sums:
    """Online softmax. With z the logits less their maximum: the sums of exp(z) and of z exp(z)."""

    max_R: Tensor
    total_R: Tensor
    moment_R: Tensor

    @classmethod
    def of(cls, logits_RS: Tensor) -> Self:
        """The logits are overwritten."""
        max_R = logits_RS.amax(1)
        exp_RS = logits_RS.sub_(max_R[:, None]).exp()
        return cls(max_R, exp_RS.sum(1), exp_RS.mul_(logits_RS).sum(1))

    def relative_to(self, max_R: Tensor) -> Tensor:
        """The two sums as they would be with this higher maximum."""
        shift_R = self.max_R - max_R
        sums_2R = torch.stack([self.total_R, self.moment_R + shift_R * self.total_R])
        return shift_R.exp() * sums_2R

    def __add__(self, other: "_Sums") -> "_Sums":
        max_R = self.max_R.maximum(other.max_R)
        return _Sums(max_R, *self.relative_to(max_R) + other.relative_to(max_R))


class SlicedLogprobs(torch.autograd.Function):
    """From hidden states and the head: each entry's log-probability and each row's entropy."""

    @staticmethod
    def forward(
        ctx: Any, hidden_RD: Tensor, weight_VD: Tensor, bias_V: Tensor | None, entries: Entries
    ) -> tuple[Tensor, Tensor]:
        hidden_RD = hidden_RD.to(entries.dtype)
        picked_E = torch.zeros_like(entries.rows_E, dtype=torch.float32)
        sums: _Sums | None = None
        is_few = hidden_RD.is_cpu and len(hidden_RD) * len(weight_VD) <= KEPT_LOGITS
        ctx.kept = {}
        for part in entries.slices(len(weight_VD)):
            outputs_RS = product(hidden_RD, *entries.cut(weight_VD, bias_V, part))
            if is_few and any(ctx.needs_input_grad):
                ctx.kept[part.start] = outputs_RS
            logits_RS = entries.logits(outputs_RS, part)
            inside_E, columns_E = entries.within(part, logits_RS.shape[1])
            picked_E = logits_RS[entries.rows_E, columns_E].where(inside_E, picked_E)
            sums = _Sums.of(logits_RS) if sums is None else sums + _Sums.of(logits_RS)

        assert sums is not None
        max_R = entries.all_reduce(sums.max_R, dist.ReduceOp.MAX)
        total_R, moment_R = entries.all_reduce(sums.relative_to(max_R))
        picked_E, entropy_R = entries.all_reduce(picked_E), total_R.log() - moment_R / total_R
        ctx.save_for_backward(hidden_RD, weight_VD, bias_V, max_R, total_R, entropy_R)
        ctx.entries = entries
        ctx.set_materialize_grads(False)
        return picked_E - max_R[entries.rows_E] - total_R.log()[entries.rows_E], entropy_R

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        hidden_RD, weight_VD, bias_V, max_R, total_R, entropy_R = ctx.saved_tensors
        (grad_logprob_E, grad_entropy_R), entries = gradients, ctx.entries
        if grad_logprob_E is None:
            grad_logprob_E = max_R.new_zeros(len(entries.rows_E))
        grad_sum_R = torch.zeros_like(max_R).index_put_((entries.rows_E,), grad_logprob_E, True)
        grad_hidden = torch.zeros_like(hidden_RD, dtype=torch.float32)
        grad_bias = torch.zeros_like(bias_V) if ctx.needs_input_grad[2] else None
        in_place = getattr(weight_VD, "gradient_in_place", False)
        grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_weight = weight_VD.grad if in_place else torch.zeros_like(weight_VD)

        for part in entries.slices(len(weight_VD)):
            weight_SD, bias_S = entries.cut(weight_VD, bias_V, part)
            if (outputs_RS := ctx.kept.pop(part.start, None)) is None:
                outputs_RS = product(hidden_RD, weight_SD, bias_S)
            outputs_RS.requires_grad_()
            with torch.enable_grad():
                logits_RS = entries.logits(outputs_RS, part)
            shifted_RS, factor = logits_RS - max_R[:, None], grad_sum_R[:, None]
            if grad_entropy_R is not None:
                surprise_RS = shifted_RS + (entropy_R - total_R.log())[:, None]
                factor = factor + grad_entropy_R[:, None] * surprise_RS
            grad_logits = shifted_RS.exp_().mul_(factor / -total_R[:, None])
            inside_E, columns_E = entries.within(part, len(weight_SD))
            grad_logits.index_put_((entries.rows_E, columns_E), grad_logprob_E * inside_E, True)
            (grad_outputs,) = torch.autograd.grad(logits_RS, outputs_RS, grad_logits)
            grad_hidden += product(grad_outputs, weight_SD.T)
            if grad_weight is not None:
                grad_weight[part] += product(grad_outputs.T, hidden_RD.T)
            if grad_bias is not None:
                grad_bias[part] = grad_outputs.sum(0)
        return entries.all_reduce(grad_hidden), None if in_place else grad_weight, grad_bias, None


@contextmanager
def gradients_in_place(model: Model) -> Iterator[None]:
    """On a CPU, add the embeddings' and the head's gradients straight into `.grad`.

    Otherwise each pass would allocate and add a whole [V, D] gradient for each, which is slow.
    """
    ends = model.network.get_input_embeddings(), model.network.get_output_embeddings()
    on_cpu = model.device.type == "cpu" and not model.ranks
    trained = [end for end in ends if on_cpu and end is not None and end.weight.requires_grad]

    def switch(on: bool) -> None:
        for end in trained:
            end.weight.gradient_in_place = on
            if isinstance(end, torch.nn.Embedding):
                end.sparse = on

    for end in trained:
        if end.weight.grad is None:
            end.weight.grad = torch.zeros_like(end.weight)
    switch(True)
    try:
        yield
    finally:
        switch(False)
