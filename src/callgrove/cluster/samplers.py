"""One policy's sampler replicas: weight sync, sleeping and waking, and replacing one that dies.

Requests pass through routers, on the event loops of the controller and the rollout workers. All
else happens on the controller's main thread.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from callgrove.cluster.channels import Address
from callgrove.cluster.machines import LOOPBACK
from callgrove.cluster.routing import Route, Router, Routes
from callgrove.cluster.transfer.weight_sync import WeightSync
from callgrove.cluster.workers import Worker, call_all, results
from callgrove.engine.rollouts.background import Background
from callgrove.errors import CallgroveError, InputError, WorkerDied, WorkerFailed
from callgrove.protocols import Completion, Request
from callgrove.records import Turn

ATTEMPTS = 3
_FRESH_SAMPLE_TOKENS = 16
_EXIT_REPORT_SECONDS = 5.0
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Replica:
    worker: Worker
    ready: Worker
    """The worker that requests go to. A replacement takes over only once it has the weights."""
    version: int | None = None


class SamplerPool:
    def __init__(
        self,
        workers: Sequence[Worker],
        restart: Callable[[int], Worker],
        sync: WeightSync | None,
        background: Background,
        *,
        seconds: float,
        free_memory: Callable[[], object] | None = None,
        overlapping: bool = False,
    ) -> None:
        """Colocated replicas call `free_memory` on the learner before they wake.

        `overlapping` means that they sample while the learner trains.
        """
        self._replicas = [_Replica(worker, worker) for worker in workers]
        self._started = list(workers)
        self._addresses: dict[Worker, Address] = {}
        self._restart, self._sync, self._background = restart, sync, background
        self._seconds, self._free_memory, self._overlapping = seconds, free_memory, overlapping
        self._version, self._asleep, self._cache_resets = 0, False, 0
        self._router = Router(lambda route: self._started[route.serial], self.call, seconds)
        self._policy = ""
        self._rollout_workers: Sequence[Worker] = ()
        self._fresh_samples: list[Future[Turn]] = []
        self._failure: CallgroveError | None = None
        self._update_routers()

    def open_to(self, rollout_workers: Sequence[Worker], policy: str) -> None:
        """Let rollout workers, each of which holds a `DirectSamplers`, call the replicas."""
        self._rollout_workers, self._policy = rollout_workers, policy
        count = len(rollout_workers)
        calls = {w: w.call("add_router", policy, n, count) for n, w in enumerate(rollout_workers)}
        results(calls, self._seconds, "starting")
        for replica in self._replicas:
            self._listen(replica.worker)
        for worker, unreached in self._update_routers().items():
            if unreached:
                raise InputError(
                    f"{worker.name} cannot reach {unreached[0]}. The nodes must be able to "
                    "connect to each other on any port."
                )

    async def generate(self, request: Request) -> Completion:
        return await self._router.generate(request)

    async def call(self, method: str, *arguments: Any) -> None:
        """Run `wake` or `recover` for a router, which has any new routes when this returns."""
        await asyncio.wrap_future(self._background.submit(getattr(self, method), *arguments))

    def publish(self, version: int) -> None:
        self._version = version
        self.wake()
        self._sync_weights()
        self._cache_resets += 1
        self._update_routers()
        if self._overlapping and (last := self._last_sampled()):
            tokens = min(_FRESH_SAMPLE_TOKENS, last.max_tokens)
            request = replace(last, max_tokens=tokens, top_p=1.0, top_k=0, constraint=None)
            jobs = (self._fresh_sample(replica, request) for replica in range(len(self._replicas)))
            self._fresh_samples = list(map(self._background.start, jobs))

    def fresh_samples(self) -> list[Turn]:
        waiting, self._fresh_samples = self._fresh_samples, []
        return [self._background.wait(future, lambda: None) for future in waiting]

    def release(self) -> None:
        if not self._overlapping and not self._asleep:
            self._cache_resets += 1
            self._update_routers()
            self._call_replicas("release")

    def sleep(self) -> None:
        self.release()
        if self._free_memory and not self._asleep:
            self._asleep = True
            self._update_routers()  # First, so that no request goes to a sleeping replica.
            self._call_replicas("sleep")

    def wake(self) -> None:
        if self._asleep and self._free_memory:
            self._free_memory()
            self._call_replicas("wake")
            self._asleep = False
            self._update_routers()

    def recover(self, serial: int, error: WorkerFailed, attempt: int) -> None:
        """Replace the worker that failed a request, or raise if that was the last attempt."""
        worker = self._started[serial]
        current = [replica for replica in self._replicas if replica.worker is worker]
        if isinstance(error, WorkerDied) and (current or attempt == ATTEMPTS):
            try:  # A rollout worker has seen only that its connection closed.
                worker.check(_EXIT_REPORT_SECONDS)
            except WorkerDied as death:
                error = death
        if attempt == ATTEMPTS:
            raise error
        if self._failure:
            raise self._failure
        if current:
            self._revive(current[0], error)

    def _update_routers(self) -> dict[Worker, list[str]]:
        """Send out the routes, and return the replicas that each rollout worker cannot reach."""
        replicas = tuple(map(self._route_to, self._replicas))
        self._router.set_routes(routes := Routes(replicas, self._asleep, self._cache_resets))
        return self._call_rollout_workers("set_routes", routes)

    def _route_to(self, replica: _Replica) -> Route:
        worker, version = replica.ready, replica.version or 0
        return Route(worker.name, self._started.index(worker), version, self._addresses.get(worker))

    def _last_sampled(self) -> Request | None:
        found = [self._router.last_sampled, *self._call_rollout_workers("last_sampled").values()]
        return next(filter(None, found), None)

    def _call_rollout_workers(self, method: str, *arguments: Any) -> dict[Worker, Any]:
        calls = {w: w.call(method, self._policy, *arguments) for w in self._rollout_workers}
        answers = {}
        for worker, call in calls.items():
            # Its groups report a death. Raising it here would keep a checkpoint from being saved.
            with suppress(WorkerDied):
                answers[worker] = results({worker: call}, self._seconds, method)[0]
        return answers

    def _listen(self, worker: Worker) -> None:
        if self._rollout_workers:
            is_local = all(other.host == worker.host for other in self._rollout_workers)
            host = LOOPBACK if is_local else worker.host
            self._addresses[worker] = call_all([worker], self._seconds, "listen_for_peers", host)[0]

    async def _fresh_sample(self, replica: int, request: Request) -> Turn:
        """Sample from the newest weights, for the guard to compare with the learner."""
        version, reply = self._version, await self._router.generate_on(replica, request)
        return Turn(
            added_ids=request.prompt_ids,
            images=request.images,
            sampled_ids=reply.ids,
            logprobs=reply.logprobs,
            versions=(version,) * len(reply.ids),
            temperature=request.temperature,
        )

    def _call_replicas(self, method: str) -> None:
        calls = [replica.worker.call(method) for replica in self._replicas]
        for replica, error in self._failures(self._replicas, calls, method).items():
            self._revive(replica, error)
            if method == "sleep":  # A replacement starts awake.
                call_all([replica.worker], self._seconds, method)

    def _revive(self, replica: _Replica, error: WorkerFailed) -> None:
        if self._failure:
            raise self._failure
        try:
            self._replace(replica, error)
            self._sync_weights()
            self._update_routers()
        except CallgroveError as failure:  # The other requests must not each try again.
            self._failure = failure
            raise

    def _replace(self, replica: _Replica, error: WorkerFailed) -> None:
        _log.warning("%s\nIt is being restarted, and its requests will be retried.", error)
        replica.version = None
        replica.worker.kill()
        replica.worker = self._restart(self._replicas.index(replica))
        self._started.append(replica.worker)
        self._listen(replica.worker)
        if not self._sync:
            replica.ready = replica.worker

    def _sync_weights(self) -> None:
        for attempt in range(1, ATTEMPTS + 1):
            behind = {n: r for n, r in enumerate(self._replicas) if r.version != self._version}
            if not self._sync or not behind:
                return
            for replica in behind.values():
                try:  # The learner would wait for a dead one to join.
                    replica.worker.check()
                except WorkerFailed as error:
                    self._replace(replica, error)
            calls = self._sync.deliver({n: r.worker for n, r in behind.items()}, self._version)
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
    ) -> dict[_Replica, WorkerFailed]:
        failures = {}
        for replica, call in zip(replicas, calls, strict=True):
            try:
                results({replica.worker: call}, self._seconds, doing)
            except WorkerFailed as error:
                failures[replica] = error
        return failures
