"""Rollouts and rewards on workers. Their calls to the model come back through the controller."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import count
from typing import Any

from callgrove.cluster.workers import Worker, call_all, pickled, unpickled
from callgrove.config import Config
from callgrove.errors import CallgroveError, WorkerFailed, describe
from callgrove.models.loading import load_chats
from callgrove.protocols import Completion, Generator, Parser, Request, RewardFunction, Rollout
from callgrove.records import Group, Task
from callgrove.rollouts.background import Background
from callgrove.rollouts.context import Stage
from callgrove.rollouts.player import Play, Player
from callgrove.rollouts.resources import CLOSING_SECONDS
from callgrove.rollouts.scoring import Sum


class RemotePlayers:
    def __init__(
        self,
        workers: Sequence[Worker],
        reward: RewardFunction | Sum,
        sampler: Generator,
        background: Background,
    ) -> None:
        self._workers, self._reward, self._sampler = workers, reward, sampler
        self._answering: set[asyncio.Task[None]] = set()
        self._relays = [background.start(self._relay(worker)) for worker in workers]

    def playing(self, rollout: Rollout) -> Play:
        # For each batch, so that a closure's latest values go too.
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

    async def _relay(self, worker: Worker) -> None:
        while True:  # Until the worker ends, which its groups report.
            for number, request in await asyncio.wrap_future(worker.call("requests")):
                self._answering.add(
                    job := asyncio.create_task(self._answer(worker, number, request))
                )
                job.add_done_callback(self._answering.discard)

    async def _answer(self, worker: Worker, number: int, request: Request) -> None:
        outcome: Completion | CallgroveError
        try:
            outcome = await self._sampler.generate(request)
        except Exception as error:
            outcome = error if isinstance(error, CallgroveError) else WorkerFailed(describe(error))
        worker.call("answer", number, outcome)


class PlayerHost:
    """The worker's side."""

    def __init__(self, background: Background, config: Config, parser: Parser) -> None:
        background.stall_seconds = config.limits.rollout_seconds
        self._stage = Stage(self, load_chats(config, parser), config)
        self._numbers = count()
        self._outbox: asyncio.Queue[tuple[int, Request]] = asyncio.Queue()
        self._waiting: dict[int, asyncio.Future[Completion]] = {}
        self._playing = lru_cache(maxsize=4)(self._load)  # What a function sets up is kept.

    async def play(self, functions: bytes, task: Task, batch: str | None, place: int) -> Any:
        group = await self._playing(functions)(task, batch, place)
        return group.episodes, group.unscored, group.baseline

    async def generate(self, request: Request) -> Completion:
        number = next(self._numbers)
        self._waiting[number] = asyncio.get_running_loop().create_future()
        self._outbox.put_nowait((number, request))
        return await self._waiting[number]

    async def requests(self) -> list[tuple[int, Request]]:
        first = await self._outbox.get()
        return [first, *(self._outbox.get_nowait() for _ in range(self._outbox.qsize()))]

    async def answer(self, number: int, outcome: Completion | CallgroveError) -> None:
        if (future := self._waiting.pop(number)).cancelled():
            return
        if isinstance(outcome, CallgroveError):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)

    async def close(self) -> None:
        await self._stage.resources.close()

    def _load(self, functions: bytes) -> Play:
        rollout, reward = unpickled(functions)
        return Player(self._stage, reward).playing(rollout)
