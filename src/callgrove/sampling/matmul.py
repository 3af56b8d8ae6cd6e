"""Faster linear layers for the few rows of a decoding step on an x86 CPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from callgrove.models.model import Model

_FEW_ROWS = 16


def fast_linear(model: Model) -> AbstractContextManager[Any]:
    on_mkl = model.device.type == "cpu" and torch.backends.mkl.is_available()
    usable = on_mkl and torch.backends.mkldnn.is_available() and model.dtype == torch.float32
    return _FastLinear() if usable else nullcontext()


class _FastLinear(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is linear and not kwargs:
            return _linear(*args)
        return func(*args, **(kwargs or {}))


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # MKL's usual route is up to twice as slow as either of these at such sizes.
    rows = inputs.reshape(-1, inputs.shape[-1])
    outputs: Tensor
    if len(rows) > _FEW_ROWS:
        outputs = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    else:
        outputs = (weight @ rows.T).T.contiguous()
        outputs = outputs if bias is None else outputs + bias
    return outputs.view(*inputs.shape[:-1], len(weight))
