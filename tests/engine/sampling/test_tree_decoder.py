"""What the tree's decoder asks of a GPU, and that its padding and eviction change no result."""

from dataclasses import replace
from functools import cache
from unittest.mock import PropertyMock, patch

import decoding
import numpy as np
import pytest
import support
import torch

from callgrove.engine.sampling import decoders
from callgrove.engine.sampling.decoders import Row, TreeDecoder
from callgrove.models.tree import paged

model, network = cache(support.model), cache(support.network)


def conversations(random, count):
    """Prompts that begin alike to any depth, some of them equal."""
    prompts = [[1]]
    for _ in range(count):
        earlier = prompts[random.integers(len(prompts))]
        kept = earlier[: random.integers(1, len(earlier) + 3)]
        prompts.append(kept + random.integers(3, size=random.choice([0, 1, 5, 40])).tolist())
    return prompts


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize(("kind", "capacity"), [("qwen3-mixed", 130), ("llama", 400)])
@torch.inference_mode()
def test_logits_are_the_models_own_while_rows_join_leave_and_are_evicted(
    kind, capacity, as_on_a_gpu, monkeypatch
):
    monkeypatch.setattr(decoders, "block_size", lambda device: 36)
    monkeypatch.setattr(decoders, "PREFILL_TOKENS", 80)
    monkeypatch.setattr(paged, "_FEWEST_KEYS", 8)
    monkeypatch.setattr(paged, "_FEWEST_PAIRS", 512)
    monkeypatch.setattr(paged, "GATHERED_BYTES", dict.fromkeys(paged.GATHERED_BYTES, 2**14))
    subject, own, random = model(kind), network(kind), np.random.default_rng(0)
    monkeypatch.setattr(torch, "empty", garbage)  # Memory that was never written may hold anything.
    decoder, running, longest = TreeDecoder(subject, capacity), [], 0
    waiting = [Row(p, len(p) + random.integers(1, 7)) for p in conversations(random, 60)]
    while waiting or running:
        count = decoder.admit(waiting[: 12 - len(running)], running)
        running, waiting = running + waiting[:count], waiting[count:]
        with patch.object(torch.Tensor, "is_cpu", PropertyMock(return_value=not as_on_a_gpu)):
            logits, which = decoder.logits(running)
        assert len(logits) == len({tuple(row.tokens) for row in running})
        for row, index in zip(list(running), which, strict=True):
            expected = own(torch.tensor([row.tokens]), use_cache=False).logits[0, -1]
            torch.testing.assert_close(logits[index].cpu(), expected, atol=1e-4, rtol=0)
            row.tokens.append(int(random.integers(2)))
            longest = max(longest, row.limit)
            if len(row.tokens) == row.limit:
                decoder.retire(row)
                running.remove(row)
    assert decoder._cache.held == 0
    rooms = {len(tensor) for layer in decoder._cache._layers.values() for tensor in layer}
    assert rooms == {max(capacity, longest)}


@pytest.mark.parametrize(("kind", "capacity"), [("qwen3-mixed", 130), ("llama", 400)])
@torch.inference_mode()
def test_so_are_a_drafts_whether_it_is_kept_or_not(kind, capacity, monkeypatch):
    monkeypatch.setattr(decoders, "block_size", lambda device: 3)
    monkeypatch.setattr(decoders, "PREFILL_TOKENS", 20)
    monkeypatch.setattr(torch, "empty", garbage)
    subject, own, random = model(kind), network(kind), np.random.default_rng(0)
    decoder, running = TreeDecoder(subject, capacity), []
    waiting = [Row(p, len(p) + random.integers(1, 14)) for p in conversations(random, 60)]
    while waiting or running:
        count = decoder.admit(waiting[: 12 - len(running)], running)
        running, waiting = running + waiting[:count], waiting[count:]
        for row in running:
            length = random.integers(min(5, row.limit - len(row.tokens)))
            row.draft = random.integers(2, size=length).tolist()
        logits, which = decoder.logits(running)
        for row, index in zip(list(running), which, strict=True):
            count = 1 + len(row.draft)
            expected = own(torch.tensor([row.tokens + row.draft]), use_cache=False).logits[0]
            torch.testing.assert_close(
                logits[index:][:count].cpu(), expected[-count:], atol=1e-4, rtol=0
            )
            row.tokens += [*row.draft[: random.integers(count)], int(random.integers(2))]
            if len(row.tokens) == row.limit:
                decoder.retire(row)
                running.remove(row)
    assert decoder._cache.held == 0


def garbage(size, dtype=torch.float32, **options):
    return torch.full(size, torch.nan if dtype.is_floating_point else -1, dtype=dtype, **options)


@torch.inference_mode()
def test_the_least_recently_used_prefix_is_the_one_evicted():
    subject, computed = support.model(), []
    subject.network.get_input_embeddings().register_forward_hook(
        lambda _, inputs, out: computed.append(inputs[0].numel())
    )
    decoder = TreeDecoder(subject, 25)
    for token in (1, 2, 1, 3, 1, 2):
        row = Row([token] * 10, 11)
        decoder.logits([row])
        decoder.retire(row)
    assert computed == [10, 10, 1, 10, 1, 10]


def test_a_long_generation_shows_attention_few_shapes_and_sends_the_device_little():
    steps, length = 150, 1000
    asked = list(decoding.requests(96, 8, length, steps // 2, ragged=True))
    found = decoding.measure(asked, 6 * length + 48 * steps, steps)
    assert found["shapes"] <= 16
    assert found["layer_calls"] <= 3
    assert found["sent_kb"] < 16


def test_a_shared_prompt_is_read_about_once_in_calls_of_bounded_size():
    asked = list(decoding.requests(256, 8, 3000, 5, ragged=False))
    found = decoding.measure(asked, 2**17, 5)
    assert 32 * 3000 < found["layer_keys_read"] < 32 * 3000 * 1.1
    gathered = found["layer_keys_read"] * 2 * decoding.KEY_HEADS * decoding.HEAD_SIZE * 2
    assert 1 < gathered / paged.GATHERED_BYTES["accelerator"] <= found["layer_calls"] <= 2


def test_groups_that_share_their_tools_are_read_in_small_blocks():
    asked = decoding.requests(256, 8, 500, 3, ragged=False)
    tools = tuple(range(1000)) * 3
    found = decoding.measure([replace(r, prompt_ids=tools + r.prompt_ids) for r in asked], 2**17, 3)
    # Four groups make a block. Its 5,000 keys and its replies are padded to 6,144.
    assert (found["layer_calls"], found["layer_keys_read"]) == (1, 8 * 6144)
