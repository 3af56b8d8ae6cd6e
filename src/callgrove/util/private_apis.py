"""Every use of another library's private names, each with the reason that no public one serves.

Any release may change these, so tests/util/test_private_apis.py exercises each, and fails if
another module uses one. The libraries are imported inside the functions, which keeps this module
light and costs a call well under a microsecond.
"""

from __future__ import annotations

import asyncio
import importlib
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from torch import Tensor


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute of a library's class or module for a while. It must exist."""
    getattr(owner, name)
    own = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own is None:  # It was inherited.
            delattr(owner, name)
        else:
            setattr(owner, name, own)


def close_pipes(process: asyncio.subprocess.Process) -> None:
    """asyncio leaves a process's unread pipes open, and has no call that closes them."""
    cast(Any, process)._transport.close()


# torch's kernels


def onednn_linear(left_MK: Tensor, right_NK: Tensor, bias_N: Tensor | None) -> Tensor:
    """`linear` by oneDNN. torch's public function gives fp32 to MKL."""
    import torch

    result: Tensor = torch.ops.mkldnn._linear_pointwise(left_MK, right_NK, bias_N, "none", [], "")
    return result


def onednn_packed(matrix: Tensor, rows: int) -> Tensor:
    """The matrix laid out for products with about so many rows, which `to_mkldnn` does not do."""
    import torch

    result: Tensor = torch.ops.mkldnn._reorder_linear_weight(matrix, rows)
    return result


def onednn_has_bf16() -> bool:
    """`torch.backends.mkldnn` does not say whether this CPU can multiply in bf16."""
    import torch

    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def softmax_backward(grad_weights: Tensor, weights: Tensor) -> Tensor:
    """The fused gradient of a softmax over the last dimension, which only autograd exposes."""
    import torch

    result: Tensor = torch.ops.aten._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
    return result


def layer_norm_backward(
    gradient: Tensor, inputs: Tensor, weight: Tensor, scale: Tensor, *, of_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """Fused, with each row's mean taken as zero. A CPU has no such kernel for RMS norm."""
    import torch

    statistics, wanted = (torch.zeros_like(scale), scale), [True, of_weight, False]
    found = torch.ops.aten.native_layer_norm_backward(
        gradient, inputs, weight.shape, *statistics, weight, None, wanted
    )
    return found[0], found[1]


def cpu_flash_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
) -> tuple[Tensor, ...]:
    """The output and each query's logsumexp, which the public function drops."""
    import torch

    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return tuple(kernel(query, key, value, attn_mask=mask, scale=scale))


def cpu_flash_attention_backward(
    gradient: Tensor, saved: tuple[Tensor, ...], mask: Tensor, scale: float
) -> tuple[Tensor, ...]:
    """`saved` has its three inputs and two outputs. Autograd would keep every block's keys."""
    import torch

    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return tuple(kernel(gradient, *saved, 0.0, False, attn_mask=mask, scale=scale))


def flash_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The flash kernel itself. For meta tensors, the public function picks the unfused one."""
    import torch

    result: Tensor = torch.ops.aten._scaled_dot_product_flash_attention(query, key, value)[0]
    return result


def silence_redistribute_warnings() -> None:
    """DTensor warns of each tensor that is gathered over two axes, on a private module's logger."""
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)


# torch on the meta device, for rehearsals


def intercepting_operators(run: Callable[[Any, Any, Any], Any]) -> AbstractContextManager[Any]:
    """Send each operator on plain tensors to `run(operator, args, kwargs)`.

    The public `TorchFunctionMode` sees neither the backward pass nor a sharded tensor's parts.
    """
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(
            self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if any(hasattr(kind, "__tensor_flatten__") for kind in types):
                return NotImplemented  # A sharded tensor comes back here as its local parts.
            if types or torch._guards.active_fake_mode():  # DTensor is working out a whole shape.
                return operator(*args, **kwargs or {})
            return run(operator, args, kwargs or {})

    return Mode()  # type: ignore[no-untyped-call]


def lowered_operators() -> tuple[Any, Any, Any]:
    """What `item`, `to` and `grouped_mm` have become when they are intercepted."""
    import torch

    aten = torch.ops.aten
    return aten._local_scalar_dense.default, aten._to_copy.default, aten._grouped_mm.default


def is_mutating(operator: Any) -> bool:
    """Whether it writes to any of its arguments, which only its schema says."""
    return bool(operator._schema.is_mutable)


def masks_selecting_everything() -> AbstractContextManager[Any]:
    """Without this setting, indexing a meta tensor by a mask raises an error."""
    from torch.fx.experimental import _config

    patch: Callable[..., AbstractContextManager[Any]] = cast(Any, _config).patch
    return patch(meta_nonzero_assume_all_nonzero=True)


def fake_store() -> Any:
    """A store for the "fake" process group. Only importing its module registers that backend."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    return FakeStore()


def fsdp_accepting_meta() -> AbstractContextManager[None]:
    """FSDP refuses to run weights that have no values, and has no option to allow them."""
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    return patched(FSDPParamGroup, "_validate_no_meta_params", lambda _: None)


# transformers and peft


def attention_implementation(network: Any) -> str:
    """`set_attn_implementation` has no getter."""
    return str(network.config._attn_implementation)


def named_implementations(architecture: Any) -> list[str]:
    """The kernels that a config names, for attention or experts. `to_dict` leaves them out."""
    return [str(value) for key, value in vars(architecture).items() if "_implementation" in key]


def untie_weights(network: Any) -> None:
    """Loading works the public mapping out again from the private one, so both are emptied."""
    network._tied_weights_keys, network.all_tied_weights_keys = {}, {}


def parallel_plans(network: Any, layout: Any) -> tuple[dict[str, str], dict[str, str]]:
    """The tensor and expert plans for a `DistributedConfig`. The public plans overlap."""
    tensor_plan, expert_plan, _ = network._resolve_parallel_plans(layout)
    return tensor_plan, expert_plan


def is_expert_parallel(module: Any) -> bool:
    """`apply_expert_parallelism` leaves only this mark on the modules that it has split."""
    return bool(getattr(module, "_is_expert_parallel", False))


def tell_peft_of_mesh(network: Any, tensor_mesh: Any, layout: Any) -> None:
    """peft takes no mesh. It reads these two to split its layers as their bases are split."""
    network._device_mesh, network.config.distributed_config = tensor_mesh, layout


def loading_shards_to_host() -> AbstractContextManager[None]:
    """Whatever the device map says, transformers moves each shard to the mesh's device."""
    from transformers import core_model_loading

    wrap = core_model_loading._dtensor_from_local_like
    return patched(core_model_loading, wrap.__name__, lambda *given: wrap(*given).to("cpu"))


# verifiers, whose toolsets otherwise run only inside its own server


def toolset_cleanup(toolset: Any) -> AbstractAsyncContextManager[Any]:
    """The stack that closes whatever the toolset's `setup` opens."""
    return cast(AbstractAsyncContextManager[Any], toolset._exit_stack)


def set_toolset_state(toolset: Any, state: Any) -> None:
    """Set what the toolset's `state` is outside that server."""
    toolset._inert_state = state


# Benchmarks' packages


def import_without(name: str, left_out: str, stand_ins: dict[str, Any]) -> Any:
    """Import a module, with stand-ins for what it takes from one that loads vendors' clients."""
    stub: Any = SimpleNamespace(**stand_ins)
    earlier, sys.modules[left_out] = sys.modules.get(left_out), stub
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules[left_out]
        sys.modules.update({left_out: earlier} if earlier else {})


def load_bfcl_scenario(api: Any, scenario: dict[str, Any], long_context: bool) -> None:
    """A simulated API has no public way to take its state. The math API has no state."""
    if type(api).__name__ != "MathAPI":
        api._load_scenario(scenario, long_context=long_context)
