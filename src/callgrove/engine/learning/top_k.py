"""The log-probabilities of K further ids at each position, beside that of the sampled one.

For turns that have a `top`, an entry's output is a row of 1 + 2K numbers: the sampled id's
log-probability, those of the K ids, and the ids themselves, which fp32 holds exactly.
E: entries, R: rows of logits, K: ids, D: width, V: vocabulary, S: a slice of it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from callgrove.engine.learning.logits import Entries, SlicedLogprobs
from callgrove.models.kernels.matmul import product
from callgrove.records import TopK, Turn


def sliced_with_top(
    hidden_RD: Tensor, head: tuple[Tensor, Any], entries: Entries, turns: Sequence[Turn], first: int
) -> tuple[Tensor, Tensor]:
    """Each entry's row, and each row of logits' entropy. `first` is this rank's first id."""
    top, ids_EK = _asked(turns, hidden_RD.device)
    if ids_EK is None:
        ids_EK = _likeliest(hidden_RD, head, entries, top, first)[entries.rows_E]
    targets_EK = torch.cat([entries.targets_E[:, None], ids_EK - first], 1)
    rows_E = entries.rows_E.repeat_interleave(1 + top.k)
    wider = replace(entries, rows_E=rows_E, targets_E=targets_EK.flatten())
    logprobs, entropy_R = SlicedLogprobs.apply(hidden_RD, *head, wider)  # type: ignore[no-untyped-call]
    return torch.cat([logprobs.view(-1, 1 + top.k), ids_EK.float()], 1), entropy_R


def whole_with_top(logprobs_EV: Tensor, sampled_E: Tensor, turns: Sequence[Turn]) -> Tensor:
    """The same rows, for a model whose logits can only be had whole."""
    top, ids_EK = _asked(turns, logprobs_EV.device)
    if ids_EK is None:
        ids_EK = logprobs_EV[:, : top.vocabulary].topk(top.k).indices
    return torch.cat([sampled_E[:, None], logprobs_EV.gather(1, ids_EK), ids_EK.float()], 1)


def _asked(turns: Sequence[Turn], device: torch.device) -> tuple[TopK, Tensor | None]:
    tops = [turn.top for turn in turns if turn.top]
    if tops[0].ids is None:
        return tops[0], None
    return tops[0], torch.from_numpy(np.concatenate([top.ids for top in tops])).to(device).long()


@torch.no_grad()
def _likeliest(
    hidden_RD: Tensor, head: tuple[Tensor, Any], entries: Entries, top: TopK, first: int
) -> Tensor:
    hidden_RD = hidden_RD.to(entries.dtype)
    best_RK = hidden_RD.new_full((len(hidden_RD), top.k), -torch.inf, dtype=torch.float32)
    ids_RK = torch.zeros_like(best_RK, dtype=torch.int64)

    def keep_best(logits: Sequence[Tensor], ids: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        values_RK, columns_RK = torch.cat([*logits], 1).topk(top.k)
        return values_RK, torch.cat([*ids], 1).gather(1, columns_RK)

    for part in entries.slices(len(head[0])):
        logits_RS = entries.logits(product(hidden_RD, *entries.cut(*head, part)), part)
        ids_S = first + part.start + torch.arange(logits_RS.shape[1], device=logits_RS.device)
        logits_RS = logits_RS.masked_fill(ids_S >= top.vocabulary, -torch.inf)
        best_RK, ids_RK = keep_best([best_RK, logits_RS], [ids_RK, ids_S.expand_as(logits_RS)])
    if entries.peers is None:
        return ids_RK
    ranks = range(dist.get_world_size(entries.peers))
    logits, ids = ([torch.empty_like(own) for _ in ranks] for own in (best_RK, ids_RK))
    dist.all_gather(logits, best_RK, entries.peers)
    dist.all_gather(ids, ids_RK, entries.peers)
    return keep_best(logits, ids)[1]
