"""The learner for one device."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch

from callgrove.config import Optim
from callgrove.learning.objective import Objective
from callgrove.learning.packing import pack, size
from callgrove.learning.scoring import Scores, input_ids, join, score_turns
from callgrove.models.loading import save_model
from callgrove.models.model import Model
from callgrove.protocols import Loss, Needs
from callgrove.records import Example, Turn


class TorchLearner:
    def __init__(
        self, model: Model, optim: Optim, micro_batch_tokens: int, load_initial: Callable[[], Model]
    ) -> None:
        self.version = 0
        self._model = model
        self._budget = micro_batch_tokens
        self._max_grad_norm = optim.max_grad_norm or math.inf
        self._load_initial = cache(load_initial)
        self._parameters = [p for p in model.network.parameters() if p.requires_grad]
        self._optimizer = torch.optim.AdamW(
            self._parameters, betas=optim.betas, weight_decay=optim.weight_decay, fused=True
        )
        self._loss_is_finite = True

    @torch.no_grad()
    def score(self, turns: Sequence[Turn], *, reference: bool = False) -> list[tuple[float, ...]]:
        found: dict[int, tuple[float, ...]] = {}
        with self._reference() if reference else nullcontext(self._model) as model:
            for batch in self._pack([[turn] for turn in turns]):
                members = [turns[index] for index in batch]
                found.update(
                    zip(batch, _by_turn(score_turns(model, members), members), strict=True)
                )
        return [found[index] for index in range(len(turns))]

    def accumulate(self, examples: Sequence[Example], loss: Loss, needs: Needs) -> dict[str, float]:
        self._optimizer.zero_grad()
        objective = Objective(loss, examples, needs.entropy_gradient)
        active = [e for e in examples if needs.zero_advantages or any(e.advantages)]
        gaps: list[float] = []
        computed = 0
        for batch in self._pack([example.turns for example in active]):
            members = [active[index] for index in batch]
            scores = self._backward(members, objective, needs)
            turns = _turns(members)
            gaps += self._gaps(turns, _by_turn(scores, turns))
            computed += scores.computed
        if examples and not active:  # The guard on the sampler runs even with nothing to learn.
            turns = list(examples[0].turns)
            gaps = self._gaps(turns, self.score(turns))
            computed = self._size(turns)

        metrics = objective.metrics()
        self._loss_is_finite = math.isfinite(metrics["loss"])
        metrics["tokens/flat"] = sum(len(input_ids(turn)) for turn in _turns(examples))
        metrics["tokens/computed"] = computed
        if gaps:
            metrics |= {"logprob_gap/mean": sum(gaps) / len(gaps), "logprob_gap/max": max(gaps)}
        return metrics

    def step(self, lr: float) -> dict[str, float]:
        norm = float(torch.nn.utils.clip_grad_norm_(self._parameters, self._max_grad_norm))
        finite = self._loss_is_finite and math.isfinite(norm)
        # With no gradient Adam would still drift on its momentum, and only when nothing is skipped.
        if finite and norm > 0:
            for group in self._optimizer.param_groups:
                group["lr"] = lr
            self._optimizer.step()
            self.version += 1
        self._optimizer.zero_grad()
        return {"grad_norm": norm, "lr": lr, "updates/not_finite": float(not finite)}

    def save_weights(self, folder: Path, *, merge: bool = False) -> None:
        save_model(self._model, folder, merge=merge)

    def save_optimizer(self, folder: Path) -> None:
        state = {"version": self.version, "optimizer": self._optimizer.state_dict()}
        torch.save(state, folder / "optimizer.pt")

    def load_optimizer(self, folder: Path) -> None:
        state = torch.load(folder / "optimizer.pt", map_location="cpu", weights_only=True)
        self._optimizer.load_state_dict(state["optimizer"])
        self.version = state["version"]

    def _backward(self, examples: list[Example], objective: Objective, needs: Needs) -> Scores:
        turns = _turns(examples)
        pieces = [turns]
        if len(turns) > len(examples) and self._size(turns) > self._budget:
            pieces = [turns[start:stop] for start, stop in self._cuts(turns)]
        forward = partial(score_turns, self._model, entropy_gradient=needs.entropy_gradient)
        if len(pieces) == 1:
            scores = forward(turns)
            _backpropagate(scores, objective.gradient(examples, scores))
            return scores

        # Too large for one pass: score it all, then carry the gradient back piece by piece.
        with torch.no_grad():
            scores = join([forward(piece) for piece in pieces])
        gradients, start = objective.gradient(examples, scores), 0
        for piece in pieces:
            stop = start + sum(len(turn.sampled_ids) for turn in piece)
            _backpropagate(forward(piece), [g if g is None else g[start:stop] for g in gradients])
            start = stop
        return replace(scores, computed=2 * scores.computed)

    def _cuts(self, turns: Sequence[Turn]) -> list[tuple[int, int]]:
        """Runs of turns that fit the budget, or that add nothing to their longest turn."""
        starts = [0]
        for stop in range(2, len(turns) + 1):
            run = turns[starts[-1] : stop]
            if self._size(run) > max(self._budget, *(len(input_ids(turn)) for turn in run)):
                starts.append(stop - 1)
        return list(zip(starts, [*starts[1:], len(turns)], strict=True))

    def _gaps(self, turns: Sequence[Turn], scores: Sequence[Sequence[float]]) -> list[float]:
        """How far the sampler was from the learner, on ids sampled from the current weights."""
        return [
            abs(ours - theirs)
            for turn, values in zip(turns, scores, strict=True)
            for ours, theirs, version in zip(values, turn.logprobs, turn.versions, strict=True)
            if version == self.version
        ]

    def _reference(self) -> AbstractContextManager[Model]:
        if self._model.adapter is not None:
            return self._model.without_adapter()
        return nullcontext(self._load_initial())

    def _pack(self, units: Sequence[Sequence[Turn]]) -> list[list[int]]:
        return pack(units, self._budget, on_tree=self._model.on_tree)

    def _size(self, turns: Sequence[Turn]) -> int:
        return size([input_ids(turn) for turn in turns], on_tree=self._model.on_tree)


def _backpropagate(scores: Scores, gradients: Sequence[torch.Tensor | None]) -> None:
    pairs = zip((scores.logprobs_E, scores.entropy_E), gradients, strict=True)
    torch.autograd.backward([(value * grad).sum() for value, grad in pairs if grad is not None])


def _turns(examples: Sequence[Example]) -> list[Turn]:
    return [turn for example in examples for turn in example.turns]


def _by_turn(scores: Scores, turns: Sequence[Turn]) -> list[tuple[float, ...]]:
    parts = scores.logprobs_E.detach().cpu().split([len(turn.sampled_ids) for turn in turns])
    return [tuple(part.tolist()) for part in parts]
