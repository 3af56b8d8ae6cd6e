"""The built-in sampler. It runs on the learner's own weights, so there is nothing to copy."""

import asyncio
import random
from concurrent.futures import Executor
from dataclasses import dataclass, field

import torch

from callgrove.models.model import Model
from callgrove.protocols import Completion, Request
from callgrove.sampling.choice import choose
from callgrove.sampling.decoders import Decoder, FlatDecoder, Row, TreeDecoder
from callgrove.sampling.matmul import fast_linear

MAX_RUNNING = 256
"""The most requests decoded at once, which bounds the logits of one step."""
_QUIET_TICKS = 16


@dataclass(eq=False)
class _Job:
    request: Request
    row: Row
    draws: random.Random
    result: asyncio.Future[Completion]
    logprobs: list[float] = field(default_factory=list)


class BuiltinSampler:
    """Continuous batching: at each token, finished requests leave and waiting ones join."""

    def __init__(self, model: Model, cache_tokens: int, executor: Executor | None = None) -> None:
        self._model = model
        self._cache_tokens = cache_tokens
        self._executor = executor
        self._waiting: list[_Job] = []
        self._running: list[_Job] = []
        self._pump: asyncio.Task[None] | None = None
        self.publish(0)

    async def generate(self, request: Request) -> Completion:
        row = Row(list(request.prompt_ids), len(request.prompt_ids) + request.max_tokens)
        result = asyncio.get_running_loop().create_future()
        job = _Job(request, row, random.Random(request.seed), result)
        self._waiting.append(job)
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run())
        return await job.result

    def publish(self, version: int) -> None:
        self._version = version
        self.release()

    def release(self) -> None:
        self._decoder: Decoder = (
            TreeDecoder(self._model, self._cache_tokens)
            if self._model.on_tree
            else FlatDecoder(self._model)
        )

    async def _run(self) -> None:
        try:
            while self._waiting or self._running:
                await self._settle()
                self._admit()
                if jobs := self._running:
                    loop = asyncio.get_running_loop()
                    await loop.run_in_executor(self._executor, self._step, jobs)
                    self._retire()
        except Exception as error:
            for job in (*self._waiting, *self._running):
                if not job.result.done():
                    job.result.set_exception(error)
        finally:
            if self._running:  # A step that did not finish leaves slots with nothing in them.
                self.release()
            self._waiting, self._running = [], []

    async def _settle(self) -> None:
        """Let every rollout that can run reach its next call, so that batches repeat exactly."""
        quiet = 0
        while quiet < _QUIET_TICKS:
            before = len(self._waiting)
            await asyncio.sleep(0)
            quiet = quiet + 1 if len(self._waiting) == before else 0

    def _admit(self) -> None:
        # Sorted, so that the order of arrival has no effect and like prompts enter together.
        waiting = sorted(
            (job for job in self._waiting if not job.result.cancelled()),
            key=lambda job: (job.request.prompt_ids, job.request.seed),
        )
        candidates = [job.row for job in waiting[: MAX_RUNNING - len(self._running)]]
        count = self._decoder.admit(candidates, [job.row for job in self._running])
        self._running, self._waiting = self._running + waiting[:count], waiting[count:]

    @torch.inference_mode()
    def _step(self, jobs: list[_Job]) -> None:
        with fast_linear(self._model):
            logits, rows = self._decoder.logits([job.row for job in jobs])
        draws = [job.draws.random() for job in jobs]
        chosen = choose(logits, rows, [job.request for job in jobs], draws)
        for job, (token, logprob) in zip(jobs, chosen, strict=True):
            job.row.tokens.append(token)
            job.logprobs.append(logprob)

    def _retire(self) -> None:
        for job in self._running:
            stopped = job.row.tokens[-1] in job.request.stop_ids
            if not job.result.done() and (stopped or len(job.row.tokens) == job.row.limit):
                ids = tuple(job.row.tokens[len(job.request.prompt_ids) :])
                versions = (self._version,) * len(ids)
                job.result.set_result(
                    Completion(ids, tuple(job.logprobs), versions, "stop" if stopped else "length")
                )
            if job.result.done():
                self._decoder.retire(job.row)
        self._running = [job for job in self._running if not job.result.done()]
