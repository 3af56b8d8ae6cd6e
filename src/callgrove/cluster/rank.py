"""What one of the learner's workers holds: its part of the model, and its links to samplers."""

import logging
from collections.abc import Sequence
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from callgrove.learning.learner import TorchLearner
from callgrove.models import links
from callgrove.models.devices import pick_dtype
from callgrove.models.free_memory import memory_of
from callgrove.models.heap import heap
from callgrove.models.loading import Blueprint
from callgrove.models.memory import local_peers
from callgrove.models.ranks import Ranks
from callgrove.models.saving import save_for_sampling

_log = logging.getLogger(__name__)

_ranks = cache(Ranks)  # Each has process groups, whose threads never end.


class Rank:
    def __init__(self, background: object, device: str) -> None:
        self._device = torch.device("cuda:0" if device == "cuda" else "cpu")  # It sees one GPU.
        self._store: Any = None
        self._links: dict[tuple[int, int], links.LinkEnd] = {}
        self._first = True
        # It warns of each whole tensor that is gathered over two axes.
        logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)

    def has_fast_bf16(self) -> bool:
        return pick_dtype("auto", self._device) == torch.bfloat16

    def free_memory(self) -> int:
        return memory_of(self._device).free // local_peers(self._device)

    def listen(self, host: str) -> int:
        self._store = links.open_store(host)
        return int(self._store.port)

    def join(self, host: str, port: int, rank: int, size: int, seconds: float) -> None:
        # Later than the controller's deadline, whose message says more.
        timeout, cuda = timedelta(seconds=seconds + 60), self._device.type == "cuda"
        if cuda:
            torch.cuda.set_device(self._device)
        store = self._store or dist.TCPStore(host, port, timeout=timeout)
        backend = "cpu:gloo,cuda:nccl" if cuda else "gloo"
        dist.init_process_group(backend, timeout=timeout, world_size=size, rank=rank, store=store)
        self._first = rank == 0

    def load(self, blueprint: Blueprint, checkpoint: Path | None, trainable: bool) -> Any:
        mesh = blueprint.config.mesh
        ranks = _ranks(mesh, self._device) if mesh.in_use else None
        load = partial(TorchLearner.load, ranks=ranks)
        self._learners = [load(blueprint, trainable=trainable, checkpoint=checkpoint)]
        self._model = self._learners[0].model
        return self._model.facts

    def load_beside(self, blueprint: Blueprint, checkpoint: Path | None) -> Any:
        """One more trained model, on the same mesh."""
        load = partial(TorchLearner.load, ranks=self._model.ranks)
        self._learners.append(load(blueprint, trainable=True, checkpoint=checkpoint))
        return self._learners[-1].model.facts

    def learn(self, which: int, method: str, arguments: Sequence[Any], options: Any) -> Any:
        """One of a learner's calls: its result, from the first rank alone, and the version."""
        learner = self._learners[which]
        result = getattr(learner, method)(*arguments, **options)
        return result if self._first else None, learner.version

    def release(self) -> None:
        """Give back what the allocators keep, for the samplers."""
        torch.cuda.empty_cache()
        heap.trim()

    def export(self, which: int, folder: Path) -> None:
        save_for_sampling(self._learners[which].model, folder)

    def manifest(self, which: int, published: bool) -> links.Manifest:
        return links.manifest_of(self._learners[which].model, published=published)

    def open_link(
        self, which: int, sampler: int, backend: links.Backend, size: int, host: str
    ) -> links.Link:
        self._links[which, sampler] = links.LinkEnd.open(backend, size, host, self._device)
        return self._links[which, sampler].link

    def send(self, which: int, samplers: Sequence[int], published: bool) -> None:
        """A sampler that fails is left out, and reports that itself."""
        ends = {sampler: self._links[which, sampler] for sampler in samplers if self._first}
        for _, tensor in links.outgoing(self._learners[which].model, published=published):
            for sampler, end in list(ends.items()):
                try:
                    tensor = end.broadcast(tensor)
                except RuntimeError as error:
                    _log.warning("Sending weights to sampler %d failed: %s", sampler, error)
                    del ends[sampler], self._links[which, sampler]
