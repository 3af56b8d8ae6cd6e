"""Inductor's CUDA lowering of tree attention, on CPU tensors, as far as an H100's Triton source."""

import ast
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import support
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._guards import detect_fake_mode
from torch._inductor.choices import InductorChoices
from torch._inductor.codecache import PyCodeCache
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.kernel.flex import flex_attention as lowering
from torch._inductor.kernel.flex import flex_decoding
from torch._inductor.template_heuristics.triton import CUDAConfigHeuristic
from torch._inductor.virtualized import V
from torch.nn.attention import flex_attention as interface

from callgrove.errors import CallgroveError
from callgrove.models.model import Model
from callgrove.models.probe import switch_to_tree
from callgrove.models.tree import attention, flex
from callgrove.models.tree.trie import build_tree

CPU = torch.device("cpu")


def compile_with(monkeypatch, backend):
    """Tree attention then takes its CUDA path, with this backend in place of Inductor's."""
    torch.compiler.reset()
    with monkeypatch.context() as patch:
        patch.setattr(torch, "compile", partial(torch.compile, backend=backend))
        kernel = flex._kernel.__wrapped__(True)
    monkeypatch.setattr(flex, "_kernel", lambda _: kernel)
    monkeypatch.setattr(interface, "_validate_device", lambda *_: None)
    monkeypatch.setattr(attention, "FLEX_DEVICES", ("cpu",))


@pytest.fixture
def kernels(monkeypatch):
    """The names of the Triton templates that were rendered."""
    rendered = []

    def as_on_cuda(query, *rest):
        devices = [torch.device("cuda")] * 2  # It asks twice, for the CPU and for MPS.
        query.get_device = lambda: devices.pop() if devices else CPU
        return lowering.flex_attention.__wrapped__(query, *rest)

    def first_choice(name, choices, *_, **__):
        assert choices, f"{name} has no valid configuration"
        rendered.append(name)
        node = choices[0].output_node()
        return (node, choices[0]) if torch.__version__ >= "2.12" else node

    def parsed(source, *_, **__):
        """Importing it would need Triton."""
        ast.parse(source)
        return SimpleNamespace(__file__="kernel.py", key="kernel")

    def lower(module, inputs):
        mode = detect_fake_mode(inputs)
        graph = GraphLowering(module, inputs, mode.shape_env)
        with V.set_fake_mode(mode), V.set_graph_handler(graph), V.set_debug_handler(DebugContext()):
            graph.run(*inputs)
        return make_boxed_func(module.forward)

    monkeypatch.setattr(lowering, "lower_cpu", as_on_cuda)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(InductorChoices, "get_config_heuristics", lambda *_: CUDAConfigHeuristic())
    monkeypatch.setattr(torch.utils._triton, "triton_hash_with_backend", lambda: "not installed")
    monkeypatch.setattr(PyCodeCache, "load", parsed)
    monkeypatch.setattr(flex_decoding, "get_split_k", lambda *_: 8)
    for module in (lowering, flex_decoding):
        monkeypatch.setattr(module, "autotune_select_algorithm", first_choice)
    compilers = {"fw_compiler": lower, "bw_compiler": lower}
    compile_with(monkeypatch, aot_autograd(**compilers, decompositions=select_decomp_table()))
    return rendered


def attend(heads, length, *, learning=False, **options):
    """By FlexAttention, and by blocks."""
    ids = np.arange(length * 2 // 3)
    tree = build_tree([ids, np.concatenate([ids[: length // 3], -ids[: length - len(ids)] - 1])])
    torch.manual_seed(0)
    inputs = [
        torch.randn(1, length, count, 128, dtype=torch.bfloat16).requires_grad_(learning)
        for count in (2 * heads, 2, 2)
    ]
    layout, results = attention.tree_layout(tree, CPU), []
    for masks in (layout.flex, None):
        layout.flex = masks
        heads_first = [tensor.transpose(1, 2) for tensor in inputs]
        output, _ = attention.tree_attention(None, *heads_first, None, tree=layout, **options)
        learned = [*inputs, *filter(torch.is_tensor, options.values())]
        results.append(
            [output, *(torch.autograd.grad(output.square().sum(), learned) if learning else ())]
        )
    for ours, expected in zip(*results, strict=True):
        assert (ours - expected).float().norm() < 0.02 * expected.float().norm()


@pytest.mark.parametrize("ratio", range(1, 9))
def test_short_and_long_rows_lower_for_each_ratio_of_heads(kernels, ratio):
    for length in (99, 300):
        attend(ratio, length)
    assert kernels == ["flex_attention"] * 2


@pytest.mark.parametrize("has_more", [False, True])
def test_the_backward_pass_lowers_and_gives_the_gradient(kernels, has_more):
    more = {"softcap": 2.0, "s_aux": torch.linspace(0, 4, 8).requires_grad_()}
    attend(4, 99, learning=True, **(more if has_more else {}))
    assert kernels == ["flex_attention", "flex_attention_backward"]


def test_the_limit_on_recompiling_never_means_dense_attention(monkeypatch):
    graphs = []
    compile_with(monkeypatch, lambda module, _: graphs.append(module) or module.forward)
    with torch.compiler.config.patch(recompile_limit=1):
        attend(1, 30)
        attend(2, 30)
    assert len(graphs) == 2
    monkeypatch.setattr(flex, "_MOST_KERNELS", 2)
    with pytest.raises(Exception, match=r"fullgraph|recompile"):
        attend(3, 30)


def test_a_compiler_that_is_turned_off_never_means_dense_attention(monkeypatch):
    compile_with(monkeypatch, "eager")
    with (
        torch.compiler.set_stance("force_eager"),
        pytest.raises(CallgroveError, match="turned off"),
    ):
        attend(1, 30)


def test_a_compiler_error_never_means_flat(monkeypatch):
    def broken(module, inputs):
        raise RuntimeError("Failed to find C compiler")

    compile_with(monkeypatch, broken)
    with pytest.raises(CallgroveError, match=r"(?s)FlexAttention failed.*Failed to find"):
        switch_to_tree(Model(support.network("qwen3", head_dim=16)))


def test_a_kernel_that_is_wrong_never_means_flat(monkeypatch):
    monkeypatch.setattr(attention, "FLEX_DEVICES", ("cpu",))
    monkeypatch.setattr(attention, "flex", lambda query, *_: query)
    with pytest.raises(CallgroveError, match="other logits"):
        switch_to_tree(Model(support.network("qwen3", head_dim=16)))
