"""Make the meta device, whose tensors have shapes and no values, stand in for a GPU on a mesh."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import transformers
from torch import Tensor

from callgrove.config import Mesh
from callgrove.models.adapter_files import root_of
from callgrove.models.loading import ModelSpec
from callgrove.models.metadata import allows_remote_code, load_architecture
from callgrove.models.model import auto_class
from callgrove.models.parallel.ranks import Ranks, local
from callgrove.models.tree.flex import fused_on_meta
from callgrove.util import private_apis

T = TypeVar("T")
META = torch.device("meta")
_AUTOCAST = ("linear", "matmul", "conv1d", "scaled_dot_product_attention")
"""The operations that a language model relies on autocast for."""


class _FakeRanks(Ranks):
    """One rank of a mesh, whose peers all answer as it does."""

    def gather(self, value: T) -> list[T]:
        return [value] * self.shape.size

    def gather_shares(self, value: T) -> list[T]:
        return [value]


class _Stream(torch.cpu.Stream):
    def record_event(self) -> Any:
        return torch.cpu.Event()


@contextmanager
def as_rank(shape: Mesh, rank: int) -> Iterator[Ranks | None]:
    """Make this process one rank of a fake process group, whose collectives move nothing."""
    _use_gpu_kernels()
    if not shape.in_use:
        yield None
        return
    store = private_apis.fake_store()
    # FSDP looks for a device's streams in `torch.DEVICE`.
    device_module = SimpleNamespace(
        Event=torch.cpu.Event,
        Stream=_Stream,
        current_stream=_Stream,
        stream=lambda _: nullcontext(),
        current_device=lambda: None,
        device_count=lambda: 1,
        is_initialized=lambda: True,
    )
    with ExitStack() as stack:
        vars(torch)["meta"] = device_module
        stack.callback(delattr, torch, "meta")
        stack.enter_context(private_apis.fsdp_accepting_meta())
        stack.enter_context(warnings.catch_warnings())
        # It warns of changing such a view in place, which the learner never does.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        # torch 2.11's pipeline asks the group for a backend of this device.
        devices = dist.Backend.backend_capability | {"fake": ["cpu", "meta"]}
        stack.enter_context(private_apis.patched(dist.Backend, "backend_capability", devices))
        dist.init_process_group("fake", world_size=shape.size, rank=rank, store=store)
        stack.callback(dist.destroy_process_group)
        yield _FakeRanks(shape.model_copy(update={"offload": False}), META)


@cache
def _use_gpu_kernels() -> torch.library.Library:
    """Give meta tensors autocast and fused attention, for as long as the result lives."""
    library = torch.library.Library("aten", "IMPL")
    for name in _AUTOCAST:
        operation = getattr(torch.ops.aten, name).default
        kernel = fused_on_meta if "attention" in name else operation.decompose
        library.impl(name, partial(_autocast, kernel), "AutogradMeta")
    return library


def _autocast(kernel: Any, *arguments: Any, **options: Any) -> Any:
    """Cast as the CPU's autocast flag says, since the meta device has none of its own."""

    def cast(value: Any) -> Any:
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        return value.to(torch.get_autocast_dtype("cpu")) if is_float else value

    if torch.is_autocast_enabled("cpu"):
        arguments = tuple(map(cast, arguments))
    return kernel(*arguments, **options)


def weightless(spec: ModelSpec) -> ModelSpec:
    """A spec that builds the model on the meta device. Callers allow for bits and offloading."""
    model = root_of(spec.config.model)
    config = spec.config.updated({"model": model, "lora.bits": 0, "mesh.offload": False})
    config = config.model_copy(update={"device": META.type, "offload_activations": False})
    functions = {
        **spec.functions,
        "load_model": partial(_from_config, model, spec.scalar),
        "optimizer": spec.functions.get("optimizer") or partial(_AdamW, bits=config.optim.bits),
    }
    return replace(spec, config=config, functions=functions, merged=None)


def _from_config(model: str, scalar: bool, _: str, *, dtype: torch.dtype, **options: Any) -> Any:
    architecture = load_architecture(model)
    if scalar:
        architecture.update({key: options[key] for key in ("num_labels", "tie_word_embeddings")})
    kind = transformers.AutoModelForSequenceClassification if scalar else auto_class(architecture)
    with META:
        return kind.from_config(architecture, dtype=dtype, trust_remote_code=allows_remote_code())


class _AdamW(torch.optim.Optimizer):
    """It allocates the state of the fused AdamW, which has no meta kernel."""

    def __init__(self, parameters: Iterable[tuple[str, Tensor]], bits: int) -> None:
        super().__init__(parameters, {"lr": 1.0})
        self._bits = bits

    def step(self, closure: Any = None) -> Any:
        for parameter in (p for group in self.param_groups for p in group["params"]):
            if parameter not in self.state:
                size = 2 * local(parameter).numel() * self._bits // 8
                self.state[parameter]["moments"] = torch.empty(size, dtype=torch.uint8, device=META)
