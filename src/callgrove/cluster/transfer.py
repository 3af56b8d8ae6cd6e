"""The two ways that the learner's weights reach the samplers: directly, or through a folder."""

import shutil
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from callgrove.cluster.learners import RankGroup
from callgrove.cluster.workers import Worker
from callgrove.config import Config
from callgrove.errors import InputError
from callgrove.models.links import Backend, Link


class Transfer(Protocol):
    def deliver(self, samplers: Mapping[int, Worker], version: int) -> list[Future[Any]]:
        """Each sampler's call, which ends when it has the weights."""


def choose_transfer(
    config: Config, ranks: RankGroup, which: int, scratch: Path, shared: bool
) -> Transfer:
    """For one of the ranks' models, in the order of their loading."""
    if not goes_direct(config, shared):
        return ByDisk(ranks, which, scratch, config.staleness + 2)
    backend: Backend = "vllm" if config.sampler.engine == "vllm" else "nccl"
    on_host = shared or config.device == "cpu"
    return Direct(ranks, which, "gloo" if on_host else backend, config)


def goes_direct(config: Config, shared: bool) -> bool:
    sampler, server = config.sampler, config.sampler.engine != "builtin"
    obstacles = {
        "no one rank of a pipeline has every layer": config.mesh.pipeline > 1,
        "a server takes a LoRA adapter as a folder": server and config.lora.rank > 0,
        "NCCL cannot join two processes on one GPU (set sampler.gpus)": server and shared,
        "vLLM takes weights directly only on CUDA": sampler.engine == "vllm"
        and config.device == "cpu",
    }
    obstacle = next((reason for reason, applies in obstacles.items() if applies), None)
    if sampler.transfer == "direct" and obstacle:
        raise InputError(f"sampler.transfer=direct cannot work, since {obstacle}. Leave it out.")
    if sampler.transfer != "auto":
        return sampler.transfer == "direct"
    # A server that was running already may not have been started for it.
    return not (obstacle or sampler.url or (server and config.device == "cpu"))


class Direct:
    """One link for each sampler, so that one can die and be replaced without the others."""

    def __init__(self, ranks: RankGroup, which: int, backend: Backend, config: Config) -> None:
        self._which = which
        self._ranks, self._backend, self._size = ranks, backend, config.sampler.tensor
        self._published = config.sampler.engine != "builtin"
        self._manifest = ranks.first("manifest", which, self._published)
        self._links: WeakKeyDictionary[Worker, Link] = WeakKeyDictionary()

    def deliver(self, samplers: Mapping[int, Worker], version: int) -> list[Future[Any]]:
        ranks, calls = self._ranks, []
        for index, worker in samplers.items():
            if worker not in self._links:
                place = self._which, index, self._backend, self._size, ranks.workers[0].host
                self._links[worker] = ranks.first("open_link", *place)
            calls.append(worker.call("receive", self._links[worker], self._manifest, version))
        # gloo notices a peer that has failed, and goes on without it. NCCL would wait.
        needed = {} if self._backend == "gloo" else dict(zip(samplers.values(), calls, strict=True))
        ranks.all_with(
            needed, "send", self._which, list(samplers), self._published, doing="sending weights"
        )
        return calls


class ByDisk:
    def __init__(self, ranks: RankGroup, which: int, scratch: Path, kept: int) -> None:
        self._ranks, self._which, self._scratch, self._kept = ranks, which, scratch, kept
        self._written: list[Path] = []

    def deliver(self, samplers: Mapping[int, Worker], version: int) -> list[Future[Any]]:
        # A new path for each version, since vLLM's cache knows an adapter by its path.
        if (folder := self._scratch / f"weights-{version}") not in self._written:
            while len(self._written) >= self._kept:
                shutil.rmtree(self._written.pop(0), ignore_errors=True)
            self._ranks.all("export", self._which, folder)
            self._written.append(folder)
        return [worker.call("load", folder, version) for worker in samplers.values()]
