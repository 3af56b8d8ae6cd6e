"""Make the optimiser, and store its state by parameter name, so that any mesh can read it."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from callgrove.config import Optim
from callgrove.errors import CallgroveError, InputError, describe
from callgrove.models.model import Model
from callgrove.models.quantised import bitsandbytes
from callgrove.models.shards import read_index, read_like, write_shards

_STEM = "optimizer"


def make_optimizer(model: Model, optim: Optim, own: Callable[..., Any] | None) -> Optimizer:
    named = list(model.trained.items())
    optimizer: Optimizer
    if own is None and optim.bits == 8:
        optimizer = _adamw_in_8_bits(model, optim)
    elif own is None:
        optimizer = torch.optim.AdamW(
            named, betas=optim.betas, weight_decay=optim.weight_decay, fused=True
        )
    else:
        try:
            optimizer = own(named)
        except Exception as error:
            raise InputError(f"The optimizer raised {describe(error)}") from error
        if not isinstance(optimizer, Optimizer):
            raise InputError("The optimizer function must give a torch.optim.Optimizer.")
    first = optimizer.param_groups[0]["lr"]
    groups = []
    for group in optimizer.param_groups:
        # One kernel cannot step tensors that lie on different meshes.
        by_mesh = defaultdict(list)
        for parameter in group["params"]:
            by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
        group.pop("param_names", None)
        scale = group["lr"] / first if first else 1.0
        groups += [group | {"params": same, "lr_scale": scale} for same in by_mesh.values()]
    optimizer.param_groups = groups
    return optimizer


def _adamw_in_8_bits(model: Model, optim: Optim) -> Optimizer:
    library = bitsandbytes("optim.bits=8").optim
    optimizer: Optimizer = library.AdamW8bit(
        model.trained.values(), betas=optim.betas, weight_decay=optim.weight_decay
    )
    return optimizer


def set_rate(optimizer: Optimizer, lr: float) -> None:
    """The first group's. The others keep their ratio to it."""
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_scale"]


def step(optimizer: Optimizer) -> None:
    try:
        optimizer.step()
    except torch.OutOfMemoryError:  # Some weights may have moved, so nothing is saved.
        raise CallgroveError(
            "The GPU ran out of memory for the optimiser's state. Set optim.bits=8 or lora.rank=16."
        ) from None


def save_state(optimizer: Optimizer, model: Model, folder: Path, version: int) -> None:
    state = {
        # bitsandbytes' parameters share their tables of codes, which safetensors refuses.
        f"{name}/{key}": value.clone() if key.startswith("qmap") else value
        for name, parameter in model.trained.items()
        if name not in model.borrowed
        for key, value in optimizer.state.get(parameter, {}).items()
    }
    tensors = {key: value for key, value in state.items() if torch.is_tensor(value)}
    own = {key: value for key, value in state.items() if key not in tensors}
    if odd := [key for key, value in own.items() if not isinstance(value, int | float | None)]:
        raise InputError(f"The optimizer's {odd[0]} is no tensor or number, and cannot be saved.")
    parts = model.ranks.gather(own) if model.ranks else [own]
    numbers = {key: value for part in parts for key, value in part.items()}
    write_shards(tensors, folder / _STEM, model.ranks, version=version, numbers=numbers)


def load_state(optimizer: Optimizer, model: Model, folder: Path) -> int:
    """Gives the version of the weights."""
    files, metadata = read_index(folder / _STEM)
    parameters = model.trained
    state: dict[Any, dict[str, Any]] = defaultdict(dict)
    for stored in (*files, *metadata["numbers"]):
        name, _, key = stored.partition("/")
        if (parameter := parameters.get(name)) is not None:
            state[parameter][key] = (
                read_like(parameter, folder / files[stored], stored)
                if stored in files
                else metadata["numbers"][stored]
            )
    order = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    numbered = {number: state[p] for number, p in enumerate(order) if p in state}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": numbered})
    return int(metadata["version"])
