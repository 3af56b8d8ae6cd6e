"""Sharded tensors to whole ones in safetensors files, and back onto any mesh.

Tensors are gathered one at a time, and the ranks take turns to keep and write a file of them.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from callgrove.models.ranks import Ranks, gathered

Tensors = dict[str, Tensor]
BYTES_PER_FILE = 2 * 2**30


def whole(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Every rank that holds a part must call this. `dtype` is for matrices alone."""
    is_matrix = tensor.ndim > 1 and tensor.is_floating_point()
    return gathered(tensor.detach().to(device, dtype if dtype and is_matrix else tensor.dtype))


def part_for(parameter: Any, source: Any) -> Tensor:
    """The part of a whole tensor, or of one in a file, that matches a parameter's on this rank."""
    if not hasattr(parameter, "placements"):
        part: Tensor = source[...].to(parameter.device)
        return part
    from torch.distributed.tensor import DTensor
    from transformers.distributed.sharding_utils import DtensorShardOperation

    part = DtensorShardOperation(parameter).shard_tensor(source).contiguous()
    layout = {"shape": parameter.shape, "stride": parameter.stride()}
    return DTensor.from_local(part, parameter.device_mesh, parameter.placements, **layout).to(
        parameter.device
    )


def by_layer(tensors: Mapping[str, Tensor]) -> Iterator[Tensors]:
    """A layer stays together, since its published layout may join or split its tensors."""
    for _, names in groupby(tensors, lambda name: re.sub(r"(\.\d+\.).*", r"\1", name)):
        yield {name: tensors[name] for name in names}


def write_shards(
    tensors: Mapping[str, Tensor],
    stem: Path,
    ranks: Ranks | None,
    convert: Callable[[Tensors], Tensors] = lambda tensors: tensors,
    dtype: torch.dtype | None = None,
    **metadata: Any,
) -> None:
    """Write `STEM-*.safetensors` and their index, as transformers lays out a large model."""
    stage, place, writers = (ranks.stage, ranks.in_stage, ranks.per_stage) if ranks else (0, 0, 1)
    stem.parent.mkdir(parents=True, exist_ok=True)
    index: dict[str, str] = {}
    for number, members in enumerate(_by_file(tensors)):
        kept: Tensors = {}
        for name, tensor in members.items():
            full = whole(tensor, ranks.device if ranks else tensor.device, dtype)
            if number % writers == place:
                kept[name] = full.cpu()
        if kept:
            file = stem.with_name(f"{stem.name}-{stage:02d}-{number:05d}.safetensors")
            kept = {name: tensor.contiguous() for name, tensor in convert(kept).items()}
            save_file(kept, file, {"format": "pt"})
            index |= dict.fromkeys(kept, file.name)
    parts = ranks.gather(index) if ranks else [index]
    if stage == place == 0:
        files = {name: file for part in parts for name, file in part.items()}
        _index_file(stem).write_text(json.dumps({"metadata": metadata, "weight_map": files}))


def read_index(stem: Path) -> tuple[dict[str, str], dict[str, Any]]:
    """The file that holds each tensor, and the metadata."""
    index = json.loads(_index_file(stem).read_bytes())
    return index["weight_map"], index["metadata"]


def read_like(parameter: Tensor, file: Path, name: str) -> Tensor:
    """A stored tensor: sharded like the parameter if it has its shape, or else whole."""
    with safe_open(file, "pt") as stored:
        if (source := stored.get_slice(name)).get_shape() == list(parameter.shape):
            return part_for(parameter, source).clone()
        tensor: Tensor = stored.get_tensor(name).clone()
        return tensor


def _index_file(stem: Path) -> Path:
    return stem.with_name(f"{stem.name}.safetensors.index.json")


def _by_file(tensors: Mapping[str, Tensor]) -> Iterator[Tensors]:
    members: Tensors = {}
    size = 0
    for layer in by_layer(tensors):
        added = sum(tensor.numel() * tensor.element_size() for tensor in layer.values())
        if members and size + added > BYTES_PER_FILE:
            yield members
            members, size = {}, 0
        members |= layer
        size += added
    yield members
