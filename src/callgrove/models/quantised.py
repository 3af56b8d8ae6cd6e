"""A frozen base in 4 or 8 bits, by bitsandbytes. Only the weights are rounded, never the inputs."""

import json
import logging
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
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=kept,
    )
    return {"quantization_config": settings, "device_map": {"": device}}


def keep_inputs_exact(network: Any) -> None:
    """bitsandbytes' shortcuts would make a token's score depend on its batch, or lose gradients."""
    layers = bitsandbytes("A quantised base").nn
    for module in network.modules():
        if isinstance(module, layers.Linear4bit):
            module.support_avx512bf16_for_cpu = False  # It repacks weights, for inference alone.
        elif isinstance(module, layers.Linear8bitLt):
            module.forward = partial(_linear_in_8_bits, module)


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


def _linear_in_8_bits(module: Any, inputs: Tensor) -> Tensor:
    kind = inputs.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else inputs.dtype
    steps = (module.weight.SCB / 127).to(dtype)
    outputs: Tensor = _Widened.apply(inputs.to(dtype), module.weight.data) * steps
    return outputs if module.bias is None else outputs + module.bias.to(dtype)


class _Widened(torch.autograd.Function):
    """A product with integer weights. Autograd itself would keep their floating-point copy."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, codes: Tensor) -> Tensor:
        ctx.codes = codes
        return linear(inputs, codes.to(inputs.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient @ ctx.codes.to(gradient.dtype), None
