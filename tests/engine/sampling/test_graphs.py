"""Recorded passes, with a stand-in for CUDA's graphs. tests/test_gpu.py has the real ones."""

import asyncio
import gc
from unittest.mock import MagicMock

import pytest
import support
import torch
from unusual_models import ON_TREE

from callgrove.engine.sampling import graphs
from callgrove.engine.sampling.sampler import BuiltinSampler
from callgrove.models.kernels.matmul import speed_up_linears
from callgrove.protocols import Request
from callgrove.util.private_apis import intercepting_operators


class Graph:
    """Runs the operators that it saw again, on the same tensors, and none of the Python."""

    def capture_begin(self, pool, capture_error_mode):
        self._seen, self._mode = [], intercepting_operators(self._see)
        self._mode.__enter__()

    def capture_end(self):
        self._mode.__exit__(None, None, None)

    def _see(self, operator, args, kwargs):
        self._seen.append((operator, args, kwargs, result := operator(*args, **kwargs)))
        return result

    def replay(self):
        for operator, args, kwargs, result in self._seen:
            again = operator(*args, **kwargs)
            if torch.is_tensor(again) and again.data_ptr() != result.data_ptr():
                result.copy_(again)


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    for name in "Stream", "stream", "current_stream", "graph_pool_handle":
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(graphs, "SIZES", (4, 16))


def replies(sampler):
    async def all_of_them():
        requests = [Request((1 + n % 3, n % 2, 3), 2 + 2 * n, 1.0, n) for n in range(10)]
        return await asyncio.gather(*map(sampler.generate, requests))

    return asyncio.run(all_of_them())


@support.on_cpu
@pytest.mark.parametrize("kind", ["llama", "qwen3-mixed", "gemma2"])
def test_recorded_passes_change_no_reply_and_follow_the_weights(kind, monkeypatch):
    model = support.model(kind, **ON_TREE.get(kind, {}))
    speed_up_linears(model.network)
    plain = BuiltinSampler(model, 4096)
    monkeypatch.setattr(graphs.Graphs, "of", graphs.Graphs)
    recorded, passes = BuiltinSampler(model, 4096), []
    model.network.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    for version in range(2):
        for parameter in model.trained.values():
            parameter.data = parameter + 0.02 * torch.randn_like(parameter)
        for sampler in recorded, plain:
            sampler.publish(version)
        passes.clear()
        found, in_python = replies(recorded), len(passes)
        for one, expected in zip(found, replies(plain), strict=True):
            assert one.ids == expected.ids
            assert one.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
        assert in_python < len(passes) - in_python


@support.on_cpu
@pytest.mark.parametrize("failures", [1, 100])
def test_a_recording_that_fails_costs_only_time(failures, monkeypatch, caplog):
    model, left = support.model(), [failures]
    plain = BuiltinSampler(model, 4096)
    monkeypatch.setattr(graphs.Graphs, "of", graphs.Graphs)
    recorded, end = BuiltinSampler(model, 4096), Graph.capture_end

    def failing(graph):
        end(graph)
        left[0] -= 1
        if left[0] >= 0:
            raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Graph, "capture_end", failing)
    assert [one.ids for one in replies(recorded)] == [one.ids for one in replies(plain)]
    assert recorded._cache_tokens == 4096
    assert bool(recorded._graphs._recordings) == (failures == 1)
    assert caplog.text.count("without CUDA graphs") == (failures > 1)


@support.on_cpu
def test_no_graph_is_deleted_while_another_is_in_use(monkeypatch):
    """Newer torch then frees the workspace of cuBLAS, whose address the other one holds."""
    monkeypatch.setattr(graphs.Graphs, "of", graphs.Graphs)
    sampler, deleted = BuiltinSampler(support.model(), 4096), []
    gc.collect()
    monkeypatch.setattr(Graph, "__del__", lambda _: deleted.append(1), raising=False)
    for version in range(3):
        sampler.publish(version)
        gc.collect()
        assert bool(deleted) == bool(version)
        deleted.clear()
        replies(sampler)
        gc.collect()
        assert not deleted
