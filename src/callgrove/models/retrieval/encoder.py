"""Turn texts into the embeddings that sentence-transformers gives, with transformers alone."""

import logging
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from callgrove.models.metadata import load_tokenizer
from callgrove.models.pretrained import load_encoder
from callgrove.models.retrieval.layout import Layout

Ids = tuple[int, ...]
_TOKENS_AT_ONCE = 1024
_log = logging.getLogger(__name__)


class Encoder:
    """In the names of tensors, N is texts, T is tokens and D is an embedding's width."""

    def __init__(self, name: str, device: torch.device | str = "cpu") -> None:
        self.layout, self._tokenizer = Layout.of(name), load_tokenizer(name)
        self.network = load_encoder(name).to(device)
        positions = getattr(self.network.config, "max_position_embeddings", -1)
        limits = [limit for limit in (self._tokenizer.model_max_length, positions) if limit > 0]
        self._max_tokens = self.layout.max_tokens or min(limits)
        self._tokenizing, self._has_warned = threading.Lock(), False

    def query_ids(self, texts: Sequence[str]) -> list[Ids]:
        return self._ids([self.layout.query_prompt + text for text in texts])

    def tool_ids(self, texts: Sequence[str]) -> list[Ids]:
        return self._ids([self.layout.tool_prompt + text for text in texts])

    def embed(self, sequences: Sequence[Ids], *, recompute: bool = False) -> Tensor:
        """With `recompute`, the backward pass holds the activations of one batch at a time."""
        order = sorted(range(len(sequences)), key=lambda place: len(sequences[place]))
        parts = [
            checkpoint(self._pooled, batch, use_reentrant=False)
            if recompute
            else self._pooled(batch)
            for batch in _batches([sequences[place] for place in order])
        ]
        embeddings_ND = torch.cat(parts)[torch.tensor(order).argsort()]
        return normalize(embeddings_ND, dim=-1) if self.layout.normalises else embeddings_ND

    def vectors(self, sequences: Sequence[Ids], *, recompute: bool = False) -> Tensor:
        """Embeddings whose dot products are the model's similarities."""
        embeddings_ND = self.embed(sequences, recompute=recompute)
        return normalize(embeddings_ND, dim=-1) if self.layout.cosine else embeddings_ND

    def save(self, folder: Path) -> None:
        self.network.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)
        self.layout.save(folder)

    def _ids(self, texts: list[str]) -> list[Ids]:
        if self.layout.lower_case:
            texts = [text.lower() for text in texts]
        with self._tokenizing:  # A tokenizer keeps its truncation as state.
            rows = self._tokenizer(texts, truncation=True, max_length=self._max_tokens).input_ids
        if not self._has_warned and self._max_tokens in map(len, rows):
            self._has_warned = True
            _log.warning(
                "The retriever reads only the first %d tokens of a long request or tool. The "
                "policy is still shown all of it.",
                self._max_tokens,
            )
        # With a tokenizer that adds no special token, an empty text would have nothing to pool.
        return [tuple(row) or (self._tokenizer.pad_token_id or 0,) for row in rows]

    def _pooled(self, batch: Sequence[Ids]) -> Tensor:
        device, pad_id = self.network.device, self._tokenizer.pad_token_id or 0
        ids_NT = pad_sequence(list(map(torch.tensor, batch)), True, pad_id).to(device)
        lengths_N = torch.tensor(list(map(len, batch)), device=device)
        mask_NT = torch.arange(ids_NT.shape[1], device=device) < lengths_N[:, None]
        outputs = self.network(input_ids=ids_NT, attention_mask=mask_NT.long())
        hidden_NTD: Tensor = outputs.last_hidden_state.float()
        match self.layout.pooling:
            case "cls":
                return hidden_NTD[:, 0].clone()  # A view would keep all of the hidden states.
            case "lasttoken":
                return hidden_NTD[torch.arange(len(batch)), lengths_N - 1]
            case "max":
                return hidden_NTD.masked_fill(~mask_NT[..., None], -torch.inf).amax(1)
        return (hidden_NTD * mask_NT[..., None]).sum(1) / lengths_N[:, None]


def _batches(by_length: Sequence[Ids]) -> Iterator[list[Ids]]:
    batch: list[Ids] = []
    for ids in by_length:
        if batch and (len(batch) + 1) * len(ids) > _TOKENS_AT_ONCE:
            yield batch
            batch = []
        batch.append(ids)
    yield batch
