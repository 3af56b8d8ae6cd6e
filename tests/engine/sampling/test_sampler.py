import asyncio
import gc
import random
import weakref
from collections import Counter
from functools import cache
from unittest.mock import patch

import pytest
import support
import torch
from hypothesis import given
from hypothesis import strategies as st

import callgrove as cg
from callgrove.cluster import replica
from callgrove.cluster.role import Role
from callgrove.engine.sampling import choice, decoders, truncation
from callgrove.engine.sampling.drafts import Drafter, as_text
from callgrove.engine.sampling.sampler import BuiltinSampler
from callgrove.models.kernels import matmul
from callgrove.models.kernels.matmul import speed_up_linears
from callgrove.models.loading import ModelSpec, load_model
from callgrove.models.memory.free_memory import Memory
from callgrove.protocols import Request

prompts = st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=9), min_size=1, max_size=6)
model, network = cache(support.model), cache(support.network)


def tokens_computed(model):
    counts = []
    model.network.get_input_embeddings().register_forward_hook(
        lambda _, inputs, out: counts.append(inputs[0].numel())
    )
    return counts


@pytest.mark.parametrize("kind", support.ARCHITECTURES)
@given(
    prompts=prompts, cache_tokens=st.sampled_from([1, 30, 4096]), chunk=st.sampled_from([3, 128])
)
def test_greedy_equals_transformers_generate(kind, prompts, cache_tokens, chunk):
    requests = [Request(tuple(p), 3 + n, 0.0, n, frozenset({5, 6})) for n, p in enumerate(prompts)]
    with (
        patch.object(decoders, "block_size", lambda device: chunk),
        patch.object(decoders, "PREFILL_TOKENS", 2 * chunk),
    ):
        tree = support.generate(model(kind), requests, cache_tokens)
    flat = support.generate(model(kind, tree=False), requests)
    for request, *completions in zip(requests, tree, flat, strict=True):
        prompt = torch.tensor([request.prompt_ids])
        expected = network(kind).generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=request.max_tokens,
            do_sample=False,
            eos_token_id=[5, 6],
            pad_token_id=0,
        )[0, prompt.shape[1] :]
        for completion in completions:
            assert list(completion.ids) == expected.tolist()
            assert (completion.finish_reason == "stop") == (completion.ids[-1] in (5, 6))


@given(prompts=prompts, cache_tokens=st.sampled_from([1, 30, 60, 4096]))
def test_a_sample_depends_on_its_seed_and_not_on_its_company(prompts, cache_tokens):
    subject = model("mistral-window")
    requests = [Request(tuple(p), 8, 0.7, n) for n, p in enumerate(prompts * 4)]
    together = support.generate(subject, requests, cache_tokens)
    alone = support.generate(model("mistral-window", tree=False), requests)
    assert [c.ids for c in together] == [c.ids for c in alone]
    pairs = zip(requests, together, strict=True)
    turns = [support.turn(r.prompt_ids, c.ids, temperature=0.7) for r, c in pairs]
    for completion, scores in zip(
        together, support.learner(subject).compute_logprobs(turns), strict=True
    ):
        assert completion.logprobs == pytest.approx(scores, abs=1e-4)


def chi_square_is_small(counts, probabilities):
    total = sum(counts.values())
    statistic = sum((counts[k] - total * p) ** 2 / (total * p) for k, p in probabilities.items())
    freedom = len(probabilities) - 1
    return statistic < freedom + 4 * (2 * freedom) ** 0.5


def test_forked_samples_follow_the_model_and_are_independent():
    plain, temperature = support.network("llama", vocab_size=3), 1.5

    def next_token(*ids):
        return (plain(torch.tensor([ids])).logits[0, -1] / temperature).softmax(-1).tolist()

    first = next_token(1, 2)
    joint = {(a, b): first[a] * next_token(1, 2, a)[b] for a in range(3) for b in range(3)}
    requests = [Request((1, 2), 2, temperature, seed) for seed in range(8000)]
    samples = [c.ids for c in support.generate(support.model(vocab_size=3), requests)]
    assert chi_square_is_small(Counter(samples), joint)
    assert not chi_square_is_small(Counter(samples), dict.fromkeys(joint, 1 / 9))
    neighbours = Counter(zip(samples[::2], samples[1::2], strict=True))
    assert chi_square_is_small(
        neighbours, {(a, b): joint[a] * joint[b] for a in joint for b in joint}
    )


@pytest.mark.parametrize("first_look", [2, 256])
def test_top_k_and_top_p_keep_the_likeliest_tokens_and_whole_vocabulary_logprobs(
    first_look, monkeypatch
):
    monkeypatch.setattr(truncation, "_USUAL_NUCLEUS", first_look)
    logprobs = network("llama")(torch.tensor([[1, 2]])).logits[0, -1].log_softmax(-1).detach()
    best = logprobs.topk(3)
    for cut in ({"top_k": 3}, {"top_p": float(best.values.exp().sum()) - 1e-3}):
        done = support.generate(model(), [Request((1, 2), 1, 1.0, n, **cut) for n in range(200)])
        assert {c.ids[0] for c in done} == set(best.indices.tolist())
        assert done[0].logprobs[0] == pytest.approx(float(logprobs[done[0].ids[0]]), abs=1e-5)


@pytest.fixture
def no_drafts(monkeypatch):
    monkeypatch.setattr(decoders.TreeDecoder, "takes_drafts", False)


@pytest.mark.parametrize("temperature", [0.0, 0.3])
@pytest.mark.parametrize("kind", ["llama", "mistral-window"])
@support.on_cpu
def test_drafts_save_passes_and_change_no_reply(kind, temperature, monkeypatch):
    subject = support.model(kind, vocab_size=4)
    counts = tokens_computed(subject)
    requests = [
        Request((1, 2, 3, n % 3) * 3, 20 + n, temperature, n, frozenset({0} if n % 2 else ()))
        for n in range(6)
    ]
    drafted, passes = support.generate(subject, requests), len(counts)
    monkeypatch.setattr(decoders.TreeDecoder, "takes_drafts", False)
    plain = support.generate(subject, requests)
    assert passes < len(counts) - passes
    for ours, theirs in zip(drafted, plain, strict=True):
        assert (ours.ids, ours.finish_reason) == (theirs.ids, theirs.finish_reason)
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-5)


def test_guesses_that_fail_are_soon_given_up():
    drafter, text, draws = Drafter(), as_text(range(8)), random.Random(0)
    assert drafter.draft(text + text[:4], room=3, rows=1) == [4, 5, 6]
    for _ in range(2000):
        text = drafter.extended(text, draws.randrange(8))
    assert drafter.draft(text, room=9, rows=16) == []


@support.on_cpu
def test_no_row_drafts_unless_half_of_them_can():
    repeating = (as_text([*range(9), *range(8)]), 1)
    new = [(as_text(range(start, start + 9)), 1) for start in (10, 20)]
    assert Drafter().drafts([repeating, new[0]]) == {repeating: [8], new[0]: []}
    assert Drafter().drafts([repeating, *new]) == {}


def test_shared_prefixes_and_samples_that_agree_are_computed_once(no_drafts):
    subject = support.model()
    counts = tokens_computed(subject)
    support.generate(subject, [Request((7,) * 50 + (n % 2,), 4, 0.0, n) for n in range(16)])
    assert counts == [52, 2, 2, 2]


@support.on_cpu
def test_a_later_turn_joins_the_running_batch_and_finds_its_history_cached(no_drafts):
    subject = support.model()
    counts, sampler = tokens_computed(subject), BuiltinSampler(subject, 4096)

    async def two_turns():
        first = await sampler.generate(Request((7,) * 50, 2, 0.0, 0))
        await sampler.generate(Request((7,) * 50 + first.ids + (1, 2), 1, 0.0, 0))

    async def both():
        await asyncio.gather(two_turns(), sampler.generate(Request((8,), 5, 0.0, 0)))

    asyncio.run(both())
    assert counts == [51, 2, 1 + 3, 1, 1]


def test_rows_with_different_settings_are_chosen_as_they_would_be_alone(monkeypatch):
    monkeypatch.setattr(choice, "_AT_ONCE", 3 * support.VOCABULARY)
    cuts = [{}, {"top_k": 4}, {"top_p": 0.6}]
    requests = [Request((n % 8,), 3, n % 4 / 2, n, **cuts[n % 3]) for n in range(36)]
    together = support.generate(model(), requests)
    assert [c.ids for c in together] == [support.generate(model(), [r])[0].ids for r in requests]


def test_packed_weights_give_the_same_replies(monkeypatch):
    monkeypatch.setattr(matmul, "SMALLEST", 0)
    subject, requests = support.model("qwen2"), [Request((1, 2, n), 5, 1.0, n) for n in range(4)]
    speed_up_linears(subject.network)
    replies = (support.generate(one, requests) for one in (subject, model("qwen2")))
    for ours, plain in zip(*replies, strict=True):
        assert (ours.ids, ours.logprobs) == (plain.ids, pytest.approx(plain.logprobs, abs=1e-4))


@pytest.mark.parametrize(("memory", "is_copied"), [(2**34, True), (2**16, False)])
def test_frozen_weights_are_packed_only_where_memory_is_plentiful(monkeypatch, memory, is_copied):
    monkeypatch.setattr(matmul, "memory_of", lambda device: Memory(memory, memory))
    layer = torch.nn.Linear(256, 256).requires_grad_(False)
    speed_up_linears(layer)
    with matmul.keeping_copies(copies := matmul.Copies(layer)):
        outputs = layer(inputs := torch.randn(2, 256))
    assert bool(copies) == is_copied
    torch.testing.assert_close(outputs, inputs @ layer.weight.T + layer.bias)


def test_new_weights_drop_the_cache_and_the_packed_weights(monkeypatch):
    monkeypatch.setattr(matmul, "SMALLEST", 0)
    subject, request = support.model(), Request((1, 2, 3, 4), 3, 0.0, 0)
    speed_up_linears(subject.network)
    sampler = BuiltinSampler(subject, 4096)
    before = asyncio.run(sampler.generate(request))
    subject.network.model.layers[0].self_attn.v_proj.weight.data.neg_()
    sampler.publish(1)
    after = asyncio.run(sampler.generate(request))
    assert after.logprobs == support.generate(subject, [request])[0].logprobs != before.logprobs
    assert (before.versions, after.versions) == ((0, 0, 0), (1, 1, 1))


def test_a_replica_frees_its_weights_before_it_loads_others(tiny, tmp_path, monkeypatch):
    spec = ModelSpec(cg.Config(model=str(tiny), device=support.DEVICE, precision="fp32"))
    subject = replica.BuiltinReplica(None, spec, Role(tmp_path, True, False, None), 0)
    old, alive = weakref.ref(subject._model.network.lm_head), []

    def load(*args, **options):
        alive.append(old() is not None)
        return load_model(spec, trainable=False)

    monkeypatch.setattr(replica, "load_model", load)
    gc.collect()
    subject.load(tmp_path, 1)
    assert alive == [False]


def test_diverged_weights_fail_every_request_and_hang_none():
    subject = support.model()
    subject.network.lm_head.weight.data.fill_(torch.nan)
    with pytest.raises(cg.CallgroveError, match="not finite"):
        support.generate(subject, [Request((n,), 3, 1.0, n) for n in range(5)], cache_tokens=4)
