"""Lay examples and their scores out as the padded tensors that a loss is given."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from callgrove.learning.scoring import Scores
from callgrove.protocols import Counts, LossInputs, ValueInputs
from callgrove.records import Example


def loss_inputs(examples: Sequence[Example], scores: Scores, counts: Counts) -> LossInputs:
    table = _Table(examples, scores.outputs_E)
    turns = [turn for example in examples for turn in example.turns]
    return LossInputs(
        logprobs=table.outputs,
        # Turns have no old scores when the weights have not changed since the batch began.
        old_logprobs=table.joined_or_current(turn.old_logprobs for turn in turns),
        sampler_logprobs=table.joined_or_current(turn.logprobs for turn in turns),
        entropy=table.padded(scores.entropy_E),
        _reference_logprobs=table.joined(turn.reference_logprobs for turn in turns),
        **table.shared(counts),
    )


def value_inputs(examples: Sequence[Example], scores: Scores, counts: Counts) -> ValueInputs:
    table = _Table(examples, scores.outputs_E)
    return ValueInputs(
        values=table.outputs,
        old_values=table.joined_or_current(t.values for e in examples for t in e.turns),
        targets=table.joined_or_current(example.targets for example in examples),
        **table.shared(counts),
    )


class _Table:
    def __init__(self, examples: Sequence[Example], outputs_E: Tensor) -> None:
        self._examples = examples
        self.outputs = self.padded(outputs_E)

    def padded(self, values_E: Tensor) -> Tensor:
        rows = values_E.split([example.tokens for example in self._examples])
        return pad_sequence(list(rows), batch_first=True)

    def joined(self, parts: Iterable[Sequence[float] | None]) -> Tensor | None:
        """None if any part is missing."""
        listed = list(parts)
        values = [value for part in listed for value in part or ()]
        return self.padded(self.outputs.new_tensor(values)) if all(listed) else None

    def joined_or_current(self, parts: Iterable[Sequence[float] | None]) -> Tensor:
        joined = self.joined(parts)
        return self.outputs.detach() if joined is None else joined

    def shared(self, counts: Counts) -> dict[str, Any]:
        examples = self._examples
        numbers = [n for e in examples for n, turn in enumerate(e.turns) for _ in turn.sampled_ids]
        turn_E = torch.tensor(numbers, device=self.outputs.device)
        return {
            "advantages": self.joined(example.advantages for example in examples),
            "mask": self.padded(turn_E >= 0),
            "turn": self.padded(turn_E),
            "margin": self.outputs.new_tensor([example.margin for example in examples]),
            "counts": counts,
        }
