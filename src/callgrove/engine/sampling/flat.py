"""Next-token logits by the model's own forward and cache, batched as far as that is exact."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from enum import Enum
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import DynamicCache

from callgrove.engine.sampling.decoders import Row, slot_bytes
from callgrove.engine.sampling.flat_batch import FlatBatch, prefill
from callgrove.models.memory.budgets import Dimensions
from callgrove.models.model import TOLERANCE, Model
from callgrove.models.probe import rope_limits

_log = logging.getLogger(__name__)
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN's, which would make a plan for each token, as the keys are one longer each time."""


class Batching(Enum):
    """Which rows a model can decode in one pass."""

    ANY = "any rows together"
    SAME_PROMPT = "only the samples of one prompt together"
    """Such rows need no padding, and no knowledge of what is in the cache."""
    NONE = "one row at a time"


_probed: WeakKeyDictionary[Any, Batching] = WeakKeyDictionary()


class FlatDecoder:
    """Has `TreeDecoder`'s methods, for a model that cannot run on the tree.

    Samples of one prompt share its pass, and from then on each has a copy of its cache.
    """

    takes_drafts = False

    def __init__(self, model: Model, cache_tokens: int, batching: Batching | None = None) -> None:
        """Unless `batching` is set, the first step probes the model for it."""
        self._model, self._capacity, self._batching = model, cache_tokens, batching
        self._batches: list[FlatBatch] = []
        self._running: set[Row] = set()
        self._state_tokens: int | None = None
        """The memory of a row's recurrent state, in tokens. The first prompt shows it."""
        limits = rope_limits(model.network.config)
        self._switches = limits.steps
        """RoPE changes at these lengths, so rows on either side of one are batched apart."""
        self._scaled_past = limits.fixed_until or math.inf
        """A row that may pass this length is decoded alone."""

    def admit(self, waiting: Sequence[Row], running: Sequence[Row]) -> int:
        least = 0 if running else min(1, len(waiting))
        if self._state_tokens is None or self._batching is Batching.NONE:
            return least
        longest = max((row.limit for row in running), default=0)
        for count, row in enumerate(waiting):
            longest = max(longest, row.limit)  # Every row may be padded to it.
            needed = (len(running) + count + 1) * (longest + self._state_tokens)
            if needed > self._capacity or longest > self._scaled_past:
                return max(count, least)
        return len(waiting)

    def logits(self, rows: Sequence[Row]) -> tuple[Tensor, list[int]]:
        self._batching = self._batching or batching_of(self._model)
        self._running = set(rows)
        self._regroup()
        logits, index_of = [], dict[Row, int]()
        with sdpa_kernel(_KERNELS):
            for batch in self._batches:
                logits.append(batch.step(self._model))
                index_of |= {row: index for index, row in enumerate(batch.rows, len(index_of))}
            alike = defaultdict(list)
            for row in rows:
                if row not in index_of:
                    alike[tuple(row.tokens)].append(row)
            for index, samples in enumerate(alike.values(), len(index_of)):
                logits.append(self._start(samples))
                index_of |= dict.fromkeys(samples, index)
        return torch.cat(logits), [index_of[row] for row in rows]

    def experts_of(self, row: Row, first: int) -> None:
        """Routing is replayed only on the tree."""

    def retire(self, row: Row) -> None:
        self._running.discard(row)
        self._batches = [one for one in self._batches if not self._running.isdisjoint(one.rows)]

    def _start(self, samples: list[Row]) -> Tensor:
        batch, logits = prefill(self._model, samples[0])
        layers = Dimensions.of(self._model.network.config).layers
        self._state_tokens = -(-batch.state_bytes // (layers * slot_bytes(self._model)))
        if batch.cache is not None:  # A model that gives none reads every token again.
            batch.keep([0] * len(samples), samples, self._model.device)
            self._batches.append(batch)
        return logits

    def _regroup(self) -> None:
        """Drop the lines that are of no more use, and join the batches that can be joined."""
        joinable: dict[object, list[FlatBatch]] = defaultdict(list)
        for batch in self._batches:
            # A row that reaches a switch is computed anew, as its keys have the old frequencies.
            lines = [
                line
                for line, row in enumerate(batch.rows)
                if row in self._running and len(row.tokens) - 1 not in self._switches
            ]
            if lines:
                batch.keep(lines, [batch.rows[line] for line in lines], self._model.device)
                passed = sum(len(batch.rows[0].tokens) > switch for switch in self._switches)
                joinable[passed if self._batching is Batching.ANY else batch].append(batch)
        for first, *others in joinable.values():
            if others:
                first.merge(others)
        self._batches = [batches[0] for batches in joinable.values()]


def batching_of(model: Model) -> Batching:
    """The widest batching that gives the same logits as decoding one row at a time."""
    if model.network not in _probed:
        found = _probed[model.network] = _probe(model)
        if found is not Batching.ANY:
            _log.warning(
                "This model is not known to be exact in a padded batch, so the built-in sampler "
                "decodes %s. sampler.engine=vllm may be faster.",
                found.value,
            )
    return _probed[model.network]


def _probe(model: Model) -> Batching:
    long, short, *replies = (
        np.random.default_rng(seed).integers(model.vocabulary, size=size).tolist()
        for seed, size in enumerate((19, 3, 2, 2, 2))
    )
    samples = list(zip((short, long, long), replies, strict=True))
    batch, _ = prefill(model, Row(short, len(short)))
    config, candidates = model.network.config.get_text_config(), []
    # Llama 4 takes a token's place in the cache for its position, which shows only in long rows.
    if batch.is_joinable and not getattr(config, "attn_temperature_tuning", False):
        candidates.append(Batching.ANY)
    if type(batch.cache) is DynamicCache:  # A subclass may hold more than it reorders.
        candidates.append(Batching.SAME_PROMPT)
    if not candidates or model.device.type == "meta":  # It has no values to compare.
        return next(iter(candidates), Batching.NONE)
    alone = torch.cat([_decoded(model, Batching.NONE, [sample]) for sample in samples])
    for batching in candidates:
        errors = (_decoded(model, batching, samples) - alone).norm(dim=-1)
        if (errors <= TOLERANCE[model.dtype] * alone.norm(dim=-1)).all():
            return batching
    return Batching.NONE


def _decoded(
    model: Model, batching: Batching, samples: list[tuple[list[int], list[int]]]
) -> Tensor:
    """For each prompt and reply, the logits after every token of the reply, end to end."""
    decoder, found = FlatDecoder(model, 0, batching), []
    rows = [Row(list(prompt), len(prompt) + len(reply)) for prompt, reply in samples]
    decoder.logits(rows)
    for tokens in zip(*(reply for _, reply in samples), strict=True):
        for row, token in zip(rows, tokens, strict=True):
            row.tokens.append(token)
        logits, which = decoder.logits(rows)
        found.append(logits[which])
    return torch.cat(found, 1)
