"""A Llama, Mistral or Qwen network as a GGUF file, and that file's weights read back."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from callgrove.errors import InputError
from callgrove.exporting.gguf_vocabulary import add_vocabulary

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_TYPES = gguf.GGMLQuantizationType


def check_writable(config: Any) -> None:
    def refuse(what: str) -> InputError:
        return InputError(
            f"callgrove cannot write {what} to GGUF. Export with --format hf, and convert that "
            "with llama.cpp's convert_hf_to_gguf.py."
        )

    if config.model_type not in _ARCHITECTURES:
        raise refuse(f"the architecture {config.model_type} (only {', '.join(_ARCHITECTURES)})")
    if (kind := config.rope_parameters.get("rope_type", "default")) not in ("default", "llama3"):
        raise refuse(f"{kind} position scaling")
    if config.hidden_act != "silu":
        raise refuse(f"the activation {config.hidden_act}")


def write_gguf(
    file: Path, network: Any, tokenizer: Any, stop_ids: Collection[int], dtype: str, name: str
) -> None:
    """`dtype` is f16 or q8_0."""
    config = network.config
    writer = gguf.GGUFWriter(file, _ARCHITECTURES[config.model_type])
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{dtype.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, network)
    add_vocabulary(writer, tokenizer, config.vocab_size, stop_ids)
    for stored, parameter, heads in _named(network):
        values = _paired(parameter.detach(), heads).numpy()
        fitting = _TYPES[dtype.upper()] if values.shape[-1] % 32 == 0 else _TYPES.F16
        kind = fitting if values.ndim > 1 else _TYPES.F32
        writer.add_tensor(stored, gguf.quantize(values, kind), raw_dtype=kind)
    if config.rope_parameters.get("rope_type") == "llama3":
        writer.add_tensor("rope_freqs.weight", _slowing(network))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@torch.no_grad()
def read_into(network: Any, file: Path) -> None:
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    for stored, parameter, heads in _named(network):
        tensor = tensors[stored]
        values = torch.from_numpy(np.array(gguf.dequantize(tensor.data, tensor.tensor_type)))
        order = _paired(torch.arange(len(parameter)), heads)
        parameter[order] = values.view(parameter.shape)


def _named(network: Any) -> Iterator[tuple[str, Tensor, int]]:
    """Each parameter's name in GGUF, and the number of heads whose rows are to be paired."""
    config, kind = network.config, _ARCHITECTURES[network.config.model_type]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, parameter in network.named_parameters():
        if (stored := names.get_name(name, (".weight", ".bias"))) is None:
            raise InputError(f"GGUF has no place for {name}. Export with --format hf.")
        yield stored, parameter, heads.get(name.split(".")[-2], 0) * (kind == "llama")


def _paired(rows: Tensor, heads: int) -> Tensor:
    """transformers rotates a head's halves against each other; llama.cpp's Llama, neighbours."""
    return rows.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2) if heads else rows


def _add_shape(writer: Any, network: Any) -> None:
    config, head = network.config, network.model.layers[0].self_attn.head_dim
    # llama.cpp gives these models no sliding window, so they agree only within it.
    window = getattr(config, "sliding_window", None) or config.max_position_embeddings
    writer.add_context_length(min(window, config.max_position_embeddings))
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_dimension_count(head)
    writer.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _slowing(network: Any) -> Any:
    """By how much Llama 3 divides each rotary frequency."""
    used = network.model.rotary_emb.inv_freq
    plain = network.config.rope_parameters["rope_theta"] ** -(torch.arange(len(used)) / len(used))
    return (plain / used).float().numpy()
