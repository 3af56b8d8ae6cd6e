"""Refuse a model that cannot fit, before the system kills the process for trying."""

from typing import Any

import psutil
import torch

from callgrove.errors import InputError
from callgrove.models.model import auto_class


def check_fits(architecture: Any, device: torch.device, dtype: torch.dtype, *, full: bool) -> None:
    """Counts only what is certain: the weights and, in `full` training, gradients and AdamW."""
    try:
        with torch.device("meta"):
            network = auto_class(architecture).from_config(architecture, trust_remote_code=False)
    except ValueError:
        return  # Not a causal language model, which loading will explain.
    parameters = network.num_parameters()
    needed, present = parameters * (16 if full else dtype.itemsize), _total_memory(device)
    if needed > present:
        fix = "Set lora.rank=16, which needs a quarter of that or less, or use" if full else "Use"
        raise InputError(
            f"A model of {parameters / 1e9:.1f}B parameters needs at least {needed / 1e9:.0f} GB "
            f"for this, and the {device.type} has {present / 1e9:.0f} GB. {fix} a smaller model."
        )


def _total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(psutil.virtual_memory().total)
