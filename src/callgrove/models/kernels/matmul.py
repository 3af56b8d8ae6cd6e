"""Matrix products and linear layers by the faster of torch's two libraries on an x86 CPU.

torch gives fp32 to MKL. oneDNN is twice as fast on AMD's CPUs; on Intel's, slower unless packed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from callgrove.models.memory.free_memory import memory_of
from callgrove.util import private_apis

HAS_ONEDNN: bool = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
MKL_IS_FAST = "Intel" in str(torch.cpu.get_capabilities().get("cpu_name"))
SMALLEST = 2**14
"""Elements of the right side. oneDNN compiles each new shape, which smaller ones never repay."""
_SHARE_FOR_COPIES = 1 / 16
"""Frozen matrices are copied only for a model that takes no more of the machine's memory."""


class Copies(dict[nn.Module, Tensor]):
    """A network's packed matrices. A few rows are multiplied by one in half the time."""

    def __init__(self, network: nn.Module) -> None:
        size = sum(parameter.nbytes for parameter in network.parameters())
        self._of_frozen = size <= _SHARE_FOR_COPIES * memory_of(torch.device("cpu")).total

    def is_for(self, weight: Tensor) -> bool:
        return weight.requires_grad or (self._of_frozen and weight.is_cpu)


_copies: ContextVar[Copies | None] = ContextVar("copies", default=None)


def _prefers_onednn(matrix: Tensor) -> bool:
    """Whether oneDNN multiplies by this matrix faster than MKL does, even without packing it."""
    return not MKL_IS_FAST and matrix.dtype == torch.float32 and _suits_onednn(matrix)


def product(left_MK: Tensor, right_NK: Tensor, bias_N: Tensor | None = None) -> Tensor:
    """`left @ right.T + bias`, with no gradient. `right` may be transposed, or `packed`."""
    if not right_NK.is_mkldnn:
        if not _prefers_onednn(right_NK) or not len(left_MK):
            return linear(left_MK, right_NK, bias_N)
        if not right_NK.T.is_contiguous():
            right_NK = right_NK.contiguous()
        left_MK = left_MK[None].contiguous()[0]  # torch transposes two dimensions on one thread.
    return private_apis.onednn_linear(left_MK, right_NK, bias_N)


def packed(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """The matrix as `product` reads it fastest, which is usually a copy."""
    matrix = matrix.detach().to(dtype)
    can = dtype == torch.float32 or (HAS_ONEDNN and private_apis.onednn_has_bf16())
    if can and _suits_onednn(matrix):
        matrix = private_apis.onednn_packed(matrix, rows=32)
    return matrix


def _suits_onednn(matrix: Tensor) -> bool:
    return HAS_ONEDNN and matrix.is_cpu and matrix.numel() >= SMALLEST


def speed_up_linears(network: nn.Module) -> None:
    for module in network.modules():
        if type(module) is nn.Linear and "forward" not in vars(module):
            module.forward = partial(_forward, module)  # type: ignore[method-assign]


@contextmanager
def keeping_copies(copies: Copies) -> Iterator[None]:
    """While sampling, cast and pack each matrix once, and not for every token.

    Trained ones use the memory that gradients use later. Drop them when the weights change.
    """
    token = _copies.set(copies)
    try:
        yield
    finally:
        _copies.reset(token)


def _forward(module: nn.Linear, inputs: Tensor) -> Tensor:
    weight, bias = module.weight, module.bias
    device = "cpu" if inputs.is_meta else inputs.device.type  # The meta device has no autocast.
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    if type(weight) is nn.Parameter:  # Not one that tensor parallelism has split.
        if (copies := _copies.get()) is not None and copies.is_for(weight):
            if module not in copies:
                copies[module] = packed(weight, dtype)
            cast_bias = None if bias is None else bias.to(dtype)
            return product(inputs.to(dtype), copies[module], cast_bias)
        if dtype == torch.float32 and _prefers_onednn(weight):
            multiply: Any = _Linear.apply if torch.is_grad_enabled() else product
            outputs: Tensor = multiply(inputs, weight, bias)
            return outputs
    return linear(inputs, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        needs_inputs, needs_weight, needs_bias = ctx.needs_input_grad
        rows = gradient.flatten(0, -2)
        return (
            product(gradient, weight.T) if needs_inputs else None,
            product(rows.T, inputs.flatten(0, -2).T) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )
