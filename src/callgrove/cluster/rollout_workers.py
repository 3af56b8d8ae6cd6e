"""Run rollouts and rewards in worker processes, which send requests straight to the samplers.

A worker needs the controller only to have the samplers woken, or a failed one replaced. Workers
cannot call the controller, so it polls each of them for the calls that it wants made on a pool.
"""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import lru_cache, partial
from itertools import count
from typing import Any

from callgrove.cluster.channels import Address, Peer
from callgrove.cluster.routing import Route, Router, Routes
from callgrove.cluster.samplers import SamplerPool
from callgrove.cluster.workers import Worker, call_all, pickled, unpickled
from callgrove.config import Config
from callgrove.engine.rollouts.background import Background
from callgrove.engine.rollouts.rewarding import Sum
from callgrove.engine.rollouts.runtime import CLOSING_SECONDS, EpisodeRuntime
from callgrove.engine.rollouts.worker import Play, RolloutWorker
from callgrove.engine.sampling.absent import NoSampler
from callgrove.errors import CallgroveError, WorkerDied, WorkerFailed
from callgrove.models.chats import load_chats
from callgrove.protocols import Completion, Parser, Request, RewardFunction, Rollout, Sampler
from callgrove.records import Group, Task
from callgrove.util.tracebacks import describe

PoolCall = tuple[int, str, tuple[Any, ...]]
"""A number, a policy, and the name and arguments of a method of that policy's `SamplerPool`."""


class RemoteRolloutWorkers:
    """The controller's side. It deals groups to the workers in turn."""

    def __init__(
        self,
        workers: Sequence[Worker],
        reward: RewardFunction | Sum,
        samplers: Mapping[str, Sampler],
        background: Background,
    ) -> None:
        self._workers, self._reward = workers, reward
        self._serving = connect(workers, samplers, background)

    def with_rollout(self, rollout: Rollout) -> Play:
        # The functions are pickled for each batch, so that a closure's latest values go too.
        functions = pickled((rollout, self._reward))

        async def play(task: Task, batch: str | None, place: int) -> Group:
            worker = self._workers[place % len(self._workers)]
            call = worker.call("play", functions, task, batch, place)
            return Group(task, *await asyncio.wrap_future(call))

        return play

    def close(self) -> None:
        """Let the workers end their episodes and resources, before they are killed."""
        with suppress(CallgroveError):
            call_all(self._workers, 2 * CLOSING_SECONDS + 1, "close")


def connect(
    workers: Sequence[Worker], samplers: Mapping[str, Sampler], background: Background
) -> list[Future[None]]:
    """Open each pool to the workers, and return the jobs that serve the workers' pool calls."""
    pools = {name: one for name, one in samplers.items() if isinstance(one, SamplerPool)}
    for policy, pool in pools.items():
        pool.open_to(workers, policy)
    return [background.start(_serve_pool_calls(worker, pools)) for worker in workers]


async def _serve_pool_calls(worker: Worker, pools: Mapping[str, SamplerPool]) -> None:
    while True:  # This ends when the worker dies, which its groups report.
        for number, policy, call in await asyncio.wrap_future(worker.call("next_pool_calls")):
            failure = None
            try:
                await pools[policy].call(*call)
            except CallgroveError as error:
                failure = error
            except Exception as error:
                failure = WorkerFailed(describe(error))
            worker.call("finish_pool_call", number, failure)


class DirectSamplers:
    """A worker's connections to the samplers.

    The pools call its plain methods, which are answered even while a rollout blocks the loop.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._routers: dict[str, Router] = {}
        self._connections: dict[Address, Worker] = {}
        self._pool_calls: asyncio.Queue[PoolCall] = asyncio.Queue()
        self._unfinished: dict[int, asyncio.Future[CallgroveError | None]] = {}
        self._numbers = count()

    async def generate(self, request: Request) -> Completion:
        return await (self._routers.get(request.policy) or NoSampler()).generate(request)

    def add_router(self, policy: str, index: int, routers: int) -> None:
        call_pool = partial(self._call_pool, policy)
        self._routers[policy] = Router(self._worker_at, call_pool, self._seconds, index, routers)

    def set_routes(self, policy: str, routes: Routes) -> list[str]:
        """Connect to any new replicas, and return those that cannot be reached."""
        unreached = []
        for route in routes.replicas:
            if (address := route.address) and address not in self._connections:
                try:
                    self._connections[address] = Worker(route.name, address.host, Peer(address))
                except ConnectionError as error:
                    unreached.append(f"{route.name}: {error}")
        self._routers[policy].set_routes(routes)
        return unreached

    def last_sampled(self, policy: str) -> Request | None:
        return self._routers[policy].last_sampled

    async def next_pool_calls(self) -> list[PoolCall]:
        first = await self._pool_calls.get()
        return [first, *(self._pool_calls.get_nowait() for _ in range(self._pool_calls.qsize()))]

    async def finish_pool_call(self, number: int, failure: CallgroveError | None) -> None:
        if not (future := self._unfinished.pop(number)).cancelled():
            future.set_result(failure)

    def _worker_at(self, route: Route) -> Worker:
        if route.address not in self._connections:
            raise WorkerDied(f"{route.name} cannot be reached from a rollout worker.")
        return self._connections[route.address]

    async def _call_pool(self, policy: str, *call: Any) -> None:
        number = next(self._numbers)
        self._unfinished[number] = future = asyncio.get_running_loop().create_future()
        self._pool_calls.put_nowait((number, policy, call))
        if failure := await future:
            raise failure


class RolloutWorkerHost(DirectSamplers):
    """The object that a rollout worker's process holds."""

    def __init__(self, background: Background, config: Config, parser: Parser) -> None:
        super().__init__(config.limits.worker_seconds)
        background.stall_seconds = config.limits.rollout_seconds
        self._runtime = EpisodeRuntime(self, load_chats(config, parser), config)
        # Unchanged functions are not loaded again, so they keep whatever they have set up.
        self._loaded = lru_cache(maxsize=4)(self._load)

    async def play(self, functions: bytes, task: Task, batch: str | None, place: int) -> Any:
        group = await self._loaded(functions)(task, batch, place)
        return group.episodes, group.unscored, group.baseline, group.guide

    async def close(self) -> None:
        await self._runtime.resources.close()

    def _load(self, functions: bytes) -> Play:
        rollout, reward = unpickled(functions)
        return RolloutWorker(self._runtime, reward).with_rollout(rollout)
