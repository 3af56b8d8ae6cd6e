"""Send weights from the learner's first rank straight to one sampler, by broadcast."""

import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from callgrove.models import nccl
from callgrove.models.model import Model
from callgrove.models.saving import as_published, weights_of
from callgrove.models.shards import by_layer, whole

Manifest = list[tuple[str, str, list[int]]]
"""The name, type and shape of each tensor, in the order that they are sent."""
Backend = Literal["gloo", "nccl", "vllm"]
"""vLLM's is NCCL too, but not through `torch.distributed`."""
_TIMEOUT = timedelta(seconds=120)


@dataclass(frozen=True)
class Link:
    """What the receiving side needs in order to join. The sender is rank 0."""

    backend: Backend
    size: int
    host: str
    port: int
    nccl_id: bytes = b""

    @property
    def name(self) -> str:
        return f"callgrove_{self.port}"


def open_store(host: str) -> Any:
    """A place for ranks to meet. Left to itself, torch would listen on every interface."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family, backlog=1024)
    port, descriptor = listener.getsockname()[1], listener.detach()
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor
    )


class LinkEnd:
    def __init__(self, link: Link, rank: int, device: torch.device, store: Any = None) -> None:
        self.link, self._rank, self._store = link, rank, store
        self.device = torch.device("cpu") if link.backend == "gloo" else device
        self._broadcast: Callable[[Tensor], object] | None = None

    @classmethod
    def open(cls, backend: Backend, receivers: int, host: str, device: torch.device) -> "LinkEnd":
        store, nccl_id = open_store(host), nccl.unique_id() if backend == "vllm" else b""
        return cls(Link(backend, receivers + 1, host, store.port, nccl_id), 0, device, store)

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Send the tensor, or fill it. The first call waits for the other side to join."""
        self._broadcast = self._broadcast or self._join()
        self._broadcast(tensor := tensor.to(self.device).contiguous())
        return tensor

    def _join(self) -> Callable[[Tensor], object]:
        link = self.link
        if link.backend == "vllm":
            return nccl.Communicator(link.nccl_id, link.size, self.device).broadcast
        store = self._store or dist.TCPStore(link.host, link.port, timeout=_TIMEOUT)
        store.set_timeout(_TIMEOUT)
        # The prefixes that SGLang's side gets, from itself and from torch.
        for prefix in (link.name, f"{link.name}/", f"{self.device.type}/"):
            store = dist.PrefixStore(prefix, store)
        kind: Any = dist.ProcessGroupGloo if link.backend == "gloo" else dist.ProcessGroupNCCL
        group = kind(store, self._rank, link.size, _TIMEOUT)
        return lambda tensor: group.broadcast(tensor, 0).wait()


def outgoing(model: Model, *, published: bool, meta: bool = False) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors, a layer at a time. Every rank must go through them, unless they are `meta`."""
    for layer in by_layer(weights_of(model)):
        if meta:
            layer = {
                n: torch.empty(t.shape, dtype=t.dtype, device="meta") for n, t in layer.items()
            }
        device = torch.device("meta") if meta else model.device
        layer = {
            name: whole(tensor, device, model.sampling_dtype) for name, tensor in layer.items()
        }
        yield from (as_published(model, layer) if published else layer).items()


def manifest_of(model: Model, *, published: bool) -> Manifest:
    tensors = outgoing(model, published=published, meta=True)
    return [(name, str(t.dtype).removeprefix("torch."), list(t.shape)) for name, t in tensors]
