"""Batched decoding on the flat path, held against each model's own forward on one whole row."""

import asyncio
from functools import cache

import numpy as np
import pytest
import support
import torch

from callgrove.engine.sampling.decoders import Row, slot_bytes
from callgrove.engine.sampling.flat import Batching, FlatDecoder, batching_of
from callgrove.engine.sampling.sampler import BuiltinSampler
from callgrove.protocols import Request

DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 4.0, 5.0]}
LONGROPE = {
    "original_max_position_embeddings": 12,
    "rope_parameters": {"rope_type": "longrope", "rope_theta": 10000.0, **FACTORS},
}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
MODELS = {
    "llama": ({}, Batching.ANY),
    "qwen3_5_text": (DELTA, Batching.ANY),
    "qwen3_next": (DELTA | EXPERTS | {"shared_expert_intermediate_size": 16}, Batching.ANY),
    "bamba": (MAMBA | {"attn_layer_indices": [1]}, Batching.ANY),
    "falcon_h1": (MAMBA | {"mamba_d_ssm": 64}, Batching.ANY),
    "mamba": ({}, Batching.ANY),
    "mamba2": ({"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 8}, Batching.ANY),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, Batching.ANY),
    "gemma2": ({"attn_implementation": "eager", "sliding_window": 6}, Batching.ANY),
    "gpt_oss": ({"sliding_window": 6, "num_local_experts": 4}, Batching.ANY),
    "phi3": (LONGROPE, Batching.ANY),
    "llama4_text": (
        {"floor_scale": 24, "no_rope_layers": [1, 0], "intermediate_size_mlp": 48},
        Batching.SAME_PROMPT,
    ),
    # Its learned positions count the cache's columns, padding included.
    "bart": ({"decoder_layers": 2, "encoder_layers": 2, "init_std": 0.2}, Batching.SAME_PROMPT),
    # Its cache is of a class of its own.
    "minimax": ({"num_local_experts": 2}, Batching.NONE),
    # Its recurrent state is in its modules, where a second row would overwrite it.
    "recurrent_gemma": ({"block_types": ["recurrent", "attention"]}, Batching.NONE),
}


@cache
def model(kind):
    return support.model(kind, tree=False, **MODELS[kind][0])


def requests(lengths=(1, 4, 9, 14, 27), samples=2):
    random = np.random.default_rng(0)
    prompts = [tuple(random.integers(support.VOCABULARY, size=n).tolist()) for n in lengths]
    return [Request(p, 2 + 5 * n % 7, 1.0, n) for n, p in enumerate(prompts * samples)]


def passes_of(subject):
    with torch.inference_mode():
        batching_of(subject)
    shapes = []
    subject.network.get_input_embeddings().register_forward_hook(
        lambda _, inputs, out: shapes.append(tuple(inputs[0].shape))
    )
    return shapes


@torch.no_grad()
def own_logprobs(network, prompt, reply):
    """Each from a pass of its own, since with some models a pass depends on its length."""
    rows = (torch.tensor([prompt + reply[:n]], device=network.device) for n in range(len(reply)))
    logits = torch.stack([network(row, use_cache=False).logits[0, -1] for row in rows])
    return logits.log_softmax(-1)[range(len(reply)), reply].tolist()


@pytest.mark.parametrize("kind", MODELS)
def test_rows_that_join_and_leave_get_the_models_own_logprobs(kind):
    subject, asked = model(kind), requests()
    replies = support.generate(subject, asked, cache_tokens=250)
    assert batching_of(subject) is MODELS[kind][1]
    for request, reply in zip(asked, replies, strict=True):
        expected = own_logprobs(subject.network, request.prompt_ids, reply.ids)
        assert reply.logprobs == pytest.approx(expected, abs=2e-4)


def test_a_row_that_dynamic_scaling_reaches_does_not_change_the_others():
    subject = support.model(tree=False, rope_parameters=DYNAMIC, max_position_embeddings=24)
    asked = requests()
    shapes, together = passes_of(subject), support.generate(subject, asked)
    assert max(rows for rows, _ in shapes) > 1
    for request, reply in zip(asked, together, strict=True):
        if len(request.prompt_ids) + request.max_tokens <= 24:
            expected = own_logprobs(subject.network, request.prompt_ids, reply.ids)
            assert reply.logprobs == pytest.approx(expected, abs=2e-4)


def test_a_prompt_is_computed_once_and_all_rows_decode_in_one_pass():
    subject = support.model("qwen3_5_text", tree=False, **DELTA)
    shapes = passes_of(subject)
    asked = [Request((length,) * length, 4, 1.0, n) for length in (5, 9) for n in range(8)]
    support.generate(subject, asked)
    # The first row starts alone, to show how much state a row has.
    assert shapes == [(1, 5), (1, 1), (1, 5), (1, 9), (16, 1), (16, 1), (15, 1)]


@pytest.mark.parametrize("kind", ["llama", "mamba2", "falcon_h1"])
def test_the_cache_with_its_padding_and_recurrent_state_stays_within_its_tokens(kind):
    subject, held = support.model(kind, tree=False, **MODELS[kind][0]), []
    shapes = passes_of(subject)

    async def sample():
        sampler = BuiltinSampler(subject, 150)

        def note(ids):
            layers = [layer for one in sampler._decoder._batches for layer in one.cache.layers]
            values = [value for layer in layers for value in vars(layer).values()]
            values += [one for value in values if isinstance(value, dict) for one in value.values()]
            held.append(sum(v.nbytes for v in values if torch.is_tensor(v) and v.dim()))
            return False

        asked = (Request(r.prompt_ids, r.max_tokens, 1.0, r.seed, listener=note) for r in many)
        await asyncio.gather(*map(sampler.generate, asked))

    many = requests(samples=6)
    asyncio.run(sample())
    allowed = 150 * subject.network.config.num_hidden_layers * slot_bytes(subject)
    assert allowed / 3 < max(held) <= allowed
    assert max(rows for rows, _ in shapes) > 2


@torch.inference_mode()
def test_padding_goes_when_the_longest_row_does():
    decoder = FlatDecoder(model("llama"), 4096)
    rows = [Row([1] * 3, 10), Row([2] * 30, 40)]
    for step in range(3):
        decoder.logits(rows)
        for row in rows:
            row.tokens.append(step)
    decoder.retire(rows.pop())
    decoder.logits(rows)
    (batch,) = decoder._batches
    assert batch.cache.layers[0].keys.shape[::2] == (1, 6)
