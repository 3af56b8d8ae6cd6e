"""Several sampler workers as one: routing, new weights, sleep, and replacing one that dies.

Requests pass on the rollouts' event loop. All else happens on the controller's main thread.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from callgrove.cluster.transfer import Transfer
from callgrove.cluster.workers import Worker, results, too_slow
from callgrove.errors import CallgroveError, WorkerFailed
from callgrove.protocols import Completion, Request
from callgrove.records import Turn
from callgrove.rollouts.background import Background
from callgrove.sampling.sampler import settle

ATTEMPTS = 3
_WITNESS_TOKENS = 16
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Replica:
    worker: Worker
    ready: Worker | None = None
    """The same, once it has the weights."""
    version: int | None = None
    busy: int = 0
    answered: float = 0.0
    burst: list[Request] = field(default_factory=list)
    """Requests that were made together. They are sent so, and batches repeat exactly."""
    burst_number: int = 0


class SamplerPool:
    def __init__(
        self,
        workers: Sequence[Worker],
        restart: Callable[[int], Worker],
        transfer: Transfer | None,
        background: Background,
        *,
        seconds: float,
        make_room: Callable[[], object] | None = None,
        overlapping: bool = False,
    ) -> None:
        """With `make_room`, they share the learner's GPUs. If `overlapping`, both work at once."""
        self._replicas = [_Replica(worker, worker) for worker in workers]
        self._restart, self._transfer, self._background = restart, transfer, background
        self._seconds, self._make_room, self._overlapping = seconds, make_room, overlapping
        self._version, self._asleep = 0, False
        self._homes: dict[int, _Replica] = {}
        self._bursts = count(1)
        self._last: Request | None = None
        self._witnesses: list[Future[Turn]] = []
        self._failure: CallgroveError | None = None

    async def generate(self, request: Request) -> Completion:
        if self._asleep:
            await asyncio.wrap_future(self._background.submit(self._wake))
        idlest = min(self._replicas, key=lambda replica: replica.busy)
        self._last = request if request.temperature else self._last
        return await self._generate_on(self._homes.setdefault(request.group, idlest), request)

    def publish(self, version: int) -> None:
        self._version = version
        self._wake()
        self._bring_up_to_date()
        self._homes = {}  # The caches are empty, so nothing ties a group to its replica.
        if self._overlapping and self._last:
            tokens = min(_WITNESS_TOKENS, self._last.max_tokens)
            request = replace(self._last, max_tokens=tokens, top_p=1.0, top_k=0)
            jobs = (self._witness(replica, request) for replica in self._replicas)
            self._witnesses = list(map(self._background.start, jobs))

    def witnesses(self) -> list[Turn]:
        waiting, self._witnesses = self._witnesses, []
        return [self._background.wait(future, lambda: None) for future in waiting]

    def release(self) -> None:
        if not self._overlapping and not self._asleep:
            self._homes = {}
            self._tell("release")

    def sleep(self) -> None:
        self.release()
        if self._make_room and not self._asleep:
            self._tell("sleep")
            self._asleep = True

    def _wake(self) -> None:
        if self._asleep and self._make_room:
            self._make_room()
            self._tell("wake")
            self._asleep = False

    async def _witness(self, replica: _Replica, request: Request) -> Turn:
        version, reply = self._version, await self._generate_on(replica, request)
        return Turn(
            added_ids=request.prompt_ids,
            images=request.images,
            sampled_ids=reply.ids,
            logprobs=reply.logprobs,
            versions=(version,) * len(reply.ids),
            temperature=request.temperature,
        )

    async def _generate_on(
        self, replica: _Replica, request: Request, attempt: int = 1
    ) -> Completion:
        replica.busy += 1
        try:
            while not (worker := replica.ready):  # The main thread is replacing it.
                await asyncio.wrap_future(self._background.submit(self._check))
            given = replica.version or 0
            completion = await self._ask(replica, worker, request)
            if (used := min(completion.versions)) < given:
                raise CallgroveError(
                    f"{worker.name} sampled from stale weights: version {used}, after it was given "
                    f"{given}. If it is a server, check that nothing else updates it."
                )
            return completion
        except WorkerFailed as error:
            if attempt == ATTEMPTS or not worker:
                raise
            await asyncio.wrap_future(self._background.submit(self._revive, replica, worker, error))
        finally:
            replica.busy -= 1
        return await self._generate_on(replica, request, attempt + 1)

    async def _ask(self, replica: _Replica, worker: Worker, request: Request) -> Completion:
        if not replica.burst:
            replica.burst_number = next(self._bursts)
        burst, number = replica.burst, replica.burst_number
        burst.append(request)
        try:
            await settle(burst.__len__)
        finally:  # Even when cancelled, since the worker waits for the whole burst.
            replica.burst = [] if replica.burst is burst else replica.burst
            answer = asyncio.wrap_future(worker.call("generate", request, number, len(burst)))
        # A long queue is no fault, so the deadline is for the replica's next answer to anyone.
        sent = time.monotonic()
        while (left := max(sent, replica.answered) + self._seconds - time.monotonic()) > 0:
            if (await asyncio.wait([answer], timeout=left))[0]:
                replica.answered = time.monotonic()
                completion: Completion = answer.result()
                return completion
        answer.cancel()
        raise too_slow([worker], self._seconds, "sampling")

    def _tell(self, method: str) -> None:
        calls = [replica.worker.call(method) for replica in self._replicas]
        for replica, error in self._failures(self._replicas, calls, method).items():
            self._revive(replica, replica.worker, error)
            if method == "sleep":
                results({replica.worker: replica.worker.call(method)}, self._seconds, method)

    def _check(self) -> None:
        if self._failure:
            raise self._failure

    def _revive(self, replica: _Replica, worker: Worker, error: WorkerFailed) -> None:
        self._check()
        if replica.worker is worker:
            try:
                self._replace(replica, error)
                self._bring_up_to_date()
            except CallgroveError as failure:  # The other requests must not each try again.
                self._failure = failure
                raise

    def _replace(self, replica: _Replica, error: WorkerFailed) -> None:
        _log.warning("%s\nIt is being restarted, and its requests will be retried.", error)
        replica.ready = replica.version = None
        replica.worker.kill()
        replica.worker = self._restart(self._replicas.index(replica))
        replica.ready = None if self._transfer else replica.worker

    def _bring_up_to_date(self) -> None:
        for attempt in range(1, ATTEMPTS + 1):
            behind = {n: r for n, r in enumerate(self._replicas) if r.version != self._version}
            if not self._transfer or not behind:
                return
            for replica in behind.values():
                try:  # The learner would wait for a dead one to join.
                    replica.worker.check()
                except WorkerFailed as error:
                    self._replace(replica, error)
            calls = self._transfer.deliver({n: r.worker for n, r in behind.items()}, self._version)
            failures = self._failures(list(behind.values()), calls, "taking weights")
            for replica in behind.values():
                if replica not in failures:
                    replica.ready, replica.version = replica.worker, self._version
                elif attempt < ATTEMPTS:
                    self._replace(replica, failures[replica])
                else:
                    raise WorkerFailed(
                        f"{failures[replica]}\nIf it was direct, try sampler.transfer=disk."
                    )

    def _failures(
        self, replicas: Sequence[_Replica], calls: Sequence[Future[Any]], doing: str
    ) -> Mapping[_Replica, WorkerFailed]:
        failures = {}
        for replica, call in zip(replicas, calls, strict=True):
            try:
                results({replica.worker: call}, self._seconds, doing)
            except WorkerFailed as error:
                failures[replica] = error
        return failures
