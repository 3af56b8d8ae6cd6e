"""The learner as the controller sees it: each call goes to all of its ranks."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from callgrove.cluster.workers import Worker, message, results
from callgrove.errors import CallgroveError
from callgrove.protocols import Loss, Needs
from callgrove.records import Example, Turn


class RankGroup:
    """Workers that each hold a `Rank`, and wait for each other in collectives."""

    def __init__(self, workers: Sequence[Worker], seconds: float) -> None:
        self.workers, self._seconds = workers, seconds
        self._failure: BaseException | None = None

    def join(self) -> None:
        host, size = self.workers[0].host, len(self.workers)
        port = self.first("listen", host)
        calls = {
            worker: worker.call("join", host, port, rank, size, self._seconds)
            for rank, worker in enumerate(self.workers)
        }
        results(calls, min(self._seconds, 300), "join")

    def first(self, method: str, *arguments: Any) -> Any:
        return self._call(self.workers[:1], message(method, *arguments), method)[0]

    def all(self, method: str, *arguments: Any, doing: str | None = None) -> list[Any]:
        return self._call(self.workers, message(method, *arguments), doing or method)

    def all_with(
        self, others: Mapping[Worker, Future[Any]], method: str, *arguments: Any, doing: str
    ) -> None:
        """A call in which the ranks wait for those other calls, and so fail if one of them does."""
        self._call(self.workers, message(method, *arguments), doing, others)

    def check(self) -> None:
        if self._failure:
            raise CallgroveError(f"The learner has stopped: {self._failure!s}")
        for worker in self.workers:
            worker.check()

    def _call(
        self,
        workers: Sequence[Worker],
        payload: bytes,
        doing: str,
        others: Mapping[Worker, Future[Any]] | None = None,
    ) -> list[Any]:
        self.check()
        try:
            return results(
                {**(others or {}), **{w: w.send(payload) for w in workers}}, self._seconds, doing
            )
        except BaseException as error:  # The ranks are no longer at the same point.
            self._failure = error
            for worker in self.workers:
                worker.kill()
            raise


class RemoteLearner:
    def __init__(
        self, ranks: RankGroup, reference: RankGroup | None = None, which: int = 0
    ) -> None:
        """`which` of the ranks' models it is, in the order of their loading."""
        self.version = 0
        self._ranks, self._which = ranks, which
        self._reference = reference and RemoteLearner(reference)

    def score(self, turns: Sequence[Turn], *, reference: bool = False) -> list[tuple[float, ...]]:
        if reference and self._reference:
            return self._reference.score(turns)
        return list(self._call("score", turns, reference=reference))

    def measure(self, examples: Sequence[Example], loss: Loss) -> dict[str, float]:
        return dict(self._call("measure", examples, loss))

    def accumulate(self, examples: Sequence[Example], loss: Loss, needs: Needs) -> dict[str, float]:
        return dict(self._call("accumulate", examples, loss, needs))

    def step(self, lr: float) -> dict[str, float]:
        return dict(self._call("step", lr))

    def save_weights(self, folder: Path) -> None:
        self._call("save_weights", folder.absolute())

    def save_optimizer(self, folder: Path) -> None:
        self._call("save_optimizer", folder.absolute())

    def load_optimizer(self, folder: Path) -> None:
        self._call("load_optimizer", folder.absolute())

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        answers = self._ranks.all("learn", self._which, method, arguments, options, doing=method)
        result, self.version = answers[0]
        return result
