"""Choose the device and the precision."""

import os
from pathlib import Path

import torch

from callgrove.errors import InputError
from callgrove.util.containers import cpu_quota


def pick_device(wanted: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    present["cpu"] = present["meta"] = True  # A rehearsal asks for the latter.
    if wanted == "auto":
        return torch.device(next(name for name, found in present.items() if found))
    if not present[wanted]:
        raise InputError(
            f"device={wanted}, but torch {torch.__version__} finds no such device here. "
            "Leave `device` out to use the best one there is."
        )
    return torch.device(wanted)


def keep_to_cpu_quota() -> None:
    """For a torch that was imported first. Threads beyond a container's quota stall the rest."""
    quota = None if "OMP_NUM_THREADS" in os.environ else cpu_quota()
    if quota and quota < torch.get_num_threads():
        torch.set_num_threads(quota)


def pick_dtype(wanted: str, device: torch.device) -> torch.dtype:
    """The type that matrix products run in. Trained weights are always kept in fp32."""
    fast = wanted == "bf16" or (wanted == "auto" and _has_fast_bf16(device))
    return torch.bfloat16 if fast else torch.float32


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    cpu = Path("/proc/cpuinfo")
    # Without these instructions bf16 is emulated, and many times slower than fp32.
    return cpu.exists() and not {"amx_bf16", "avx512_bf16"}.isdisjoint(cpu.read_text().split())
