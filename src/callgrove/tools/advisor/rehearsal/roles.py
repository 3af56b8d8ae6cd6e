"""Take one process of a job through a step, with the code of a real run and no weights."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np
import torch

from callgrove.config import Config, Mesh
from callgrove.engine.learning.learner import TorchLearner
from callgrove.engine.learning.pipeline import PASSES_PER_STAGE
from callgrove.engine.sampling.choice import choose
from callgrove.engine.sampling.decoders import Row, TreeDecoder
from callgrove.engine.sampling.flat import FlatDecoder
from callgrove.engine.sampling.sampler import MAX_RUNNING
from callgrove.losses.options import needs_of
from callgrove.models.kernels.matmul import Copies, keeping_copies
from callgrove.models.loading import ModelSpec, load_model
from callgrove.models.memory import heap
from callgrove.models.memory.budgets import Dimensions, dtype_of
from callgrove.models.metadata import load_architecture
from callgrove.models.model import Model
from callgrove.protocols import Loss, Request
from callgrove.records import Example, TopK, Turn
from callgrove.tools.advisor.rehearsal.allocations import Allocations
from callgrove.tools.advisor.rehearsal.meta_device import as_rank, weightless
from callgrove.tools.advisor.workload import Workload

Parts = dict[str, float]
"""Bytes of memory, by what they are used for."""
RESTING = ("weights", "optimizer", "reference")
"""The parts that stay in use between updates."""


@dataclass(frozen=True)
class HostedModel:
    """One of the models that a rank holds."""

    spec: ModelSpec
    loss: Loss | None
    """It is None for a model that is not trained."""
    has_reference: bool = False


def learner_peak(models: Sequence[HostedModel], work: Workload) -> tuple[Parts, str | None]:
    """Return the memory of the fullest rank, and why the first model runs flat if it does."""
    mesh = models[0].spec.config.mesh
    ranks = {0, mesh.size - mesh.size // mesh.pipeline}  # A pipeline's first stage and its last.
    memory = [_rank_peak(models, work, rank) for rank in sorted(ranks)]
    return max(memory, key=lambda one: sum(one[0].values()))


def _rank_peak(
    models: Sequence[HostedModel], work: Workload, rank: int
) -> tuple[Parts, str | None]:
    config, meter, parts = models[0].spec.config, Allocations(), Counter[str]()

    def note(name: str) -> None:
        parts[name] += int(meter.settled()) - parts.total()

    with as_rank(config.mesh, rank) as ranks, meter.counting():
        learners, bases = list[TorchLearner](), dict[str, Model]()
        for hosted in models:
            name, trainable = hosted.spec.config.model, hosted.loss is not None
            base = None if ranks or hosted.spec.scalar else bases.get(name)
            spec = weightless(hosted.spec)
            learners.append(TorchLearner.load(spec, trainable=trainable, ranks=ranks, base=base))
            _count_quantised(learners[-1].model, config, meter)
            if learners[-1].model.adapter:
                bases.setdefault(name, learners[-1].model)
            note("weights")

        # A first step makes the optimiser's state, and the reference is loaded only after it.
        examples = _largest_batch(config, work, learners[0].model.vocabulary)
        if models[0].loss and (k := needs_of(models[0].loss).top_k):
            examples = [replace(e, turns=tuple(_with_top(t, k) for t in e.turns)) for e in examples]
        turns = [turn for example in examples for turn in example.turns]
        for hosted, learner in zip(models, learners, strict=True):
            if hosted.loss:
                for parameter in learner.model.trained.values():
                    parameter.grad = torch.zeros_like(parameter)
                learner.step(1.0)
                note("optimizer")
            if hosted.has_reference:
                learner.compute_logprobs([replace(turns[0], added_ids=(0,))], reference=True)
                note("reference")

        gradients = 0.0
        for hosted, learner in zip(models, learners, strict=True):
            if hosted.loss:
                learner.accumulate(examples, hosted.loss, needs_of(hosted.loss))
                with_gradients = meter.held
                learner.step(1.0)
                gradients = max(gradients, with_gradients - meter.held)
            else:
                learner.compute_logprobs(turns)
        activations = meter.peak - parts.total() - gradients
    found: Parts = {**parts, "gradients": gradients, "activations": activations}
    return _on_device(found, config, learners[0].model), learners[0].model.flat_reason


def sampler_peak(spec: ModelSpec, work: Workload, *, beside_learner: bool) -> Parts:
    """The built-in sampler's memory. Beside a learner, it adds only copies of trained weights."""
    config, meter, slots = spec.config, Allocations(), spec.config.sampling.cache_tokens
    assert slots is not None
    with as_rank(Mesh(), 0), meter.counting():
        trainable = beside_learner or config.lora.rank > 0
        model = load_model(weightless(spec), trainable=trainable)
        _count_quantised(model, config, meter)
        weights = meter.settled()
        rows = min(MAX_RUNNING, work.most_episodes(config))
        _decode(model, slots, rows, work.longest)
        decoding = meter.peak - weights
    # The KV cache's size is computed, since filling it would take as many passes as a run.
    if work.knows_turns:
        slots = min(slots, work.most_sampled_tokens(config))
    sizes = Dimensions.of(load_architecture(config.model))
    cache: float = slots * 2 * sizes.layers * sizes.keys * dtype_of(config).itemsize
    if not model.on_tree:  # Its rows share nothing, so they have filled most of the cache already.
        cache = max(0, cache - decoding)
    own_weights = 0 if beside_learner else weights
    return {"sampler_weights": own_weights, "sampling": decoding, "cache": cache}


@torch.no_grad()
def _decode(model: Model, slots: int, samples: int, length: int) -> None:
    """Prefill one prompt, and decode a few tokens for each sample of it."""
    decoder = TreeDecoder(model, slots) if model.on_tree else FlatDecoder(model, slots)
    waiting, rows = [Row([0] * length, length + 3) for _ in range(samples)], list[Row]()
    copies = Copies(model.network)
    for _ in range(3):  # The flat path admits one row first, to see how large its state is.
        admitted = decoder.admit(waiting, rows)
        rows, waiting = rows + waiting[:admitted], waiting[admitted:]
        with keeping_copies(copies):
            logits, places = decoder.logits(rows)
        choose(logits, places, [Request((), 1, 1.0, 0)] * len(rows), [0.5] * len(rows))
        for number, row in enumerate(rows):
            row.tokens.append(number % model.vocabulary)


def _count_quantised(model: Model, config: Config, meter: Allocations) -> None:
    if not config.lora.bits or model.ranks:
        return
    head = model.network.get_output_embeddings()
    linears = [module for module in model.network.modules() if isinstance(module, torch.nn.Linear)]
    frozen = [m.weight for m in linears if m is not head and not m.weight.requires_grad]
    # Each block of values has a scale too, which comes to half a bit for each.
    meter.add(frozen, share=(config.lora.bits + 0.5) / 8 / model.dtype.itemsize)


def _on_device(parts: Parts, config: Config, model: Model) -> Parts:
    """Allow for what the real device does otherwise than the meta device."""
    if config.device == "cuda":
        on_host = (*RESTING, "gradients") if config.mesh.offload else ()
        return {name: size for name, size in parts.items() if name not in on_host}
    activations, embeddings = parts["activations"], model.network.get_input_embeddings()
    if model.trained and model.adapter is None and not model.ranks:
        # A CPU adds to this gradient in place, and makes no second one.
        activations = max(0, activations - embeddings.weight.nbytes)
    parts = parts | {"activations": activations}
    return parts | {"heap": min(heap.slack(int(sum(parts.values()))), activations)}


def _largest_batch(config: Config, work: Workload, vocabulary: int) -> list[Example]:
    """A rank's batch of random ids. Two micro-batches do: the second has all the gradients too."""
    assert config.micro_batch_tokens is not None
    mesh = config.mesh
    passes = PASSES_PER_STAGE * mesh.pipeline if mesh.pipeline > 1 else 2
    budget = passes * config.micro_batch_tokens * mesh.context
    tasks = math.ceil(config.tasks_per_step / config.minibatches / mesh.data_size)
    random = np.random.default_rng(0)

    def ids(length: float) -> tuple[int, ...]:
        return tuple(random.integers(vocabulary, size=max(1, int(length))).tolist())

    prompt_length, reply_length = work.longest, work.longest_reply(config)
    sides = (1.0, -1.0) if config.on_pairs else (1.0,)
    if config.offline:  # Its lengths are those of whole examples.
        prompt_length, reply_length = work.longest // 2, work.longest // 2 // len(sides)
    system = ids(min(work.shared, prompt_length))
    examples: list[Example] = []
    # Episodes of unknown length are taken to fill the micro-batches.
    for _ in range(tasks) if work.knows_turns else count():
        prompt = system + ids(prompt_length - len(system))
        for sample in range(1 if config.offline else config.group_size):
            turns = tuple(_turn(config, prompt, ids(reply_length)) for _ in sides)
            advantages = [s for s, turn in zip(sides, turns, strict=True) for _ in turn.sampled_ids]
            budget -= reply_length * len(sides)
            if not config.tree or not examples:
                budget -= len(prompt)
            elif sample == 0:
                budget -= len(prompt) - len(system)
            if examples and budget < 0:
                return examples
            examples.append(Example(turns, tuple(advantages), tuple(advantages)))
    return examples


def _turn(config: Config, prompt: tuple[int, ...], reply: tuple[int, ...]) -> Turn:
    if config.algorithm == "reward_model":  # It gives one value, at the end of a side.
        prompt, reply = prompt + reply[:-1], reply[-1:]
    zeros = (0.0,) * len(reply)
    outputs: Any = dict.fromkeys(("reference_logprobs", "teacher_logprobs", "values"), zeros)
    return Turn(added_ids=prompt, sampled_ids=reply, logprobs=zeros, **outputs)


def _with_top(turn: Turn, k: int) -> Turn:
    zeros = np.zeros((len(turn.sampled_ids), k), np.float32)
    return replace(turn, top=TopK(k, k, zeros, zeros))
