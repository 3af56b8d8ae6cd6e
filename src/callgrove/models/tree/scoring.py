"""How a layer turns queries and keys into weights, soft caps and sinks included.

B: blocks, H: heads of keys, G: heads of queries for each, Q: queries, K: keys, D: head size.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_MOST_SCORES = 2**26
"""Past this many, scores are made for one head of keys at a time."""


@dataclass(frozen=True)
class Scoring:
    scale: float
    window: int | None = None
    cap: float | None = None
    """Scores are squashed to within this, as in Gemma 2."""
    sinks: Tensor | None = None
    """For each head of queries, the score of a key with no value, as in gpt-oss."""

    def capped(self, scores: Tensor) -> Tensor:
        return torch.tanh(scores / self.cap) * self.cap if self.cap else scores

    def attend(self, query: Tensor, key_BHKD: Tensor, value_BHKD: Tensor, mask: Tensor) -> Tensor:
        """The heads that share keys may be apart, or folded into one with their queries in turn."""
        (_, heads, queries, _), groups = query.shape, key_BHKD.shape[1]
        if not self.cap and self.sinks is None:
            return scaled_dot_product_attention(
                query, key_BHKD, value_BHKD, mask, scale=self.scale, enable_gqa=heads > groups
            )
        query_BHGQD, outputs = query.unflatten(1, (groups, -1)), []
        sinks_HGQ1 = None
        if self.sinks is not None:
            each = self.sinks.float().repeat_interleave(heads * queries // len(self.sinks))
            sinks_HGQ1 = each.view(groups, -1, queries, 1)
        step = groups if query[..., 0].numel() * key_BHKD.shape[2] <= _MOST_SCORES else 1
        # No fused kernel takes these, and scores that are rounded to bf16 would be too coarse.
        with torch.autocast("cpu" if query.is_meta else query.device.type, enabled=False):
            for own in (slice(first, first + step) for first in range(0, groups, step)):
                key, value = key_BHKD[:, own].float(), value_BHKD[:, own].float()
                scores = torch.einsum("bhgqd,bhkd->bhgqk", query_BHGQD[:, own].float(), key)
                scores = self.capped(scores * self.scale) + mask.unsqueeze(-3)
                weights = softmax(scores, None if sinks_HGQ1 is None else sinks_HGQ1[own])
                outputs.append(torch.einsum("bhgqk,bhkd->bhgqd", weights, value))
        return torch.cat(outputs, 1).flatten(1, 2).to(query.dtype)


def softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is None:
        return scores.softmax(-1)
    return (scores - torch.logaddexp(scores.logsumexp(-1, keepdim=True), sinks)).exp()
