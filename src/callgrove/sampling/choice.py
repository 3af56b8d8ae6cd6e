"""Choose next tokens from logits. R: rows, V: vocabulary, K: its most likely tokens."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from callgrove.errors import CallgroveError
from callgrove.protocols import Request

_AT_ONCE = 2**22
"""Logits. This bounds the copies that are made of them."""
_USUAL_NUCLEUS = 256


def choose(
    logits_RV: Tensor, rows: Sequence[int], requests: Sequence[Request], draws: Sequence[float]
) -> list[tuple[int, float]]:
    """A token and its log-probability for each request, from its row and its own uniform draw."""
    size = max(1, _AT_ONCE // logits_RV.shape[1])
    alike: dict[tuple[int, float, float, int], list[int]] = {}
    for index, (row, request) in enumerate(zip(rows, requests, strict=True)):
        key = (row - row % size, request.temperature, request.top_p, request.top_k)
        alike.setdefault(key, []).append(index)

    order, tokens, logprobs = [], [], []
    for (start, temperature, top_p, top_k), members in alike.items():
        own_rows, own_RV = [rows[i] - start for i in members], logits_RV[start : start + size]
        logprobs_RV = (own_RV if temperature in (0, 1) else own_RV / temperature).log_softmax(-1)
        if temperature == 0:
            chosen = own_RV.argmax(-1)[own_rows]
        else:
            probabilities_RV = _truncated(logprobs_RV.exp(), top_p, top_k)
            chosen = _drawn(probabilities_RV, own_rows, [draws[i] for i in members])
        order += members
        tokens.append(chosen)
        logprobs.append(logprobs_RV[own_rows, chosen])

    found = torch.cat(logprobs).cpu()
    if not found.isfinite().all():
        raise CallgroveError(
            "The model's logits are not finite, so its weights have diverged. "
            "Start again with a lower optim.lr."
        )
    results = zip(order, torch.cat(tokens).tolist(), found.tolist(), strict=True)
    return [(token, logprob) for _, token, logprob in sorted(results)]


def _drawn(probabilities_RV: Tensor, rows: list[int], draws: list[float]) -> Tensor:
    columns, taken = [], Counter[int]()
    for row in rows:
        columns.append(taken[row])
        taken[row] += 1
    cumulative_RV = probabilities_RV.cumsum_(-1)
    # Points lie in (0, total], so a token with no probability is never the first past one.
    points = cumulative_RV.new_ones((len(cumulative_RV), max(columns) + 1))
    points[rows, columns] = points.new_tensor([1 - draw for draw in draws])
    found = torch.searchsorted(cumulative_RV, points * cumulative_RV[:, -1:])
    return found[rows, columns].clamp(max=cumulative_RV.shape[1] - 1)


def _truncated(probabilities_RV: Tensor, top_p: float, top_k: int) -> Tensor:
    if top_p >= 1 and top_k == 0:
        return probabilities_RV
    vocabulary = probabilities_RV.shape[1]
    kept_RK, tokens_RK = probabilities_RV.topk(min(top_k or _USUAL_NUCLEUS, vocabulary))
    wanted_R1 = top_p * (kept_RK if top_k else probabilities_RV).sum(-1, keepdim=True)
    if not top_k and (kept_RK.sum(-1, keepdim=True) < wanted_R1).any():
        kept_RK, tokens_RK = probabilities_RV.topk(vocabulary)
    kept_RK = kept_RK.where(kept_RK.cumsum(-1) - kept_RK < wanted_R1, 0.0)
    return torch.zeros_like(probabilities_RV).scatter(1, tokens_RK, kept_RK)
