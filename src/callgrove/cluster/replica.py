"""The built-in sampler in a worker of its own, with its own copy of the weights."""

import asyncio
import gc
from concurrent.futures import Executor
from pathlib import Path

import torch

from callgrove.cluster.role import Role
from callgrove.cluster.transfer.buckets import Manifest
from callgrove.cluster.transfer.links import Link, Receiver
from callgrove.engine.sampling.sampler import BuiltinSampler
from callgrove.models.loading import ModelSpec, load_model
from callgrove.models.memory.budgets import budgets
from callgrove.models.memory.free_memory import memory_of
from callgrove.models.memory.heap import heap
from callgrove.models.saving import weights_of
from callgrove.protocols import Completion, Request


class BuiltinReplica:
    """Its plain methods run on the thread that decodes, so weights change between two tokens."""

    def __init__(self, executor: Executor, spec: ModelSpec, role: Role, index: int) -> None:
        self._spec, self._lora = spec, role.training and spec.config.lora.rank > 0
        self._model = load_model(spec, trainable=self._lora)
        self._device = self._model.device
        cache = spec.config.sampling.cache_tokens or self._fitting_cache()
        self._sampler = BuiltinSampler(self._model, cache, executor)
        self._receiver: Receiver | None = None
        self._bursts: dict[int, asyncio.Barrier] = {}

    async def generate(self, request: Request, burst: int, burst_size: int) -> Completion:
        await self._bursts.setdefault(burst, asyncio.Barrier(burst_size)).wait()
        self._bursts.pop(burst, None)
        return await self._sampler.generate(request)

    @torch.no_grad()
    def receive(self, link: Link, manifest: Manifest, version: int) -> None:
        self._receiver = self._receiver or Receiver(link, self._device)
        own = weights_of(self._model)
        for name, tensor in self._receiver.tensors(manifest):
            own[name].copy_(tensor)
        self._sampler.publish(version)

    def load(self, folder: Path, version: int) -> None:
        self._sampler.release()
        vars(self._model).update(network=None, adapter=None, images=None)
        gc.collect()  # Two copies may not fit, and its layers refer to themselves.
        loaded = load_model(self._spec, trainable=self._lora, checkpoint=folder)
        vars(self._model).update(vars(loaded))
        self._sampler.publish(version)

    def release(self) -> None:
        self._sampler.release()
        heap.trim()

    def sleep(self) -> None:
        self._sampler.sleep()
        self._model.network.to("cpu")
        torch.cuda.empty_cache()

    def wake(self) -> None:
        self._model.network.to(self._device)

    def _fitting_cache(self) -> int:
        model, device = self._model, self._device
        free = memory_of(device).free
        _, cache = budgets(model.network.config, free, device.type, model.dtype, recompute=True)
        return cache
