"""Say where the seconds of one training step go.

    python benchmarks/step_account.py --workload toolbox
    python benchmarks/step_account.py --model ibm-granite/granite-4.0-350m lora.rank=16
    python benchmarks/step_account.py --device cuda --size 1.5b    # random weights of that size

The step is that of step_time.py. Settings, such as precision=bf16, change our side of it. On a GPU
the seconds are its kernels', and Python has the time in which it was idle in the step before.
"""

import argparse
import json
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import wraps
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import callgrove_steps
import torch
from arithmetic import ceiling
from jobs import make_job, repeated
from random_models import SIZES, save_random_model
from torch.profiler import ProfilerActivity, profile, record_function
from transformers import AutoTokenizer
from workloads import WORKLOADS

import callgrove as cg
from callgrove.config.overrides import parse_overrides
from callgrove.engine.learning.learner import TorchLearner
from callgrove.engine.learning.logits import SlicedLogprobs
from callgrove.engine.sampling import sampler
from callgrove.models.kernels import matmul
from callgrove.models.kernels.flash import FlashAttention
from callgrove.models.model import Model
from callgrove.models.tree import attention
from callgrove.models.tree.blocks import BlockwiseAttention
from callgrove.models.tree.paged import PagedAttention

PHASES = ("sampling", "update")
PARTS = (
    *("products, forward", "products, backward", "products, done again"),
    *("attention", "the head", "the optimiser", "packing weights", "memory traffic", "Python"),
)
_MARK = "account: "
_PRODUCTS = ("::mm", "::addmm", "::addmm_", "::bmm", "::_linear_pointwise", "::_mkl_linear")
_KERNELS = {"triton_tem_": _MARK + "attention", "gemm": "aten::mm", "nvjet": "aten::mm"}
"""A CUDA graph runs no operators, so kernels are told apart by their names."""
_LABELLED = {
    "sampling": [(cg.Run, "collect")],
    "update": [(cg.Run, "update")],
    "attention": [
        (PagedAttention, "__call__"),
        (attention, "flex"),
        *product((BlockwiseAttention, FlashAttention), ("forward", "backward")),
    ],
    "the head": [
        (Model, "head"),
        (sampler, "choose"),
        (SlicedLogprobs, "forward"),
        (SlicedLogprobs, "backward"),
    ],
    "the optimiser": [(TorchLearner, "step")],
    "packing weights": [(matmul, "packed")],
}


class Event(NamedTuple):
    start: int
    end: int
    name: str
    kernels: tuple[tuple[str, int], ...] = ()
    """Those that it launched on a GPU, with their nanoseconds."""


class _Measured(BaseException):
    """Ends the run before it saves its model."""


def labelled(function: Callable[..., Any], label: Callable[[], str]) -> Callable[..., Any]:
    @wraps(function)
    def marked(*arguments: Any, **options: Any) -> Any:
        with record_function(_MARK + label()):
            return function(*arguments, **options)

    return marked


def add_labels() -> None:
    for label, places in _LABELLED.items():
        for owner, name in places:
            marked = labelled(getattr(owner, name), lambda label=label: label)
            is_static = isinstance(vars(owner)[name], staticmethod)
            setattr(owner, name, staticmethod(marked) if is_static else marked)
    # A layer that runs inside the backward pass is being recomputed.
    in_backward = torch._C._current_graph_task_id
    torch.nn.Linear.__call__ = labelled(
        torch.nn.Linear.__call__, lambda: "linear" if in_backward() < 0 else "again"
    )
    # An update's pass with no gradient is made again later, with one.
    Model.tree_hidden = labelled(
        Model.tree_hidden, lambda: "forward" if torch.is_grad_enabled() else "no gradient"
    )


def part_of(stack: list[str]) -> str:
    """What a moment counts as, given what is running then, from the outermost in."""
    labels = [name.removeprefix(_MARK) for name in stack if name.startswith(_MARK)]
    if own := [label for label in labels if label in PARTS]:
        return own[-1]
    if not any(name.startswith(("aten::", "mkldnn::")) for name in stack):
        return "Python"
    if not any(name.endswith(_PRODUCTS) for name in stack):
        return "memory traffic"
    if "again" in labels or labels[:2] == ["update", "no gradient"]:
        return "products, done again"
    return "products, backward" if labels == ["update"] else "products, forward"


def account(events: Iterable[Event], on_gpu: bool) -> dict[str, Counter[str]]:
    """Seconds by phase and part. Each moment counts once."""
    seconds: dict[str, Counter[str]] = defaultdict(Counter)
    stack: list[Event] = []
    now = 0

    def count(nanoseconds: int, *innermost: str) -> None:
        if stack and (phase := stack[0].name.removeprefix(_MARK)) in PHASES:
            names = [*(event.name for event in stack), *innermost]
            seconds[phase][part_of(names)] += nanoseconds / 1e9

    def advance(until: int) -> None:
        nonlocal now
        if not on_gpu:
            count(until - now)
        now = until

    last = Event(2**63, 2**63, "")
    for event in [*sorted(events, key=lambda event: (event.start, -event.end)), last]:
        while stack and stack[-1].end <= event.start:
            advance(stack[-1].end)
            stack.pop()
        advance(event.start)
        stack.append(event)
        for name, nanoseconds in event.kernels:
            count(nanoseconds, next((_KERNELS[k] for k in _KERNELS if k in name), "aten::other"))
    return seconds


def measure(job: dict[str, Any]) -> tuple[list[Event], dict[str, Any]]:
    """The events of the last step, and the figures of the one before on a GPU, or else its own."""
    on_gpu, steps = job["device"] == "cuda", []
    profiler = profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu])
    job = repeated(job, 3 if on_gpu else 1)  # On a GPU, the first whole step compiles kernels.

    def report(figures: dict[str, Any]) -> None:
        steps.append(figures)
        if len(steps) == len(job["steps"]) - 1:
            profiler.start()
        elif len(steps) == len(job["steps"]):
            profiler.stop()
            raise _Measured

    with tempfile.TemporaryDirectory() as scratch, suppress(_Measured):
        cg.Run.__exit__ = lambda *_: None
        callgrove_steps.train(job, os.path.join(scratch, "run"), report)
    return events_of(profiler.profiler.kineto_results.events()), steps[-1 - on_gpu]


def events_of(profiled: list[Any]) -> list[Event]:
    launched, on_host = defaultdict(list), []
    for one in profiled:
        if one.device_type() == torch.autograd.DeviceType.CPU:
            on_host.append(one)
        elif not one.is_user_annotation():
            launched[one.correlation_id()].append((one.name(), one.duration_ns()))

    def kernels(one: Any) -> tuple[tuple[str, int], ...]:
        # Operators are numbered apart from CUDA's calls, whose names begin so.
        return tuple(launched.pop(one.correlation_id(), ())) if one.name().startswith("cu") else ()

    return [Event(one.start_ns(), one.end_ns(), one.name(), kernels(one)) for one in on_host]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workload", choices=WORKLOADS, default="toolbox")
    parser.add_argument("--model", default=cg.Config().model)
    parser.add_argument("--size", choices=SIZES, help="random weights, with --model's tokenizer")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--json", action="store_true")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()
    if args.threads != torch.get_num_threads():  # It slows attention, unlike OMP_NUM_THREADS.
        torch.set_num_threads(args.threads)
    add_labels()
    with tempfile.TemporaryDirectory() as folder:
        if args.size:
            save_random_model(args.size, AutoTokenizer.from_pretrained(args.model), Path(folder))
        model = folder if args.size else args.model
        job = make_job(model, WORKLOADS[args.workload], args.threads, args.device)
        events, figures = measure(job | {"settings": parse_overrides(args.settings)})
    seconds, gflops = account(events, args.device == "cuda"), ceiling(args.device) / 1e9
    if args.device == "cuda":
        for phase in PHASES:
            seconds[phase]["Python"] = figures[f"{phase}_s"] - seconds[phase].total()
    if args.json:
        return print(json.dumps({**seconds, "ceiling_gflops": gflops}))
    print(f"{'':22}{'Sampling':>10}{'Update':>10}")
    for part in PARTS:
        print(f"{part:22}" + "".join(f"{seconds[phase][part]:10.3f}" for phase in PHASES))
    print(f"{'all':22}" + "".join(f"{seconds[phase].total():10.3f}" for phase in PHASES))
    least = figures["update_gflop"] / gflops
    print(f"At the ceiling of {gflops:.0f} GFLOPS, the update's arithmetic takes {least:.3f} s.")


if __name__ == "__main__":
    main()
