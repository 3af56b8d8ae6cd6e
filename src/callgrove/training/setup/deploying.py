"""Load a run's samplers and learners: in this process, or on workers if its settings need them."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from callgrove.cluster.machines import Machine, this_machine
from callgrove.cluster.placement import check_settings, needs_workers
from callgrove.cluster.ray_nodes import ray_machines
from callgrove.config import Config
from callgrove.engine.rollouts.background import Background
from callgrove.protocols import CRITIC, Learner
from callgrove.records import MAIN
from callgrove.training.setup.rewards import models_beside_learner

if TYPE_CHECKING:
    from callgrove.cluster.deployment import Deployment


def find_machines(config: Config, stack: ExitStack, training: bool) -> list[Machine]:
    """The machines for the run's workers. A run in one process has none."""
    check_settings(config)
    if not training and not config.samples:
        return []
    if config.cluster.on_ray:
        return ray_machines(config, stack, training=training)
    return [this_machine(config, training=training)] if needs_workers(config) else []


def deploy(
    config: Config,
    functions: Mapping[str, Any],
    machines: Sequence[Machine],
    background: Background,
    stack: ExitStack,
    training: bool,
    weights: Mapping[str, Path],
) -> tuple["Deployment | InProcess | EmbeddingModel", list[Any]]:
    """The loaded models, and the layers of those policies that are in this process."""
    if config.trains_retriever:
        return EmbeddingModel(config, functions, weights), []
    if not machines:
        return (local := InProcess(config, functions, background, training, weights)), local.layers
    from callgrove.cluster.deployment import Deployment

    workers = Deployment(
        config,
        functions,
        machines,
        background,
        stack,
        training=training,
        weights=weights,
        reward_models=models_beside_learner(config),
    )
    stack.callback(background.shutdown)  # First, or rollouts would revive the samplers.
    workers.config = workers.config.updated({"device": config.device})
    return workers, []


class InProcess:
    """Each policy's sampler and learner on one copy of its weights, with `Deployment`'s fields."""

    critic: Learner | None = None
    teacher: Learner | None = None
    rollout_workers = None

    def __init__(
        self,
        config: Config,
        functions: Mapping[str, Any],
        background: Background,
        training: bool,
        weights: Mapping[str, Path],
    ) -> None:
        import torch
        from transformers import GradientCheckpointingLayer

        from callgrove.cluster.colocation import beside
        from callgrove.engine.learning.learner import TorchLearner
        from callgrove.engine.sampling.absent import NoSampler
        from callgrove.engine.sampling.sampler import BuiltinSampler, Samplers
        from callgrove.models.devices import pick_device, pick_dtype
        from callgrove.models.loading import ModelSpec, completed
        from callgrove.models.memory.budgets import with_budgets
        from callgrove.models.memory.free_memory import memory_of
        from callgrove.models.model import Model

        device = pick_device(config.device)
        config = completed(config, fast_bf16=pick_dtype("auto", device) == torch.bfloat16)
        free = beside(memory_of(device), config, models_beside_learner(config)).free
        loss = functions.get("loss")
        self.config = config = with_budgets(config, device.type, free, training=training, loss=loss)
        spec = ModelSpec.of(config, functions)
        self.learners: dict[str, Learner] = {}
        self.samplers, self.layers = Samplers(), list[Any]()
        bases: dict[str, Model] = {}
        turns = asyncio.Lock()
        for name in (MAIN, *config.policies):
            own, trained = spec.for_policy(name), name in config.trained
            trainable, base = training and trained, bases.get(own.config.model)
            if not (trainable or base or own.scalar):
                own = replace(own, unmerged=str(weights.get(name, own.initial)))
            learner = TorchLearner.load(
                own, trainable=trainable, checkpoint=weights.get(name), base=base
            )
            modules = learner.model.network.modules()
            self.layers += [one for one in modules if isinstance(one, GradientCheckpointingLayer)]
            if learner.model.adapter:
                bases.setdefault(own.config.model, learner.model)
            if trained:
                self.learners[name] = learner
            if name == MAIN:
                self.facts = learner.model.facts
            self.samplers[name] = NoSampler()
            if config.samples and (cache := config.sampling.cache_tokens):
                self.samplers[name] = BuiltinSampler(learner.model, cache, background, turns)
        if training and config.critic.model:
            self.critic = critic = TorchLearner.load(
                spec.for_critic(), trainable=True, checkpoint=weights.get(CRITIC)
            )
            self.facts = {**self.facts, "critic_flat_reason": critic.model.flat_reason}
        if training and config.teacher.model:
            self.teacher = teacher = TorchLearner.load(spec.for_teacher(), trainable=False)
            self.facts = {**self.facts, "teacher_flat_reason": teacher.model.flat_reason}

    def check(self) -> None:
        """There is no worker that could have died."""


class EmbeddingModel(InProcess):
    """The learner of `algorithm=retriever`, which has no sampler."""

    def __init__(
        self, config: Config, functions: Mapping[str, Any], weights: Mapping[str, Path]
    ) -> None:
        from callgrove.engine.embedding_learner import EmbeddingLearner
        from callgrove.engine.sampling.absent import NoSampler
        from callgrove.engine.sampling.sampler import Samplers
        from callgrove.models.devices import pick_device
        from callgrove.models.retrieval.encoder import Encoder

        encoder = Encoder(str(weights.get(MAIN, config.model)), pick_device(config.device))
        learner = EmbeddingLearner(encoder, config, functions["optimizer"])
        self.facts = {key: learner.model.facts[key] for key in ("device", "precision")}
        self.config = config.updated({"precision": self.facts["precision"]})
        self.learners, self.samplers = {MAIN: learner}, Samplers({MAIN: NoSampler()})
