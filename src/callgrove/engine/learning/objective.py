"""Build a loss's inputs, call it, and normalise what it gives over the whole step.

E: entries (one per sampled id), B: examples, T: their sampled ids, padded.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from callgrove.engine.learning.logprobs import Outputs, first_column
from callgrove.errors import InputError
from callgrove.models.tree.trie import input_lengths
from callgrove.protocols import Counts, Loss, LossInputs, Needs, ValueInputs
from callgrove.records import Example, Turn, logprob_gaps
from callgrove.util.tracebacks import describe

_TAKEN = re.compile(
    r"step|loss|entropy|grad_norm|lr|reward/(mean|correct)|(logprob_gap|tokens|updates|time)/.*"
)
"""The run logs these itself, so a loss's metric with such a name goes under `loss/`."""


@dataclass(frozen=True)
class Totals:
    """The size of the whole batch, by which a loss is normalised."""

    counts: Counts
    flat_tokens: int
    """What the model would read if it took each turn by itself."""

    @classmethod
    def of(cls, examples: Sequence[Example]) -> Self:
        favoured = sum(value > 0 for example in examples for value in example.advantages)
        counts = Counts(len(examples), sum(example.tokens for example in examples), favoured)
        return cls(counts, sum(input_lengths([turn for e in examples for turn in e.turns])))


def active(examples: Sequence[Example], needs: Needs) -> list[Example]:
    """The examples that can have a loss. For most losses, that takes a nonzero advantage."""
    return [example for example in examples if needs.zero_advantages or any(example.advantages)]


def for_the_guard(examples: Sequence[Example], needs: Needs) -> list[Example]:
    """One sampled example to compare with the sampler, if no sampled one is learned from."""
    sampled = [e for e in examples if not all(turn.given for turn in e.turns)]
    return [] if active(sampled, needs) else sampled[:1]


@dataclass
class StepMetrics:
    """Running totals over the micro-batches of one optimiser step."""

    loss: float = 0.0
    computed: int = 0
    """How many tokens went through the model."""
    sums: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    largest_gap: float | None = None

    @classmethod
    def merged(cls, parts: Sequence[Self]) -> Self:
        gaps = [part.largest_gap for part in parts if part.largest_gap is not None]
        total = cls(sum(p.loss for p in parts), sum(p.computed for p in parts))
        total.largest_gap = max(gaps, default=None)
        for part in parts:
            for name in part.sums:
                total.add(name, part.sums[name], part.counts[name])
        return total

    def add(self, name: str, total: float, count: int) -> None:
        self.sums[name] = self.sums.get(name, 0.0) + total
        self.counts[name] = self.counts.get(name, 0) + count

    def add_gaps(
        self, turns: Sequence[Turn], logprobs: Sequence[Sequence[float]], version: int
    ) -> None:
        """Note how far the sampler was from the learner, on ids sampled from its weights."""
        if gaps := logprob_gaps(turns, logprobs, version):
            self.add("logprob_gap/mean", sum(gaps), len(gaps))
            self.largest_gap = max(self.largest_gap or 0.0, *gaps)

    def summary(self) -> dict[str, float]:
        """The loss, and the mean of each metric over what was computed."""
        metrics = {name: total / self.counts[name] for name, total in self.sums.items()}
        if self.largest_gap is not None:
            metrics["logprob_gap/max"] = self.largest_gap
        return {**metrics, "loss": self.loss, "tokens/computed": self.computed}


@dataclass
class Objective:
    """The loss of one optimiser step, summed over its micro-batches."""

    loss: Loss
    counts: Counts
    entropy_gradient: bool
    version: int
    scalar: bool
    metrics: StepMetrics = field(default_factory=StepMetrics)

    def gradient(self, examples: Sequence[Example], outputs: Outputs) -> list[Tensor | None]:
        """Add these examples' share of the loss. Return the outputs' and entropies' gradients."""
        outputs_E = outputs.outputs_E.detach().requires_grad_()
        entropy_E = outputs.entropy_E.detach().requires_grad_(self.entropy_gradient)
        share = self.add(examples, Outputs(outputs_E, entropy_E, outputs.computed))
        if not share.requires_grad:
            raise InputError(
                "The loss has no gradient, so nothing would be learned. "
                f"Compute it from inputs.{'values' if self.scalar else 'logprobs'}."
            )
        try:
            torch.autograd.backward(share)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # Such as an in-place operation.
            raise InputError(f"The loss cannot be differentiated: {error}") from None
        return [outputs_E.grad, entropy_E.grad]

    def add(self, examples: Sequence[Example], outputs: Outputs) -> Tensor:
        """Call the loss, record its metrics, and return these examples' share of the step's."""
        inputs = self._inputs(examples, outputs)
        if not self.scalar:
            turns = [turn for example in examples for turn in example.turns]
            self.metrics.add_gaps(turns, first_column(outputs.rows_by_turn(turns)), self.version)
        try:
            output = self.loss(inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise InputError(f"The loss raised {describe(error)}") from error
        paired = isinstance(output, tuple) and len(output) == 2 and isinstance(output[1], Mapping)
        values: Any
        metrics: Any
        values, metrics = output if paired else (output, {})
        total = _unpadded("The loss", values, inputs.mask).sum()
        share = total / (self.counts.tokens if values.ndim == 2 else self.counts.examples)
        self.metrics.loss += share.item()
        named = {f"loss/{k}" if _TAKEN.fullmatch(str(k)) else k: v for k, v in metrics.items()}
        always = {"entropy": inputs.entropy} if isinstance(inputs, LossInputs) else {}
        for name, metric in (always | named).items():
            values = _unpadded(f"The loss's metric {name!r}", metric, inputs.mask)
            self.metrics.add(name, values.detach().float().sum().item(), len(values))
        return share

    def _inputs(self, examples: Sequence[Example], outputs: Outputs) -> LossInputs | ValueInputs:
        turns = [turn for example in examples for turn in example.turns]
        lengths = [example.tokens for example in examples]

        def padded(values_E: Tensor) -> Tensor:
            return pad_sequence(list(values_E.split(lengths)), batch_first=True)

        def recorded(parts: Sequence[tuple[float, ...] | None], if_missing: Any = None) -> Any:
            if not all(parts):
                return if_missing
            return padded(current_BT.new_tensor([value for part in parts for value in part or ()]))

        rows_BTC = padded(outputs.outputs_E.view(len(outputs.outputs_E), -1))
        current_BT = rows_BTC[..., 0]
        # Turns record no old outputs when the weights have not changed since the batch began.
        unchanged_BT = current_BT.detach()
        numbers = [n for e in examples for n, turn in enumerate(e.turns) for _ in turn.sampled_ids]
        turn_E = torch.tensor(numbers, device=current_BT.device)
        shared: dict[str, Any] = {
            "advantages": recorded([example.advantages for example in examples]),
            "mask": padded(turn_E >= 0),
            "turn": padded(turn_E),
            "margin": current_BT.new_tensor([example.margin for example in examples]),
            "counts": self.counts,
        }
        if self.scalar:
            return ValueInputs(
                values=current_BT,
                old_values=recorded([turn.values for turn in turns], unchanged_BT),
                targets=recorded([example.targets for example in examples], unchanged_BT),
                **shared,
            )
        old_BT = recorded([turn.old_logprobs for turn in turns], unchanged_BT)
        # A given reply had no sampler, so its importance weight is 1.
        given_BT = recorded([(turn.given,) * len(turn.sampled_ids) for turn in turns]) > 0
        sampled = [(0.0,) * len(t.sampled_ids) if t.given else t.logprobs for t in turns]
        optional = {"teacher_logprobs": recorded([turn.teacher_logprobs for turn in turns])}
        if tops := [turn.top for turn in turns if turn.top]:
            logprobs_BTK, ids_BTK = rows_BTC[..., 1:].chunk(2, -1)
            optional |= {"top_logprobs": logprobs_BTK, "top_ids": ids_BTK.long()}
            if tops[0].teacher_logprobs is not None:
                theirs_EK = np.concatenate([top.teacher_logprobs for top in tops])
                optional["teacher_top_logprobs"] = padded(current_BT.new_tensor(theirs_EK))
        return LossInputs(
            logprobs=current_BT,
            old_logprobs=old_BT,
            sampler_logprobs=old_BT.where(given_BT, recorded(sampled, unchanged_BT)),
            given=given_BT,
            token_ids=padded(turn_E.new_tensor([i for turn in turns for i in turn.sampled_ids])),
            _optional={name: value for name, value in optional.items() if value is not None},
            entropy=padded(outputs.entropy_E),
            _reference_logprobs=recorded([turn.reference_logprobs for turn in turns]),
            **shared,
        )


def _unpadded(subject: str, values: object, mask_BT: Tensor) -> Tensor:
    """The values without padding. Indexing drops a NaN there, which multiplying would not."""
    if isinstance(values, Tensor) and values.shape == mask_BT.shape:
        return values[mask_BT]
    if isinstance(values, Tensor) and values.shape == mask_BT.shape[:1]:
        return values
    if isinstance(values, tuple):
        raise InputError(
            f"{subject} must be a tensor, or a pair of a tensor and a dict of metrics."
        )
    got = f"shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
    raise InputError(
        f"{subject} must be a tensor with a value per token {list(mask_BT.shape)} or per example "
        f"{list(mask_BT.shape[:1])}, but it is {got}. Leave out the mean: the learner averages "
        "over the whole step, so that the gradient does not depend on micro-batches."
    )
