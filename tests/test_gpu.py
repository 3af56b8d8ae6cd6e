"""What only CUDA can show. Every model is made here, so no network is needed."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import meshes
import pytest
import support
import torch
from unusual_models import ON_TREE

import callgrove as cg
from callgrove.engine.sampling.sampler import BuiltinSampler
from callgrove.models.loading import ModelSpec, load_model
from callgrove.protocols import Needs, Request

pytestmark = pytest.mark.gpu
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def needs(gpus):
    return pytest.mark.skipif(gpus > support.GPUS, reason=f"needs {gpus} GPUs")


def gradient(group, model, **settings):
    learner, facts = meshes.load(group, model, micro_batch_tokens=4096, **settings)
    assert facts["path"] == ("tree" if settings.get("tree", True) else "flat"), facts
    prompt = [n % 31 for n in range(300)]  # Over several of the kernel's blocks.
    long = [cg.Example((support.turn(prompt, [n] * 70),), (n - 1.5,) * 70) for n in range(4)]
    learner.accumulate([*meshes.examples(0), *long], reinforce, Needs(reference=False))
    return meshes.tensors(group, gradients=True)


def reinforce(inputs):
    return -inputs.advantages * inputs.logprobs


@needs(1)
@pytest.mark.parametrize("bits", [4, 8])
def test_qlora_with_all_that_saves_memory_stays_within_the_guard(settings, wide, bits):
    pytest.importorskip("bitsandbytes")
    frugal = {"lora": {"rank": 2, "bits": bits}, "optim.bits": 8, "offload_activations": True}
    result = cg.train(settings, model=wide, device="cuda", precision="bf16", **frugal)
    assert all(line["grad_norm"] > 0 for line in support.training_lines(result.out))


@needs(1)
def test_a_step_that_runs_out_of_memory_is_done_again(caplog):
    turns = [support.turn([n % 31, n // 31] * 500, [1]) for n in range(256)]
    examples, found = [cg.Example((turn,), (1.0,)) for turn in turns], []
    for limit in (2**28, None):
        model = support.model(head_dim=64)
        model.network.cuda()
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(limit / total if limit else 1.0)
        support.learner(model, 10**6).accumulate(examples, reinforce, Needs(reference=False))
        found.append(support.gradients(model))
    assert "Out of memory" in caplog.text
    support.assert_same(*found)


@needs(1)
@pytest.mark.parametrize("kind", ["llama", "qwen3-mixed", "gpt_oss", "gemma2", "qwen3_5_text"])
def test_flex_attention_gives_the_flat_gradient(kind, tmp_path):
    support.network(kind, **ON_TREE.get(kind, {}) | {"head_dim": 64}).save_pretrained(tmp_path)
    actual = gradient(meshes.Alone("cuda"), tmp_path, device="cuda")
    support.assert_same(actual, gradient(meshes.Alone(), tmp_path, tree=False))


def replies(sampler):
    async def all_of_them():
        requests = [Request((1 + n % 5, n % 7, 3), 4 + n % 17, 1.0, n) for n in range(90)]
        return await asyncio.gather(*map(sampler.generate, requests))

    return asyncio.run(all_of_them())


def on_the_gpu(folder, **settings):
    config = cg.Config(model=str(folder), device="cuda", precision="fp32").updated(settings)
    return load_model(ModelSpec(config), trainable=True)


@needs(1)
@pytest.mark.parametrize("lora", [0, 4])
@pytest.mark.parametrize("kind", ["llama", "qwen3-mixed", "gemma2"])
def test_cuda_graphs_change_no_reply_and_follow_the_weights(kind, lora, tmp_path):
    support.network(kind, **ON_TREE.get(kind, {})).save_pretrained(tmp_path)
    model = on_the_gpu(tmp_path, lora={"rank": lora})
    one_thread, held = ThreadPoolExecutor(1), []  # cuBLAS takes memory for each.
    recorded, plain = (BuiltinSampler(model, 4096, one_thread) for _ in range(2))
    plain._graphs = None
    for version in range(8):
        for parameter in model.trained.values():
            parameter.data += 0.02 * torch.randn_like(parameter)
        for sampler in recorded, plain:
            sampler.publish(version)
        for found, expected in zip(replies(recorded), replies(plain), strict=True):
            assert found.ids == expected.ids
            assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
        assert len(recorded._graphs._recordings) > 1
        for sampler in recorded, plain:
            sampler.release()
        pools = (one for one in torch.cuda.memory_snapshot() if any(one["segment_pool_id"]))
        held.append((sum(one["total_size"] for one in pools), torch.cuda.memory_allocated()))
    assert held[0][0] > 0
    assert all(last <= early for last, early in zip(held[-1], held[2], strict=True)), held


@needs(1)
def test_running_out_of_memory_in_a_recording_changes_no_reply(tiny):
    model, failed = on_the_gpu(tiny), []

    def fail_once(*_):
        if torch.cuda.is_current_stream_capturing() and not failed:
            failed.append(True)
            torch.empty(2**42, device="cuda")

    model.network.base_model.norm.register_forward_hook(fail_once)
    recorded, plain = BuiltinSampler(model, 4096), BuiltinSampler(model, 4096)
    plain._graphs = None
    assert [one.ids for one in replies(recorded)] == [one.ids for one in replies(plain)]
    assert failed
    assert recorded._graphs._recordings


@needs(1)
def test_a_model_that_reads_a_value_on_the_host_decodes_without_graphs(tiny):
    model = on_the_gpu(tiny)
    model.network.base_model.norm.register_forward_hook(
        lambda *call: call[2] / call[2].max().item()
    )
    sampler = BuiltinSampler(model, 4096)
    assert sampler._graphs is None
    assert len(replies(sampler)) == 90


@pytest.mark.parametrize(
    "mesh",
    [
        pytest.param(mesh, marks=needs(cg.Config(mesh=mesh).mesh.size), id="x".join(mesh))
        for mesh in (
            {"offload": True},
            *(
                {axis: 2}
                for axis in ("replicate", "shard", "tensor", "pipeline", "context", "expert")
            ),
            {"shard": 2, "tensor": 2},
            {"replicate": 2, "shard": 2},
        )
    ],
)
def test_a_mesh_over_nccl_gives_the_flat_gradient(mesh, tmp_path):
    kind, options = ("qwen3_moe", MOE) if "expert" in mesh else ("qwen3", {})
    support.network(kind, head_dim=64, **options).save_pretrained(tmp_path)
    group = meshes.start(cg.Config(mesh=mesh).mesh.size, "cuda")
    try:
        actual = gradient(group, tmp_path, device="cuda", mesh=mesh)
    finally:
        meshes.stop(group)
    support.assert_same(actual, gradient(meshes.Alone(), tmp_path, tree=False))


@pytest.mark.parametrize("engine", ["builtin", "vllm", "sglang"])
@pytest.mark.parametrize(
    "scale",
    [
        pytest.param({"sampler.replicas": 1}, marks=needs(1), id="sharing"),
        pytest.param({"mesh.offload": True, "lora.rank": 8}, marks=needs(1), id="offloaded-lora"),
        pytest.param({"sampler.gpus": 1, "staleness": 1}, marks=needs(2), id="direct-async"),
    ],
)
def test_training_in_bf16_stays_within_the_guard(settings, wide, engine, scale):
    changes = {"model": wide, "device": "cuda", "precision": "bf16", "sampler.engine": engine}
    config = cg.Config(**settings).updated(changes | scale | {"optim.lr": 1e-3})
    config = config if engine == "builtin" else config.updated(support.real_server(engine))
    lines = support.training_lines(cg.train(config).out)
    assert [line["grad_norm"] > 0 and "logprob_gap/mean" in line for line in lines] == [True] * 3


@needs(1)
@pytest.mark.parametrize("lora", [0, 8])
def test_ppo_with_a_reward_model_trains_in_bf16(settings, given, wide, lora):
    support.check_ppo_in_bf16(settings, given, model=wide, device="cuda", lora={"rank": lora})
