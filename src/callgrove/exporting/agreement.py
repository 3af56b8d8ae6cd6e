"""Whether an exported model predicts what the trained one does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from callgrove.errors import CallgroveError

_POSITIONS = 32
LIMITS = {"fp32": 1e-4, "f16": 0.01, "bf16": 0.03, "q8_0": 0.05, "q4_0": 1.0, "q4_k_m": 1.0}
"""The mean KL divergence that rounding to each type can explain."""


@torch.no_grad()
def predictions(network: Any, sequences: Sequence[Sequence[int]]) -> Tensor:
    """Log-probabilities at the end of each sequence. A reward model's score is set against 0."""
    rows = []
    for ids in sequences:
        is_writer = network.get_output_embeddings() is not None
        options = {"logits_to_keep": _POSITIONS} if is_writer else {}
        logits = network.eval()(input_ids=torch.tensor([ids]), use_cache=False, **options).logits
        rows.append(
            logits[0, -_POSITIONS:] if is_writer else torch.nn.functional.pad(logits, (0, 1))
        )
    return torch.cat(rows).float().log_softmax(-1)


def checked_divergence(trained: Tensor, exported: Tensor, dtype: str) -> float:
    divergence = max(float((trained.exp() * (trained - exported)).sum(-1).mean()), 0.0)
    if not divergence <= LIMITS[dtype]:
        fix = (
            "Choose a more exact --dtype."
            if dtype != "fp32"
            else "Does the run's load_model change what its files cannot say?"
        )
        raise CallgroveError(
            f"The export does not predict what the trained model does: their KL divergence is "
            f"{divergence:.3g}, over the {LIMITS[dtype]:g} allowed for {dtype}. Nothing was "
            f"written. {fix}"
        )
    return divergence
