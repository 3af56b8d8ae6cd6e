"""The checkpoints that vLLM refuses unless it is told how, on a stand-in that refuses them too."""

import asyncio
import os
from contextlib import contextmanager

import families
import pytest
import support

import callgrove as cg
from callgrove.cluster.servers.server import Role
from callgrove.cluster.servers.vllm import VllmServer
from callgrove.models.loading import ModelSpec, load_model
from callgrove.protocols import Request

HELD = 2048
"""By the stand-in's cache."""


@contextmanager
def serving(network, folder, args=""):
    network.save_pretrained(folder)
    config = cg.Config(model=str(folder), device="cpu", sampler={"engine": "vllm", "args": args})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", support.STAND_INS, prepend=os.pathsep)
        patch.setattr(VllmServer, "_exit_with", lambda *_: None)  # It would end this process too.
        server = VllmServer(None, ModelSpec(config), Role(folder, False, False, None), 0)
        try:
            yield server
        finally:
            server._child.kill()
            server._child.wait()
            server._control.close()


def test_a_multimodal_checkpoint_is_served_as_its_language_model(tmp_path):
    network = families._network(families.FAMILIES["gemma3"], 64)
    network.config.text_config.max_position_embeddings = HELD
    with serving(network, tmp_path) as server:
        assert len(asyncio.run(server.generate(Request((5, 6), 3, 1.0, 0))).ids) == 3


def test_routed_experts_come_as_the_built_in_sampler_gives_them(tmp_path):
    request = Request((5, 6, 7, 8), 3, 0.0, 0, experts_from=2)
    network = support.network("mixtral", num_local_experts=4)
    with serving(network, tmp_path, "--enable-return-routed-experts") as server:
        served = asyncio.run(server.generate(request))
    own = load_model(ModelSpec(cg.Config(model=str(tmp_path), precision="fp32")), trainable=False)
    assert served.experts.shape == (4, 2, 2)
    assert served.experts.tolist() == support.generate(own, [request])[0].experts.tolist()


def test_a_context_that_the_cache_cannot_hold_is_served_and_nothing_is_cut(tmp_path, caplog):
    async def ask(server):
        prompt, every_id = (5,) * (HELD - 4), frozenset(range(support.VOCABULARY))
        fitting = await server.generate(Request(prompt, 4, 1.0, 0))
        assert (len(fitting.ids), fitting.finish_reason) == (4, "length")
        ending = await server.generate(Request(prompt, 100, 1.0, 0, every_id))
        assert ending.finish_reason == "stop"
        for request in (Request(prompt, 5, 1.0, 0), Request((5,) * HELD, 1, 1.0, 0)):
            with pytest.raises(cg.ContextFull, match=f"within the {HELD} that vllm holds"):
                await server.generate(request)

    with serving(support.network("llama", max_position_embeddings=262144), tmp_path) as server:
        asyncio.run(ask(server))
    assert f"holds {HELD} tokens of the model's context of 262144" in caplog.text
