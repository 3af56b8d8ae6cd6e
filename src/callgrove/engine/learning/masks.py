"""The masks that constrained turns were sampled under, made again from their grammars.

E: entries (one per sampled id), R: rows of logits, M: distinct masks, S: a slice of the vocabulary.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from callgrove.chat.constraints.matching import Cursor, table_of
from callgrove.errors import InputError
from callgrove.models.model import Model
from callgrove.models.tree.trie import Ids
from callgrove.records import Turn

_RULED_OUT = -1e9
"""It is finite, so that an entropy's terms are 0 times a number, and never NaN."""


class Masks:
    def __init__(self, model: Model, turns: Sequence[Turn]) -> None:
        places: dict[bytes | None, int] = {}
        masks = (mask for turn in turns for mask in _replayed(model, turn))
        self.which_E = np.array([places.setdefault(mask, len(places)) for mask in masks], np.int64)
        # One more byte stands for all ids past the tokenizer's, however many the head has.
        width = 8 * max(len(mask or b"") for mask in places) + 8
        self._model, self._table = model, model.tensor(table_of(list(places), width))

    def of_rows(self, entries_R: Ids | slice, first_id: int) -> Callable[[Tensor, int], Tensor]:
        """A function of these entries' logits, and of their first column after `first_id`."""
        which_R = self._model.tensor(self.which_E[entries_R])

        def masked(logits_RS: Tensor, start: int) -> Tensor:
            ids_S = torch.arange(logits_RS.shape[1], device=which_R.device) + first_id + start
            bytes_MS = self._table[:, (ids_S // 8).clamp(max=self._table.shape[1] - 1)]
            ruled_out_MS = (bytes_MS & (1 << ids_S % 8).byte()) == 0
            return logits_RS.masked_fill(ruled_out_MS[which_R], _RULED_OUT)

        return masked


def _replayed(model: Model, turn: Turn) -> Iterator[bytes | None]:
    """What was allowed in place of each sampled id. None stands for everything."""
    if turn.constraint is None:
        yield from [None] * len(turn.sampled_ids)
        return
    ids, forced_from = list(turn.added_ids), turn.constraint.forced_from
    cursor = Cursor(model.lexicon, turn.constraint, ids)
    for place, token in enumerate(turn.sampled_ids):
        mask = b"" if forced_from is not None and place >= forced_from else cursor.allowed()
        # A forced id is the only one. A given reply may spell fixed text in other ids than ours.
        if token // 8 >= len(mask) or not mask[token // 8] >> token % 8 & 1:
            mask = (1 << token).to_bytes(token // 8 + 1, "little")
        yield mask
        ids.append(token)
    if error := cursor.error:
        raise InputError(f"A turn's ids do not fit its constraint, with this tokenizer: {error}")
