"""The learner as the controller sees it: each call goes to all ranks, each with its share."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path
from typing import Any

from callgrove.cluster.workers import Worker, message, results
from callgrove.engine.learning.logprobs import first_column
from callgrove.engine.learning.objective import Totals, active, for_the_guard
from callgrove.engine.learning.shares import share_examples, share_turns
from callgrove.errors import CallgroveError
from callgrove.protocols import Loss, Needs
from callgrove.records import Example, Turn

_Pending = Mapping[Worker, Future[Any]]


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
        return self._call({self.workers[0]: message(method, *arguments)}, method)[0]

    def all(
        self, method: str, *arguments: Any, doing: str | None = None, others: _Pending | None = None
    ) -> list[Any]:
        """`others` are calls to other workers that the ranks wait for, and so fail with."""
        payloads = dict.fromkeys(self.workers, message(method, *arguments))
        return self._call(payloads, doing or method, others)

    def each(
        self, method: str, by_share: Sequence[Sequence[Any]], shares: Sequence[int], *, doing: str
    ) -> list[Any]:
        """Call rank `n` with the arguments `by_share[shares[n]]`."""
        payloads = [message(method, *arguments) for arguments in by_share]
        by_rank = {w: payloads[n] for w, n in zip(self.workers, shares, strict=True)}
        return self._call(by_rank, doing)

    def check(self) -> None:
        if self._failure:
            raise CallgroveError(f"The learner has stopped: {self._failure!s}")
        for worker in self.workers:
            worker.check()

    def _call(
        self, payloads: Mapping[Worker, bytes], doing: str, others: _Pending | None = None
    ) -> list[Any]:
        self.check()
        try:
            calls = {worker: worker.send(payload) for worker, payload in payloads.items()}
            return results({**(others or {}), **calls}, self._seconds, doing)
        except BaseException as error:  # The ranks are no longer at the same point.
            self._failure = error
            for worker in self.workers:
                worker.kill()
            raise


class RemoteLearner:
    def __init__(
        self, ranks: RankGroup, reference: RankGroup | None = None, index: int = 0
    ) -> None:
        """`index` is the one under which the ranks loaded the model."""
        self.version = 0
        self._ranks, self._index = ranks, index
        self._reference = reference and RemoteLearner(reference)

    def compute_logprobs(
        self, turns: Sequence[Turn], *, reference: bool = False
    ) -> list[tuple[float, ...]]:
        return first_column(self.compute_top(turns, reference=reference))

    def compute_top(self, turns: Sequence[Turn], *, reference: bool = False) -> list[Any]:
        if reference and self._reference:
            return self._reference.compute_top(turns)
        share_of_rank, on_tree = self._layout
        places, shares = share_turns(turns, max(share_of_rank) + 1, on_tree=on_tree)
        answers = self._call_each(
            "compute_top", [(share,) for share in shares], reference=reference
        )
        found: dict[int, Any] = {}
        for share, logprobs in zip(share_of_rank, answers, strict=True):
            if logprobs:  # A pipeline's earlier stages have none.
                found.update(zip(places[share], logprobs, strict=True))
        return [found[place] for place in range(len(turns))]

    def compute_values(self, turns: Sequence[Turn]) -> list[tuple[float, ...]]:
        return self.compute_logprobs(turns)  # The same pass, which ends in the scalar head.

    def measure(self, examples: Sequence[Example], loss: Loss) -> dict[str, float]:
        totals, shares = Totals.of(examples), self._shares(examples)
        return dict(self._call_each("measure", [(share, loss, totals) for share in shares])[0])

    def accumulate(self, examples: Sequence[Example], loss: Loss, needs: Needs) -> dict[str, float]:
        totals = Totals.of(examples)
        shares = self._shares(active(examples, needs) + for_the_guard(examples, needs))
        arguments = [(share, loss, needs, totals) for share in shares]
        return dict(self._call_each("accumulate", arguments)[0])

    def step(self, lr: float) -> dict[str, float]:
        return dict(self._call("step", lr))

    def save_weights(self, folder: Path) -> None:
        self._call("save_weights", folder.absolute())

    def save_optimizer(self, folder: Path) -> None:
        self._call("save_optimizer", folder.absolute())

    def load_optimizer(self, folder: Path) -> None:
        self._call("load_optimizer", folder.absolute())

    @cached_property
    def _layout(self) -> tuple[list[int], bool]:
        """Which share each rank takes, and whether the model is on the tree."""
        share_of_rank, on_tree = self._call("layout")
        return share_of_rank, on_tree

    def _shares(self, examples: Sequence[Example]) -> list[list[Example]]:
        share_of_rank, on_tree = self._layout
        return share_examples(examples, max(share_of_rank) + 1, on_tree=on_tree)

    def _call(self, method: str, *arguments: Any) -> Any:
        answers = self._ranks.all("learn", self._index, method, arguments, {}, doing=method)
        result, self.version = answers[0]
        return result

    def _call_each(self, method: str, by_share: Sequence[Any], **options: Any) -> list[Any]:
        """Call each rank with the arguments of its share, and return every rank's result."""
        calls = [(self._index, method, arguments, options) for arguments in by_share]
        answers = self._ranks.each("learn", calls, self._layout[0], doing=method)
        self.version = answers[0][1]
        return [result for result, _ in answers]
