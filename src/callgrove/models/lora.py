"""Add LoRA layers to a network. On a mesh they are small enough to be whole on every data rank."""

import zlib
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn.functional import linear

from callgrove.config import Config
from callgrove.errors import InputError, suggest
from callgrove.models.adapter_files import ADAPTER_FILE, stored_name
from callgrove.models.model import MEDIA_PARTS
from callgrove.models.parallel.ranks import Ranks
from callgrove.models.parallel.shards import laid_out_like, part_for
from callgrove.models.quantised import import_bitsandbytes
from callgrove.models.revisions import split_revision
from callgrove.models.scalar_head import HEAD

_FUSED_OUTPUTS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
"""peft refuses to adapt these models' `out_proj`, which Mamba's own kernel would not call."""


def add_lora(network: Any, config: Config, checkpoint: Path | None, ranks: Ranks | None) -> Any:
    """Add LoRA layers to the network in place, and return peft's wrapper around it."""
    import_bitsandbytes()
    from peft import LoraConfig, get_peft_model

    _check_targets(network, config.lora.targets or [])
    network.name_or_path, revision = split_revision(config.model)  # peft stores the two.
    scalar = hasattr(network, HEAD)
    unadapted = [rf"model\.{part}\..*" for part in MEDIA_PARTS if hasattr(network.base_model, part)]
    if network.config.model_type in _FUSED_OUTPUTS:
        unadapted.append(r".*\.out_proj")
    if scalar:
        unadapted.append(HEAD)
    settings = LoraConfig(
        revision=revision,
        r=config.lora.rank,
        lora_alpha=config.lora.alpha,
        target_modules=config.lora.targets or "all-linear",
        exclude_modules="|".join(unadapted) or None,
        # As SEQ_CLS, peft would train a copy of the head. That is only how it is saved.
        task_type=None if scalar else "CAUSAL_LM",
    )
    with torch.random.fork_rng(devices=[]):
        try:
            adapter = get_peft_model(network, settings)
        except ValueError as error:
            raise InputError(f"lora.targets does not fit this model: {error}") from None
    if ranks and adapter.active_peft_config.target_parameters:
        raise InputError(
            "LoRA cannot adapt fused experts on a mesh. Name the attention layers, as in "
            "lora.targets=[q_proj,k_proj,v_proj,o_proj]."
        )
    if scalar:
        network.get_submodule(HEAD).requires_grad_()
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            _initialise(name, parameter, config.seed, checkpoint)
    for name, module in network.named_modules():
        if ranks and name.endswith(("lora_A", "lora_B")):  # The base may be offloaded.
            module.to(ranks.device)
    return adapter


def speed_up_adapters(network: Any) -> None:
    """For plain LoRA layers, trained or loaded, so that both round alike."""
    for layer in network.modules():
        if f"{type(layer).__module__}.{type(layer).__name__}" == "peft.tuners.lora.layer.Linear":
            is_plain = list(layer.lora_B) == ["default"] and layer.lora_B["default"].bias is None
            if is_plain and not layer.lora_variant:
                layer.forward = partial(_forward, layer)


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    """peft's forward, with one pass over the outputs where it makes three."""
    outputs: Tensor = layer.base_layer(inputs)
    if layer.disable_adapters:
        return outputs
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    # Under autocast, a copy of the inputs in fp32 would only be rounded again.
    low = linear(inputs.flatten(0, -2), down.to(inputs.dtype))
    added = torch.addmm(outputs.flatten(0, -2), low, up.T, alpha=layer.scaling["default"])
    return added.view_as(outputs).to(outputs.dtype)


def share_base(network: Any, adapted: Any) -> None:
    """Make a network without adapters share its weights with the frozen base of `adapted`."""
    frozen = {name.replace(".base_layer", ""): p for name, p in adapted.named_parameters()}
    for name, parameter in network.named_parameters():
        parameter.data = frozen[name].data


@torch.no_grad()
def _initialise(name: str, parameter: Any, seed: int, checkpoint: Path | None) -> None:
    if checkpoint:
        with safe_open(checkpoint / ADAPTER_FILE, "pt") as stored:
            parameter.copy_(laid_out_like(parameter, stored.get_slice(stored_name(name))))
    elif ".lora_A." in name:
        # peft's own distribution, seeded by name so that it is the same on any mesh.
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}/{name}".encode()))
        bound = parameter.shape[-1] ** -0.5
        values = torch.empty(parameter.shape).uniform_(-bound, bound, generator=generator)
        parameter.copy_(part_for(parameter, values))


def _check_targets(network: Any, targets: list[str]) -> None:
    # The head often shares its weights with the embeddings, and merging would change both.
    head = getattr(network, HEAD, None) or network.get_output_embeddings()
    ends = (network.get_input_embeddings(), head)
    names = [name for name, m in network.named_modules() if m not in ends and hasattr(m, "weight")]
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            hint = suggest(target, {name.rpartition(".")[2] for name in names})
            raise InputError(f"lora.targets: {target!r} is no layer that LoRA can adapt. {hint}")
