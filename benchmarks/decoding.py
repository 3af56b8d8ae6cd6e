"""What the built-in sampler costs the host for each token, apart from the model's arithmetic.

    python benchmarks/decoding.py

The model is two attention layers of Qwen3-8B's shape on the meta device, where the sampler does
what it would on a GPU. Time inside torch's operators is left out, and the operators are counted. A
step in which long prompts join has further passes, so the median of the steps with one is given
too. What each layer adds to issue its attention is given apart. To measure another commit, put its
`src` on PYTHONPATH.
"""

import argparse
import asyncio
import json
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import mean, median
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from callgrove.engine.sampling.sampler import BuiltinSampler
from callgrove.models.model import Model
from callgrove.models.tree.attention import Layout, tree_attention
from callgrove.protocols import Request

ROWS, VOCABULARY = 256, 1024
HEADS, KEY_HEADS, HEAD_SIZE = 32, 8, 128


class Meter(TorchDispatchMode):
    """Keeps running totals of what torch is asked to do."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds, self.operators, self.sent, self.calls, self.read = 0.0, 0, 0, 0, 0
        self.passes, self.in_a_layer = 0, Counter[str]()
        self.shapes: set[tuple[tuple[int, ...], ...]] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None):
        start = time.process_time()
        result = operator(*args, **kwargs or {})
        name = operator.__name__
        if name.startswith("scaled_dot_product_attention"):
            self.shapes.add(tuple((*one.shape, *one.stride()) for one in args[:4]))
            self.calls += 1
            self.read += args[1].shape[0] * args[1].shape[2]
        elif name.startswith(("to.", "_to_copy")) and args[0].is_cpu and result.is_meta:
            self.sent += args[0].nbytes
        self.operators += 1
        self.seconds += time.process_time() - start
        return result

    def totals(self) -> dict[str, float]:
        return {
            "ms": 1000 * (time.process_time() - self.seconds),
            "operators": self.operators,
            "calls": self.calls,
            "keys_read": self.read,
        }

    def split(self) -> dict[str, float]:
        """The totals outside the layers, and those of one layer."""
        totals = self.totals()
        return {
            "passes": self.passes,
            "sent_kb": self.sent / 1000,
            **{name: totals[name] - 2 * self.in_a_layer[name] for name in ("ms", "operators")},
            **{f"layer_{name}": self.in_a_layer[name] for name in totals},
        }


class TwoLayers(Model):
    """It only attends, and finds every token equally likely."""

    meter: Meter
    on_step: Callable[[], None]

    def tree_hidden(self, tokens: Any, positions: Any, layout: Layout) -> Tensor:
        self.meter.passes += 1
        self.tensor(tokens), self.tensor(positions)
        query, key = (
            torch.empty((1, heads, len(tokens), HEAD_SIZE), dtype=self.dtype, device="meta")
            for heads in (HEADS, KEY_HEADS)
        )
        layer = partial(tree_attention, SimpleNamespace(layer_idx=0), query, key, key, None)
        output, _ = layer(tree=layout)
        # The first layer also makes what all layers share, so a second shows a layer's own cost.
        before = self.meter.totals()
        layer(tree=layout)
        self.meter.in_a_layer.update(self.meter.totals())
        self.meter.in_a_layer.subtract(before)
        return output[0].flatten(1)

    def head(self, hidden_ND: Tensor) -> Tensor:
        self.on_step()
        return torch.zeros(len(hidden_ND), VOCABULARY)


def requests(count: int, group: int, length: int, steps: int, ragged: bool) -> Iterator[Request]:
    """Ragged prompts and replies differ in length, so that rows leave at nearly every step."""
    random = np.random.default_rng(0)
    for first in range(0, count, group):
        size = random.integers(length * 3 // 4, length * 5 // 4) if ragged else length
        prompt = random.integers(VOCABULARY, size=size)
        for seed in range(first, first + group):
            reply = int(random.integers(1, 4 * steps)) if ragged else steps + 1
            yield Request(tuple(prompt.tolist()), reply, 1.0, seed)


def measure(asked: list[Request], cache_tokens: int, steps: int) -> dict[str, float]:
    """For each of `steps` steps after the first, which computes the first prompts."""
    config = transformers.Qwen3Config(
        num_attention_heads=HEADS, num_key_value_heads=KEY_HEADS, head_dim=HEAD_SIZE
    )
    network = SimpleNamespace(config=config, device="meta", parameters=list)
    model = TwoLayers(network, torch.bfloat16)
    model.flat_reason, meter, totals = None, Meter(), []

    async def sample() -> None:
        enough, loop = asyncio.Event(), asyncio.get_running_loop()

        def on_step() -> None:
            totals.append(meter.split())
            if len(totals) > steps:
                loop.call_soon_threadsafe(enough.set)

        model.meter, model.on_step = meter, on_step
        with ThreadPoolExecutor(1, initializer=meter.__enter__) as executor:
            sampler = BuiltinSampler(model, cache_tokens, executor)
            replies = asyncio.gather(*map(sampler.generate, asked))
            ends = [replies, asyncio.create_task(enough.wait())]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if replies.done():
                replies.result()
            replies.cancel()
            await asyncio.gather(replies, return_exceptions=True)

    asyncio.run(sample())
    each = {name: np.diff([one[name] for one in totals[: steps + 1]]) for name in totals[0]}
    return {
        "ms_with_one_pass": round(median(each["ms"][each["passes"] == 1].tolist()), 1),
        **{name: round(mean(values.tolist()), 1) for name, values in each.items()},
        "shapes": len(meter.shapes),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--length", type=int, default=4000, help="of a prompt")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--only", default="", help="the cases whose name holds this")
    args = parser.parse_args()
    for group in (8, 1):
        for ragged in (False, True):
            name = f"groups of {group}, " + ("joining and leaving" if ragged else "steady")
            if args.only in name:
                count = 4 * ROWS if ragged else ROWS
                asked = list(requests(count, group, args.length, args.steps, ragged))
                # Once rows leave, the cache is full and has to evict for those that join.
                cache_tokens = ROWS // group * args.length * 21 // 20 + ROWS * 2 * args.steps
                print(json.dumps({name: measure(asked, cache_tokens, args.steps)}), flush=True)


if __name__ == "__main__":
    main()
