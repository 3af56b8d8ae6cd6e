"""The built-in sampler. In the learner's process it runs on the same weights, with no copy."""

import asyncio
import random
from bisect import insort
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

import torch
from torch import Tensor

from callgrove.chat.constraints.matching import Cursor
from callgrove.engine.sampling.choice import choose
from callgrove.engine.sampling.decoders import Row, TreeDecoder, sort_key
from callgrove.engine.sampling.drafts import MOST_TOKENS, Drafter, as_text
from callgrove.engine.sampling.flat import FlatDecoder
from callgrove.engine.sampling.graphs import Graphs
from callgrove.engine.sampling.masks import masked
from callgrove.engine.sampling.out_of_memory import halved_cache
from callgrove.models.kernels.matmul import Copies, keeping_copies
from callgrove.models.model import Model
from callgrove.protocols import Completion, Request, Sampler
from callgrove.records import Turn

MAX_RUNNING = 256
"""The most requests decoded at once, which bounds the logits of one step."""
_QUIET_TICKS = 16


@dataclass(eq=False)
class _Job:
    request: Request
    row: Row
    draws: random.Random
    result: asyncio.Future[Completion]
    cursor: Cursor | None = None
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    text: str = ""
    """Its tokens as the drafter reads them, once it has sampled one."""

    def __post_init__(self) -> None:
        self.draw = self.draws.random()
        """The random number for the next token. A step that is retried must use the same."""
        self.priority = sort_key(self.request.prompt_ids), self.request.seed
        """Orders the queue, so that arrival has no effect and similar prompts join together."""

    @property
    def room(self) -> int:
        """For a draft. A listener may end the reply at any token, and is asked between steps."""
        is_open = self.text and not self.request.listener
        return min(MOST_TOKENS, self.row.limit - len(self.row.tokens) - 1) if is_open else 0

    def follows_draft(self, depth: int) -> bool:
        """Whether its newest token is the draft's at this depth, and the reply goes on."""
        token = self.row.tokens[-1]
        return self.row.draft[depth - 1 : depth] == [token] and token not in self.request.stop_ids


async def settle(requests: Callable[[], int]) -> None:
    """Let every rollout that can run reach its next call, so that batches repeat exactly."""
    quiet = 0
    while quiet < _QUIET_TICKS:
        before = requests()
        await asyncio.sleep(0)
        quiet = quiet + 1 if requests() == before else 0


class BuiltinSampler:
    """Continuous batching: at each token, finished requests leave and waiting ones join."""

    def __init__(
        self,
        model: Model,
        cache_tokens: int,
        executor: Executor | None = None,
        turns: asyncio.Lock | None = None,
    ) -> None:
        """Samplers that share `turns` step in turn, so that timing cannot change their batches."""
        self._model, self._cache_tokens, self._executor = model, cache_tokens, executor
        self._turns = turns or asyncio.Lock()
        self._waiting: list[_Job] = []
        self._running: list[_Job] = []
        self._pump: asyncio.Task[None] | None = None
        self._graphs = Graphs.of(model)
        self.publish(0)

    async def generate(self, request: Request) -> Completion:
        row = Row(list(request.prompt_ids), len(request.prompt_ids) + request.max_tokens)
        result = asyncio.get_running_loop().create_future()
        job = _Job(request, row, random.Random(request.seed), result)
        if request.constraint:
            job.cursor = Cursor(self._model.lexicon, request.constraint, row.tokens)
        insort(self._waiting, job, key=attrgetter("priority"))
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run())
        return await job.result

    def publish(self, version: int) -> None:
        self._version = version
        self.release()

    def release(self) -> None:
        self._outdated = bool(self._running)  # Rows in flight hold slots until their next step.
        if not self._outdated:
            self._start_afresh()

    def sleep(self) -> None:
        self.release()

    def fresh_samples(self) -> list[Turn]:
        return []

    async def _run(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            while self._waiting or self._running:
                async with self._turns:
                    await settle(lambda: len(self._waiting))
                    self._admit()
                    if jobs := self._running:
                        if await loop.run_in_executor(self._executor, self._try_step, jobs):
                            self._retire()
                        else:
                            self._preempt()
        except Exception as error:
            for job in (*self._waiting, *self._running):
                if not job.result.done():
                    job.result.set_exception(error)
        finally:
            # A step that did not finish leaves slots with nothing in them.
            self._outdated |= bool(self._running)
            self._waiting, self._running = [], []

    def _admit(self) -> None:
        waiting = [job for job in self._waiting if not job.result.cancelled()]
        candidates = [job.row for job in waiting[: MAX_RUNNING - len(self._running)]]
        count = self._decoder.admit(candidates, [job.row for job in self._running])
        self._running, self._waiting = self._running + waiting[:count], waiting[count:]

    def _try_step(self, jobs: list[_Job]) -> bool:
        try:
            self._step(jobs)
        except torch.OutOfMemoryError:
            return False
        return True

    def _preempt(self) -> None:
        """Put the running jobs back in the queue, to go on from their tokens in a smaller cache."""
        self._cache_tokens = halved_cache(self._cache_tokens)
        self._start_afresh()
        self._waiting = sorted(self._waiting + self._running, key=attrgetter("priority"))
        self._running = []
        torch.cuda.empty_cache()

    def _start_afresh(self) -> None:
        if self._graphs:
            self._graphs.clear()
        decoder = partial(TreeDecoder, graphs=self._graphs) if self._model.on_tree else FlatDecoder
        self._decoder: TreeDecoder | FlatDecoder = decoder(self._model, self._cache_tokens)
        self._drafter = Drafter() if self._decoder.takes_drafts else None
        self._copies = Copies(self._model.network)
        self._outdated = False

    @torch.inference_mode()
    def _step(self, jobs: list[_Job]) -> None:
        if self._outdated:  # The rows go on from their tokens so far, with the new weights.
            self._start_afresh()
        self._model.show([image for job in jobs for image in job.request.images])
        if self._drafter:
            self._draft(self._drafter, jobs)
        with keeping_copies(self._copies):
            logits, rows = self._decoder.logits([job.row for job in jobs])
        self._append_tokens(jobs, logits, rows)
        # A draft's logits hold for as long as the tokens that are drawn are the draft's.
        going = list(zip(jobs, rows, strict=True))
        for depth in range(1, MOST_TOKENS + 1):
            if not (going := [(job, row) for job, row in going if job.follows_draft(depth)]):
                break
            places = {row: place for place, row in enumerate({row: None for _, row in going})}
            own = logits[torch.tensor(list(places)) + depth]
            self._append_tokens([job for job, _ in going], own, [places[row] for _, row in going])

    def _draft(self, drafter: Drafter, jobs: list[_Job]) -> None:
        drafts = drafter.drafts({(job.text, job.room) for job in jobs})
        for job in jobs:
            forced = job.cursor.forced()[: job.room] if job.cursor and job.room else []
            draft = drafts.get((job.text, job.room), [])
            job.row.draft = draft if draft[: len(forced)] == forced else forced

    def _append_tokens(self, jobs: list[_Job], logits: Tensor, rows: list[int]) -> None:
        if any(cursors := [job.cursor for job in jobs]):
            logits, rows = masked(logits, rows, cursors)
        draws = [job.draw for job in jobs]
        chosen = choose(logits, rows, [job.request for job in jobs], draws)
        texts: dict[tuple[str, int], str] = {}  # Samples that still agree are counted once.
        for job, (token, logprob) in zip(jobs, chosen, strict=True):
            if self._drafter:
                if (key := (job.text or as_text(job.row.tokens), token)) not in texts:
                    texts[key] = self._drafter.extended(*key)
                job.text = texts[key]
            job.row.tokens.append(token)
            job.logprobs.append(logprob)
            job.versions.append(self._version)
            job.draw = job.draws.random()

    def _retire(self) -> None:
        for job in self._running:
            tokens, start = job.row.tokens, len(job.request.prompt_ids)
            stopped = tokens[-1] in job.request.stop_ids
            if (listener := job.request.listener) and not stopped and not job.result.done():
                stopped = listener(tokens[start:])
            if not job.result.done() and (stopped or len(tokens) == job.row.limit):
                sampled = tuple(tokens[start:]), tuple(job.logprobs), tuple(job.versions)
                first = job.request.experts_from
                experts = None if first is None else self._decoder.experts_of(job.row, first)
                done = Completion(*sampled, "stop" if stopped else "length", experts)
                job.result.set_result(done)
            if job.result.done():
                self._decoder.retire(job.row)
        self._running = [job for job in self._running if not job.result.done()]


class Samplers(dict[str, Sampler]):
    """The sampler of each policy, by name. A request goes to that of its policy."""

    async def generate(self, request: Request) -> Completion:
        return await self[request.policy].generate(request)

    def release(self) -> None:
        for sampler in self.values():
            sampler.release()

    def sleep(self) -> None:
        for sampler in self.values():
            sampler.sleep()
