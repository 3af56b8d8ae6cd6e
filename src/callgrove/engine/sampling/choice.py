"""Choose next tokens from logits. R: rows, V: vocabulary."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from callgrove.engine.sampling.truncation import truncated
from callgrove.errors import CallgroveError
from callgrove.protocols import Request

_AT_ONCE = 2**22
"""How many logits a CPU handles at a time, which bounds the copies that are made of them."""
_AT_ONCE_ON_ACCELERATOR = 2**25  # There each slice costs launches, and waits for the device.


def choose(
    logits_RV: Tensor, rows: Sequence[int], requests: Sequence[Request], draws: Sequence[float]
) -> list[tuple[int, float]]:
    """A token and its log-probability for each request, from its row and its own uniform draw."""
    at_once = _AT_ONCE if logits_RV.is_cpu else _AT_ONCE_ON_ACCELERATOR
    size = max(1, at_once // logits_RV.shape[1])
    alike: dict[tuple[int, float, float, int], list[int]] = {}
    for index, (row, request) in enumerate(zip(rows, requests, strict=True)):
        key = (row - row % size, request.temperature, request.top_p, request.top_k)
        alike.setdefault(key, []).append(index)

    order, tokens, logprobs = [], [], []
    for (start, temperature, top_p, top_k), members in alike.items():
        own_rows, own_RV = [rows[i] - start for i in members], logits_RV[start : start + size]
        row_indices = torch.from_numpy(np.array(own_rows)).to(own_RV.device)
        logprobs_RV = (own_RV if temperature in (0, 1) else own_RV / temperature).log_softmax(-1)
        if temperature == 0:
            chosen = own_RV.argmax(-1)[row_indices]
        else:
            probabilities_RV = logprobs_RV.exp()
            if top_p < 1 or top_k:
                probabilities_RV = truncated(probabilities_RV, top_p, top_k)
            chosen = _drawn(probabilities_RV, own_rows, [draws[i] for i in members])
            if any(requests[i].constraint for i in members):
                # A GPU's cumulative sum can rise by a rounding error at a token that is ruled out.
                is_allowed = own_RV[row_indices, chosen] > -torch.inf
                chosen = chosen.where(is_allowed, own_RV.argmax(-1)[row_indices])
        order += members
        tokens.append(chosen)
        logprobs.append(logprobs_RV[row_indices, chosen])

    found = torch.cat(logprobs).cpu()
    if not found.isfinite().all():
        raise CallgroveError(
            "The model's logits are not finite, so its weights have diverged. "
            "Start again with a lower optim.lr."
        )
    back, picked = np.argsort(order), torch.cat(tokens).cpu().numpy()
    return list(zip(picked[back].tolist(), found.numpy()[back].tolist(), strict=True))


def _drawn(probabilities_RV: Tensor, rows: list[int], draws: list[float]) -> Tensor:
    """Invert each row's cumulative distribution at its draws. A row may have several."""
    columns, taken = [], [0] * len(probabilities_RV)
    for row in rows:
        columns.append(taken[row])
        taken[row] += 1
    cumulative_RV = probabilities_RV.cumsum_(-1)
    # Points lie in (0, total], so a token with no probability is never the first past one.
    points = np.ones((len(cumulative_RV), max(taken)), np.float32)
    places = np.array(rows) * points.shape[1] + columns
    points.put(places, 1 - np.array(draws))
    fractions = torch.from_numpy(points).to(cumulative_RV.device, cumulative_RV.dtype)
    found = torch.searchsorted(cumulative_RV, fractions * cumulative_RV[:, -1:])
    tokens = found.view(-1)[torch.from_numpy(places).to(found.device)]
    return tokens.clamp(max=cumulative_RV.shape[1] - 1)
