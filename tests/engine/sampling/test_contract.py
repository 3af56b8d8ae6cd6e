"""What every sampler must do. A server's turn comes when its Python is named (docs/scaling.md)."""

import asyncio
import os
import re
import sys
import time
from contextlib import closing

import pytest
import support
import torch

import callgrove as cg
from callgrove.cluster.servers.sglang import SglangServer
from callgrove.cluster.servers.vllm import VllmServer
from callgrove.protocols import Needs, Request
from callgrove.records import Constraint
from callgrove.training.engine import Engine
from callgrove.training.setup.prepare import load_functions

PROMPT = tuple(range(5, 305))  # Several of a server's cache blocks.
OWN_END, VOCABULARY = 2, 320
DIGITS = Constraint('start: "n=" /[0-9]{5}/')
GRAMMARS = {"vllm": VllmServer.grammar_flags, "sglang": SglangServer.grammar_flags}
LORA = {"lora": {"rank": 4}}
SAMPLERS = {
    "in process": {},
    "worker": {"sampler": {"replicas": 1}},
    "worker, by disk, lora": {"sampler": {"replicas": 1, "transfer": "disk"}, **LORA},
    "sglang stand-in, direct": {"sampler": {"engine": "sglang", "transfer": "direct"}},
    "vllm stand-in, direct": {"sampler": {"engine": "vllm", "transfer": "direct"}},
    "sglang stand-in, lora": {"sampler": {"engine": "sglang"}, **LORA},
    **{name: {"sampler": {"engine": name}} for name in ("vllm", "sglang")},
    "vllm, direct": {"sampler": {"engine": "vllm", "transfer": "direct"}},
    **{f"{name}, lora": {"sampler": {"engine": name}, **LORA} for name in ("vllm", "sglang")},
}
SLOW = ("worker, by disk, lora", "vllm stand-in, direct", "sglang stand-in, lora")


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in SAMPLERS],
)
def engine(request, wide):
    settings = {"device": support.DEVICE, "precision": "fp32", **SAMPLERS[request.param]}
    config = cg.Config(model=wide, optimizer="torch.optim:SGD", **settings)
    if config.sampler.engine == "vllm" and sys.platform != "linux":
        pytest.skip("shared memory is for Linux")
    with pytest.MonkeyPatch.context() as patch:
        if "stand-in" in request.param:
            patch.setenv("PYTHONPATH", support.STAND_INS, prepend=os.pathsep)
        elif config.sampler.engine != "builtin":
            config = config.updated(support.real_server(config.sampler.engine))
        if config.sampler.engine != "builtin" and not config.lora.rank:
            args = [*config.sampler.args, *GRAMMARS[config.sampler.engine].split()]
            config = config.updated({"sampler.args": args})
        with closing(Engine(config, load_functions(config), trainable=True)) as started:
            started.samplers["policy"].publish(0)
            yield started


def start(engine, requests):
    async def everything():
        return await asyncio.gather(*map(engine.samplers.generate, requests))

    return engine.background.start(everything())


def generate(engine, *requests):
    return engine.background.wait(start(engine, requests), lambda: None)


def turn_of(request, completion):
    sampling = {"temperature": request.temperature or 1.0, "constraint": request.constraint}
    return support.turn(request.prompt_ids, completion.ids, **sampling)


def scores(engine, request, completion):
    engine.samplers.sleep()
    return torch.tensor(
        engine.learners["policy"].compute_logprobs([turn_of(request, completion)])[0]
    )


def assert_close(engine, actual, expected):
    limit = 1e-3 if engine.config.precision == "fp32" else 0.1
    assert (torch.as_tensor(actual) - expected).abs().mean() < limit


def change_weights(engine):
    example = cg.Example((support.turn(PROMPT, range(9, 19)),), (1.0,) * 10)
    engine.learners["policy"].accumulate(
        [example], lambda inputs: inputs.logprobs, Needs(reference=False)
    )
    engine.learners["policy"].step(1.0)


@pytest.mark.parametrize("temperature", [0, 0.6, 1.5])
def test_logprobs_are_the_learners_at_that_temperature(engine, temperature):
    (completion,) = generate(engine, request := Request(PROMPT, 12, temperature, seed=1))
    assert (len(completion.ids), completion.finish_reason) == (12, "length")
    assert completion.versions == (engine.learners["policy"].version,) * 12
    assert_close(engine, completion.logprobs, scores(engine, request, completion))


def test_logprobs_are_the_learners_under_a_grammar(engine):
    if engine.config.sampler.engine != "builtin" and engine.config.lora.rank:  # It has no flags.
        with pytest.raises(cg.InputError, match=r"needs its tokenizer and llguidance\. Set"):
            generate(engine, Request(PROMPT, 4, 1.0, 1, constraint=DIGITS))
        return
    request = Request(PROMPT, 12, 0.6, 1, frozenset({0}), constraint=DIGITS)
    (completion,) = generate(engine, request)
    assert re.fullmatch(r"n=\d{5}<\|im_end\|>", support.tokenizer().decode(completion.ids))
    assert_close(engine, completion.logprobs, scores(engine, request, completion))


def test_the_models_own_sampling_defaults_have_no_effect(engine):
    """Its files ask for top_k=1. Each seed has its own stream, and follows the distribution."""
    requests = [Request(PROMPT[:9], 1, 1.0, seed) for seed in range(200)]
    drawn = [completion.ids[0] for completion in generate(engine, *requests)]
    engine.samplers.sleep()
    turns = [support.turn(PROMPT[:9], [token]) for token in range(VOCABULARY)]
    logprobs = torch.tensor(engine.learners["policy"].compute_logprobs(turns))[:, 0]
    entropy = -(logprobs.exp() * logprobs).sum()
    spread = (logprobs.exp() * (logprobs + entropy) ** 2).sum().sqrt()
    assert abs(logprobs[drawn].mean() + entropy) < 4 * spread / len(drawn) ** 0.5


def test_greedy_and_top_k_of_one_take_the_likeliest(engine):
    greedy, narrow = generate(engine, Request(PROMPT, 1, 0, 1), Request(PROMPT, 1, 1, 2, top_k=1))
    engine.samplers.sleep()
    logprobs = torch.tensor(
        engine.learners["policy"].compute_logprobs(
            [support.turn(PROMPT, [n]) for n in range(VOCABULARY)]
        )
    )
    for completion in (greedy, narrow):
        assert_close(engine, logprobs[completion.ids[0]], logprobs.max())
        assert_close(engine, completion.logprobs or logprobs.max(), logprobs.max())


def test_only_our_stop_ids_stop_and_the_stop_id_is_kept(engine):
    stops = frozenset(range(300, 304))
    completions = generate(engine, *(Request(PROMPT[:9], 60, 2.0, n, stops) for n in range(24)))
    for completion in completions:
        assert stops.isdisjoint(completion.ids[:-1])
        assert len(completion.logprobs) == len(completion.ids)
        stopped = completion.ids[-1] in stops
        assert completion.finish_reason == ("stop" if stopped else "length")
        assert stopped or len(completion.ids) == 60
    assert {completion.finish_reason for completion in completions} == {"stop", "length"}
    assert any(OWN_END in completion.ids[:-1] for completion in completions)


def test_new_weights_replace_the_old_and_their_cache(engine):
    request = Request(PROMPT, 12, 1.0, seed=3)
    for _ in range(2):
        (before,) = generate(engine, request)
        engine.samplers.sleep()
        change_weights(engine)
        engine.samplers["policy"].publish(engine.learners["policy"].version)
        (after,) = generate(engine, request)
        assert set(after.versions) == {engine.learners["policy"].version}
        assert_close(engine, after.logprobs, scores(engine, request, after))
        assert (scores(engine, request, before) - torch.tensor(before.logprobs)).abs().mean() > 0.2


def test_weights_that_arrive_mid_reply_are_used_and_named(engine):
    if "workers" not in engine.facts or "share the" in engine.facts["workers"]:
        pytest.skip("it never samples while the learner works")
    request, old = Request(PROMPT, 600, 1.0, seed=4), engine.learners["policy"].version
    change_weights(engine)
    reply = start(engine, [request])
    time.sleep(0.2)
    engine.samplers["policy"].publish(old + 1)
    (completion,) = engine.background.wait(reply, lambda: None)
    assert list(completion.versions) == sorted(completion.versions)
    new = torch.tensor(completion.versions) == old + 1
    gaps = (scores(engine, request, completion) - torch.tensor(completion.logprobs)).abs()
    assert gaps[~new].mean() > 0.05
    if engine.config.sampler.engine == "builtin" or not engine.config.lora.rank:
        assert_close(engine, gaps[new], 0)  # A server keeps a reply on the adapter it began with.
