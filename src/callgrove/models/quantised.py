"""A frozen base in 4 or 8 bits, by bitsandbytes. Only the weights are rounded, never the inputs."""

import importlib
import logging
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import linear

from callgrove.errors import missing_extra
from callgrove.models.adapter_files import read_adapter
from callgrove.models.model import MEDIA_PARTS
from callgrove.models.scalar_head import HEAD


def bitsandbytes(purpose: str) -> Any:
    if not import_bitsandbytes():
        raise missing_extra(purpose, "quant")
    return sys.modules["bitsandbytes"]


def import_bitsandbytes() -> bool:
    """Import it safely, and say whether it is installed. Call this before peft can import it.

    On import it would fetch a CPU kernel from the Hub and run it, though that is never used here.
    """
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    except ImportError:
        return False
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
    return True


def load_in_bits(
    load: Callable[..., Any], bits: int, dtype: torch.dtype, device: torch.device
) -> Any:
    """The network that `load(dtype, **options)` gives, quantised but for its head and encoder."""
    library = bitsandbytes(f"A base in {bits} bits")
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=bits == 4,
        load_in_8bit=bits == 8,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=False,  # It would save 0.4 bits, and slow each product.
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=["lm_head", HEAD, *(f"model.{part}" for part in MEDIA_PARTS)],
    )
    # Always by way of bf16, so that how a matrix is rounded does not depend on the precision.
    network = load(torch.bfloat16, quantization_config=settings, device_map={"": device})
    for parameter in network.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    for module in network.modules():
        # Its own forward rounds the inputs too, so a token's logprob would depend on its batch.
        if isinstance(module, library.nn.Linear8bitLt):
            module.forward = partial(_linear, module, _dequantise_8bit)
        elif isinstance(module, library.nn.Linear4bit):
            module.weight.quant_state.dtype = dtype
            if module.weight.is_cpu:  # There it may repack the weights, for inference alone.
                module.forward = partial(_linear, module, _dequantise_4bit)
    return network


def add_frozen_adapter(network: Any, adapter: str) -> None:
    """Apply an adapter by hooks. Merging and quantising again would undo what it learned."""
    factors, whole = read_adapter(adapter)
    for name, pair in factors.items():
        hook = partial(_with_low_rank, *(factor.to(network.device) for factor in pair))
        network.get_submodule(name).register_forward_hook(hook)
    for name, value in whole.items():
        network.get_parameter(name).data.copy_(value)


def _with_low_rank(down: Tensor, up: Tensor, module: Any, inputs: Any, outputs: Tensor) -> Tensor:
    return outputs + linear(linear(inputs[0].float(), down), up).to(outputs.dtype)


def _dequantise_8bit(weight: Any, dtype: torch.dtype) -> Tensor:
    matrix: Tensor = weight.data.float().mul_(weight.SCB[:, None] / 127).to(dtype)
    return matrix


def _dequantise_4bit(weight: Any, dtype: torch.dtype) -> Tensor:
    state = weight.quant_state
    layout = state.blocksize, state.quant_type, state.shape, dtype
    matrix: Tensor = torch.ops.bitsandbytes.dequantize_4bit(weight.data, state.absmax, *layout)
    return matrix


def _linear(
    module: Any, dequantise: Callable[[Any, torch.dtype], Tensor], inputs: Tensor
) -> Tensor:
    kind = inputs.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else inputs.dtype
    product: Any = _Product.apply
    outputs: Tensor = product(inputs.to(dtype), partial(dequantise, module.weight, dtype))
    return outputs if module.bias is None else outputs + module.bias.to(dtype)


class _Product(torch.autograd.Function):
    """A product that dequantises again going backward, where autograd would keep the copy."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, matrix: Callable[[], Tensor]) -> Tensor:
        ctx.matrix = matrix
        return linear(inputs, matrix())

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor, None]:
        return gradient @ ctx.matrix().to(gradient.dtype), None
