"""RMS norm on a CPU, with few passes over memory. transformers' own makes a dozen, and keeps two.

N: tokens, D: width.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from callgrove.util.private_apis import layer_norm_backward


def speed_up_norms(network: nn.Module) -> None:
    """Most families copy Llama's norm under their own name, so it is known by its code."""
    for module in network.modules():
        if "forward" not in vars(module) and _code_of(type(module)) == _code_of(LlamaRMSNorm):
            module.forward = partial(_forward, module, module.forward)


def _code_of(kind: type[nn.Module]) -> object:
    code = getattr(kind.forward, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)


def _forward(module: Any, own: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    if not inputs.is_cpu or not inputs.dtype == module.weight.dtype == torch.float32:
        return own(inputs)
    outputs: Tensor = _RMSNorm.apply(inputs, module.weight, module.variance_epsilon)  # type: ignore[no-untyped-call]
    return outputs


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs_ND: Tensor, weight_D: Tensor, epsilon: float) -> Tensor:
        squares_N1 = torch.linalg.vector_norm(inputs_ND, dim=-1, keepdim=True).square_()
        scale_N1: Tensor = squares_N1.div_(len(weight_D)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(inputs_ND, weight_D, scale_N1)
        return (inputs_ND * scale_N1).mul_(weight_D)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient_ND: Any) -> tuple[Tensor | None, ...]:
        inputs_ND, weight_D, scale_N1 = ctx.saved_tensors
        grad_inputs, grad_weight = layer_norm_backward(
            gradient_ND, inputs_ND, weight_D, scale_N1, of_weight=ctx.needs_input_grad[1]
        )
        # A layer norm also subtracts each row's mean, so that term is put back.
        of_mean_N1 = (gradient_ND @ weight_D)[..., None] * scale_N1 / len(weight_D)
        return grad_inputs.add_(of_mean_N1), grad_weight, None
