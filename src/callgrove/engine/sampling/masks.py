"""Rule out the ids that a request's grammar does not allow. R: rows, V: vocabulary."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from callgrove.chat.constraints.matching import Cursor, table_of


def masked(
    logits_RV: Tensor, rows: Sequence[int], cursors: Sequence[Cursor | None]
) -> tuple[Tensor, list[int]]:
    """New logits, and each request's row. Requests share one if their masks are the same too."""
    keys = [(row, c.allowed() if c else None) for row, c in zip(rows, cursors, strict=True)]
    places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
    device, width = logits_RV.device, logits_RV.shape[1]
    table = table_of([mask for _, mask in places], width)
    if logits_RV.is_cpu:  # NumPy is many times faster at this.
        allowed_RV = torch.from_numpy(np.unpackbits(table, 1, width, "little"))
    else:  # Packed, they are an eighth of the size to send.
        bits = 1 << torch.arange(8, dtype=torch.uint8, device=device)
        allowed_RV = (torch.from_numpy(table).to(device)[..., None] & bits).flatten(1)[:, :width]
    own_RV = logits_RV[torch.tensor([row for row, _ in places], device=device)]
    return own_RV.masked_fill_(allowed_RV == 0, -torch.inf), [places[key] for key in keys]
