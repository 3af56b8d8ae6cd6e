"""Choose next tokens from logits. V: vocabulary."""

from collections.abc import Sequence

import torch
from torch import Tensor

from callgrove.errors import CallgroveError
from callgrove.protocols import Request


def choose(
    logits_RV: Tensor, rows: Sequence[int], requests: Sequence[Request], draws: Sequence[float]
) -> list[tuple[int, float]]:
    """A token and its log-probability for each request, from its row and its own uniform draw."""
    sharing: dict[tuple[int, float, float, int], list[int]] = {}
    for index, (row, request) in enumerate(zip(rows, requests, strict=True)):
        settings = (row, request.temperature, request.top_p, request.top_k)
        sharing.setdefault(settings, []).append(index)

    order, tokens, logprobs = [], [], []
    for (row, temperature, top_p, top_k), members in sharing.items():
        logprobs_V = (logits_RV[row] / (temperature or 1.0)).log_softmax(-1)
        if temperature == 0:
            chosen = logits_RV[row].argmax().expand(len(members))
        else:
            cumulative_V = _truncated(logprobs_V.exp(), top_p, top_k).cumsum(-1)
            # Points lie in (0, total], so a token with no probability is never the first past one.
            points = cumulative_V.new_tensor([1 - draws[i] for i in members]) * cumulative_V[-1]
            chosen = torch.searchsorted(cumulative_V, points).clamp(max=len(cumulative_V) - 1)
        order += members
        tokens.append(chosen)
        logprobs.append(logprobs_V[chosen])

    if not torch.cat(logprobs).isfinite().all():
        raise CallgroveError(
            "The model's logits are not finite, so its weights have diverged. "
            "Start again with a lower optim.lr."
        )
    results = zip(order, torch.cat(tokens).tolist(), torch.cat(logprobs).tolist(), strict=True)
    return [(token, logprob) for _, token, logprob in sorted(results)]


def _truncated(probabilities_V: Tensor, top_p: float, top_k: int) -> Tensor:
    if top_p >= 1 and top_k == 0:
        return probabilities_V
    kept, tokens = probabilities_V.topk(min(top_k or len(probabilities_V), len(probabilities_V)))
    kept = torch.where(kept.cumsum(-1) - kept < top_p * kept.sum(), kept, 0.0)
    return torch.zeros_like(probabilities_V).scatter(0, tokens, kept)
