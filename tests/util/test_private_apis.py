"""Each private name that callgrove relies on still works, and only one module uses any."""

import ast
import asyncio
import inspect
import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
import support
import torch
import transformers
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from transformers.distributed.expert_parallel import apply_expert_parallelism
from transformers.distributed.tensor_parallel import apply_tensor_parallelism

from callgrove.config import Mesh
from callgrove.models.kernels.matmul import HAS_ONEDNN
from callgrove.tools.advisor.rehearsal.meta_device import as_rank
from callgrove.util import private_apis

MODULE = Path(private_apis.__file__)
DOCUMENTED = {"_exit", "_current_frames", "_asdict", "_replace", "_fields"}
"""Public names of Python's own that start with an underscore."""


def is_private(name):
    return name.startswith("_") and not name.endswith("_") and name not in DOCUMENTED


def defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def foreign_names(tree, inherited=()):
    """A private name is ours if its module defines it, or if `self` has it from another of ours."""
    own = set(defined_in(tree))
    for node in ast.walk(tree):
        names, modules = [], []
        match node:
            case ast.Attribute(ast.Name("self") | ast.Call(ast.Name("super")), name):
                names = [] if name in inherited else [name]
            case ast.Attribute(_, name):
                names = [name]
            case ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr" | "delattr")
                | ast.Attribute(_, "patched"),
                [_, ast.Constant(str(name)), *_],
            ):
                names = [name]
            case ast.Import(aliases):
                modules = [alias.name for alias in aliases]
            case ast.ImportFrom(module, aliases):
                modules = [f"{module}.{alias.name}" for alias in aliases]
            case ast.Constant(str(text)) if re.fullmatch(r"\w+(\.\w+)*\._\w+(\.\w+)*", text):
                modules = [text]
        yield from (name for name in names if is_private(name) and name not in own)
        for module in modules:
            parts = module.split(".")
            if parts[0] == "unittest" or (parts[0] != "callgrove" and any(map(is_private, parts))):
                yield module


def test_no_other_module_uses_a_private_name_of_a_library_or_imports_unittest():
    source = MODULE.parents[1]
    trees = {file: ast.parse(file.read_bytes()) for file in source.rglob("*.py") if file != MODULE}
    ours = {name for tree in trees.values() for name in defined_in(tree)}
    found = [
        f"{file.relative_to(source)}: {name}"
        for file, tree in trees.items()
        for name in foreign_names(tree, ours)
    ]
    assert found == []


@pytest.mark.parametrize(
    "code",
    [
        "torch.ops.aten._to_copy(x)",
        "network._mesh = mesh",
        "self._modules.clear()",
        "getattr(network, '_is_stateful', False)",
        "import torch._dynamo",
        "from torch import _inductor",
        "from torch.utils._pytree import tree_map",
        "from unittest.mock import patch",
        "import_module('torch._dynamo.config')",
    ],
)
def test_each_way_to_reach_a_private_name_is_noticed(code):
    assert list(foreign_names(ast.parse(code)))


def test_each_function_is_exercised_here():
    tests = Path(__file__).read_text(encoding="utf-8")
    functions = [n.name for n in ast.parse(MODULE.read_bytes()).body if type(n) is ast.FunctionDef]
    assert [name for name in functions if f"private_apis.{name}(" not in tests] == []


def test_importing_it_imports_no_library():
    code = f"import sys, {private_apis.__name__}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_patch_is_undone_and_needs_its_attribute():
    class Base:
        value = staticmethod(int)

    class Derived(Base):
        pass

    for owner in (Base, Derived):
        before = dict(vars(owner))
        with pytest.raises(KeyError), private_apis.patched(owner, "value", {}):
            owner.value["missing"]
        assert vars(owner) == before
    with pytest.raises(AttributeError), private_apis.patched(Base, "gone", 1):
        pass


def test_unread_pipes_are_closed():
    async def run():
        process = await asyncio.create_subprocess_exec("sleep", "60", stdout=subprocess.PIPE)
        private_apis.close_pipes(process)
        async with asyncio.timeout(30):
            assert await process.stdout.read() == b""
            await process.wait()

    asyncio.run(run())


@pytest.mark.skipif(not HAS_ONEDNN, reason="this torch has no oneDNN")
def test_onednn_multiplies_as_linear_does():
    left, right, bias = torch.randn(3, 16), torch.randn(8, 16), torch.randn(8)
    packed = private_apis.onednn_packed(right, rows=3)
    assert packed.is_mkldnn
    for matrix in (right, packed):
        found = private_apis.onednn_linear(left, matrix, bias)
        torch.testing.assert_close(found, left @ right.T + bias)
    if private_apis.onednn_has_bf16():
        assert private_apis.onednn_packed(right.bfloat16(), rows=3).is_mkldnn


def test_softmax_backward_is_autograds():
    logits, gradient = torch.randn(3, 5, requires_grad=True), torch.randn(3, 5)
    (weights := logits.softmax(-1)).backward(gradient)
    assert torch.equal(private_apis.softmax_backward(gradient, weights.detach()), logits.grad)


def test_layer_norm_backward_is_autograds_for_rows_with_no_mean():
    inputs, gradient = torch.randn(2, 3, 5)
    inputs = (inputs - inputs.mean(1, keepdim=True)).requires_grad_()
    weight, scale = torch.randn(5, requires_grad=True), inputs.square().mean(1, True).rsqrt()
    outputs = torch.nn.functional.layer_norm(inputs, (5,), weight, eps=0)
    found = private_apis.layer_norm_backward(gradient, inputs, weight, scale, of_weight=True)
    torch.testing.assert_close(found, torch.autograd.grad(outputs, (inputs, weight), gradient))


def test_the_cpus_flash_attention_is_the_public_one_both_ways():
    inputs = [torch.randn(1, heads, 5, 8, requires_grad=True) for heads in (4, 2, 2)]
    mask, gradient = torch.randn(5, 5), torch.randn(1, 4, 5, 8)
    public = torch.nn.functional.scaled_dot_product_attention
    expected = public(*inputs, mask, scale=0.3, enable_gqa=True)
    outputs = private_apis.cpu_flash_attention(*inputs, mask, 0.3)
    found = private_apis.cpu_flash_attention_backward(gradient, (*inputs, *outputs), mask, 0.3)
    torch.testing.assert_close(outputs[0], expected)
    torch.testing.assert_close(found, torch.autograd.grad(expected, inputs, gradient))


def test_flash_attention_runs_on_the_meta_device():
    query = torch.empty(1, 2, 5, 16, device="meta")
    assert private_apis.flash_attention(query, query, query).shape == query.shape


def test_the_logger_that_is_silenced_is_dtensors():
    logger = inspect.getmodule(torch.distributed.tensor._redistribute.Redistribute).logger
    logger.setLevel(logging.NOTSET)
    private_apis.silence_redistribute_warnings()
    assert logger.level == logging.ERROR


def test_operators_are_intercepted_by_the_names_that_we_know():
    seen = []

    def run(operator, args, kwargs):
        seen.append(operator)
        return operator(*args, **kwargs)

    rows, experts = (torch.ones(shape, dtype=torch.bfloat16) for shape in [(8, 8), (1, 8, 8)])
    with private_apis.intercepting_operators(run):
        rows[0, 0].float().item()
        torch.nn.functional.grouped_mm(rows, experts, offs=torch.tensor([8], dtype=torch.int32))
    assert set(private_apis.lowered_operators()) <= set(seen)
    assert private_apis.is_mutating(torch.ops.aten.add_.Tensor)
    assert not private_apis.is_mutating(torch.ops.aten.add.Tensor)


def test_a_sharded_tensor_is_intercepted_as_its_local_part():
    shapes = set()

    def run(operator, args, kwargs):
        if operator is torch.ops.aten.sin.default:
            shapes.add(args[0].shape)
        return operator(*args, **kwargs)

    with as_rank(Mesh(shard=2), 0) as ranks:
        part = torch.empty(3, device="meta")
        sharded = DTensor.from_local(part, ranks.dense["dp_shard"], [Shard(0)])
        with private_apis.intercepting_operators(run):
            sharded.sin()
    assert shapes == {(3,)}


def test_a_meta_mask_selects_everything():
    values = torch.empty(7, device="meta")
    with private_apis.masks_selecting_everything():
        assert len(values[values > 0]) == 7


def test_the_fake_process_group_starts():
    torch.distributed.init_process_group(
        "fake", world_size=4, rank=3, store=private_apis.fake_store()
    )
    try:
        torch.distributed.all_reduce(torch.ones(2))
    finally:
        torch.distributed.destroy_process_group()


def test_fsdp_runs_meta_weights():
    with as_rank(Mesh(shard=2), 0) as ranks, private_apis.fsdp_accepting_meta():
        layer = torch.nn.Linear(4, 4, device="meta")
        torch.distributed.fsdp.fully_shard(layer, mesh=ranks.dense["dp_shard"])
        assert layer(torch.empty(3, 4, device="meta")).shape == (3, 4)


def test_a_models_implementations_are_read():
    network = support.network("llama", attn_implementation="eager")
    assert private_apis.attention_implementation(network) == "eager"
    names = {"attn_implementation": "some/attention", "experts_implementation": "some/experts"}
    config = transformers.LlamaConfig(**names)
    assert set(names.values()) <= set(private_apis.named_implementations(config))


def test_untied_weights_stay_untied():
    network = support.network("llama", tie_word_embeddings=True)
    assert network.get_expanded_tied_weights_keys()
    private_apis.untie_weights(network)
    assert not network.get_expanded_tied_weights_keys()
    assert not network.all_tied_weights_keys


def test_experts_are_planned_and_marked():
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2}
    network = support.network("qwen3_moe", **sizes).to("meta")
    layout = transformers.DistributedConfig(fsdp_size=2, ep_size=2)
    with as_rank(Mesh(expert=2), 0) as ranks:
        _, plan = private_apis.parallel_plans(network, layout)
        apply_expert_parallelism(network, ranks.sparse["ep"], ranks.dense["tp"], plan)
    marked = [name for name, m in network.named_modules() if private_apis.is_expert_parallel(m)]
    assert marked == [f"model.layers.{layer}.mlp.experts" for layer in range(2)]


def test_peft_splits_its_layers_over_the_mesh():
    from peft import LoraConfig, get_peft_model

    network, layout = support.network("llama").to("meta"), transformers.DistributedConfig(tp_size=2)
    with as_rank(Mesh(tensor=2), 0) as ranks:
        plan, _ = private_apis.parallel_plans(network, layout)
        plan = {name: style.removeprefix("unit_") for name, style in plan.items()}
        apply_tensor_parallelism(network, ranks.dense["tp"], plan)
        private_apis.tell_peft_of_mesh(network, ranks.dense["tp"], layout)
        get_peft_model(network, LoraConfig(target_modules=["q_proj"]))
    assert isinstance(network.model.layers[0].self_attn.q_proj.lora_B.default.weight, DTensor)


def test_shards_are_loaded_through_the_function_that_is_patched(tiny, monkeypatch):
    from transformers import core_model_loading

    class Reached(BaseException):
        pass

    class Shard:
        def to(self, device):
            raise Reached(device)

    def _dtensor_from_local_like(*_):
        return Shard()

    def distribute(network, *_):
        head = distribute_tensor(network.model.norm.weight, mesh, src_data_rank=None)
        network.model.norm.weight = torch.nn.Parameter(head)
        return network

    monkeypatch.setattr(core_model_loading, "_dtensor_from_local_like", _dtensor_from_local_like)
    monkeypatch.setattr(
        transformers.PreTrainedModel, "maybe_distribute_model", staticmethod(distribute)
    )
    options = {"distributed_config": transformers.DistributedConfig(), "device_map": "cpu"}
    with as_rank(Mesh(shard=2), 0) as ranks, private_apis.loading_shards_to_host():
        mesh = ranks.dense["dp_shard"]
        with pytest.raises(Reached, match="cpu"):
            transformers.AutoModelForCausalLM.from_pretrained(tiny, **options)


def test_a_verifiers_toolset_takes_a_state_and_closes_what_it_opened():
    vf = pytest.importorskip(
        "verifiers.v1", reason="it pins its dependencies; run make test-adapters"
    )

    class Tools(vf.Toolset):
        pass

    async def run():
        async with private_apis.toolset_cleanup(toolset) as stack:
            stack.callback(closed.append, True)

    toolset, state, closed = Tools(vf.ToolsetConfig()), vf.State(), []
    private_apis.set_toolset_state(toolset, state)
    assert toolset.state is state
    asyncio.run(run())
    assert closed


def test_a_module_is_imported_without_one_that_it_names(tmp_path, monkeypatch):
    (tmp_path / "needs_clients.py").write_text("from many_clients import table")
    monkeypatch.syspath_prepend(tmp_path)
    assert private_apis.import_without("needs_clients", "many_clients", {"table": 7}).table == 7
    assert "many_clients" not in sys.modules


def test_a_bfcl_api_takes_its_scenario():
    folder = "bfcl_eval.eval_checker.multi_turn_eval.func_source_code"
    api = pytest.importorskip(f"{folder}.posting_api").TwitterAPI()
    private_apis.load_bfcl_scenario(api, {"username": "ada"}, long_context=False)
    assert api.username == "ada"
