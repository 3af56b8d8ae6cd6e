"""Refuse a model that cannot fit, before the system kills the process for trying."""

import os
from typing import Any

import psutil
import torch

from callgrove.errors import InputError
from callgrove.models.model import auto_class
from callgrove.models.ranks import Ranks


def count_parameters(architecture: Any) -> int:
    try:
        with torch.device("meta"):
            network = auto_class(architecture).from_config(architecture, trust_remote_code=False)
    except ValueError:
        return 0  # Not a causal language model, which loading will explain.
    return int(network.num_parameters())


def check_fits(
    architecture: Any, device: torch.device, dtype: torch.dtype, *, full: bool, ranks: Ranks | None
) -> None:
    """Counts only what is certain: the weights and, in `full` training, gradients and AdamW."""
    parameters = count_parameters(architecture)
    needed = parameters * (16 if full else dtype.itemsize)
    if ranks:
        device = torch.device("cpu") if ranks.shape.offload else device
        needed = needed * ranks.shape.replicate // ranks.shape.size
        if device.type == "cpu":  # The ranks on a machine share its memory.
            needed *= int(os.environ.get("CALLGROVE_LOCAL_PEERS", 1))
    if needed > (present := _total_memory(device)):
        fix = "Set lora.rank=16, which needs a quarter of that or less, use" if full else "Use"
        raise InputError(
            f"A model of {parameters / 1e9:.1f}B parameters needs at least {needed / 1e9:.0f} GB "
            f"for this, and the {device.type} has {present / 1e9:.0f} GB. {fix} a smaller model, "
            "or spread it over more devices with mesh.shard."
        )


def _total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(psutil.virtual_memory().total)
