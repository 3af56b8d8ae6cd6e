"""A frozen base in 4 or 8 bits, by bitsandbytes. Only the weights are rounded, never the inputs."""

import json
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import linear

from callgrove.errors import InputError, missing_extra

_NOT_PLAIN = ("use_dora", "use_rslora", "alpha_pattern", "rank_pattern", "target_parameters")


def bitsandbytes(purpose: str) -> Any:
    # On import it asks for a CPU kernel that is never used here.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        import bitsandbytes
    except ImportError:
        raise missing_extra(purpose, "quant") from None
    return bitsandbytes


def quantising(bits: int, dtype: torch.dtype, device: torch.device, kept: list[str]) -> Any:
    """What makes `from_pretrained` round each matrix as it is read, except in `kept` modules."""
    bitsandbytes(f"A base in {bits} bits")
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=bits == 4,
        load_in_8bit=bits == 8,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=False,  # It would save 0.4 bits, and slow each product.
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=kept,
    )
    return {"quantization_config": settings, "device_map": {"": device}}


def keep_inputs_exact(network: Any) -> None:
    """bitsandbytes' shortcuts would make a token's score depend on its batch, or lose gradients."""
    library = bitsandbytes("A quantised base")
    for module in network.modules():
        if isinstance(module, library.nn.Linear8bitLt):
            module.forward = partial(_linear, module, _from_8_bits)
        # On a CPU its own forward may repack the weights, for inference alone.
        elif isinstance(module, library.nn.Linear4bit) and module.weight.is_cpu:
            module.forward = partial(_linear, module, _from_4_bits)


def add_frozen_adapter(network: Any, adapter: str) -> None:
    """Beside the base and not merged into it, since rounding again would undo what it learned."""
    settings = json.loads((Path(adapter) / "adapter_config.json").read_bytes())
    if settings["peft_type"] != "LORA" or any(map(settings.get, _NOT_PLAIN)):
        raise InputError(
            f"{adapter} is not a plain LoRA adapter, so it cannot lie on a quantised base. Merge "
            f"it first: callgrove export {adapter} --format hf --out FOLDER."
        )
    stored = load_file(Path(adapter) / "adapter_model.safetensors", str(network.device))
    tensors = {name.removeprefix("base_model.model."): value for name, value in stored.items()}
    for name, value in tensors.items():
        if name.endswith(".lora_A.weight"):
            up = tensors[name.replace(".lora_A.", ".lora_B.")] * settings["lora_alpha"] / len(value)
            module = network.get_submodule(name.removesuffix(".lora_A.weight"))
            module.register_forward_hook(partial(_with_low_rank, value.float(), up.float()))
        elif not name.endswith(".lora_B.weight"):  # Such as a reward model's head.
            network.get_parameter(name).data.copy_(value)


def _with_low_rank(down: Tensor, up: Tensor, module: Any, inputs: Any, outputs: Tensor) -> Tensor:
    return outputs + linear(linear(inputs[0].float(), down), up).to(outputs.dtype)


def _from_8_bits(weight: Any, dtype: torch.dtype) -> Tensor:
    matrix: Tensor = weight.data.float().mul_(weight.SCB[:, None] / 127).to(dtype)
    return matrix


def _from_4_bits(weight: Any, dtype: torch.dtype) -> Tensor:
    state = weight.quant_state
    layout = state.blocksize, state.quant_type, state.shape, dtype
    matrix: Tensor = torch.ops.bitsandbytes.dequantize_4bit(weight.data, state.absmax, *layout)
    return matrix


def _linear(module: Any, widen: Callable[[Any, torch.dtype], Tensor], inputs: Tensor) -> Tensor:
    kind = inputs.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else inputs.dtype
    product: Any = _Product.apply if torch.is_grad_enabled() else _multiply
    outputs: Tensor = product(inputs.to(dtype), partial(widen, module.weight, dtype))
    return outputs if module.bias is None else outputs + module.bias.to(dtype)


def _multiply(inputs: Tensor, matrix: Callable[[], Tensor]) -> Tensor:
    return linear(inputs, matrix())


class _Product(torch.autograd.Function):
    """It widens the matrix again going backward, where autograd would have kept the wide copy."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, matrix: Callable[[], Tensor]) -> Tensor:
        ctx.matrix = matrix
        return _multiply(inputs, matrix)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor, None]:
        return gradient @ ctx.matrix().to(gradient.dtype), None
