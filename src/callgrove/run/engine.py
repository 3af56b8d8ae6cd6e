"""Wire a model to a sampler and a learner, in this process or on workers."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from callgrove.cluster.machines import Machine, this_machine
from callgrove.cluster.placement import check_settings, needs_workers
from callgrove.cluster.ray_nodes import ray_machines
from callgrove.config import Config
from callgrove.protocols import Learner, Sampler
from callgrove.rollouts.background import Background
from callgrove.rollouts.collector import Collector
from callgrove.rollouts.context import Policy
from callgrove.rollouts.player import Player, Players


class Engine:
    """A loaded policy, and the means to run episodes on it.

    transformers is slow to import, so that waits until the input and the hardware are checked.
    """

    config: Config
    """With the values that depend on the model and the hardware filled in."""
    facts: Mapping[str, Any]
    sampler: Sampler
    learners: dict[str, Learner]
    """The `policy`, and any `critic`. Workers hold them only for training."""

    def __init__(
        self,
        config: Config,
        functions: Mapping[str, Any],
        *,
        trainable: bool,
        weights: Mapping[str, Path] | None = None,
    ) -> None:
        """`weights` are a checkpoint's, by the name of the model."""
        self._functions, self._trainable, self._weights = functions, trainable, weights or {}
        self.check: Callable[[], None] = lambda: None
        """Raises if one of the learner's workers has died."""
        with ExitStack() as stack:
            machines = _machines(config, stack, trainable)
            from callgrove.models.loading import load_chat

            self.template, context_length = load_chat(config, functions["parser"])
            self._background = stack.enter_context(Background(config.limits.rollout_seconds))
            players: Players | None = None
            if machines:
                players = self._on_workers(config, machines, stack)
            else:
                self._in_this_process(config)
            policy = Policy(self.sampler, self.template, context_length)
            players = players or Player(policy, functions["reward"], config)
            self.collector = Collector(players, config, self._background)
            self.close = stack.pop_all().close

    def _in_this_process(self, config: Config) -> None:
        import torch

        from callgrove.learning.learner import TorchLearner
        from callgrove.models.devices import pick_device, pick_dtype
        from callgrove.models.loading import Blueprint, completed
        from callgrove.sampling.absent import NoSampler
        from callgrove.sampling.sampler import BuiltinSampler

        fast = pick_dtype("auto", pick_device(config.device)) == torch.bfloat16
        self.config = config = completed(config, fast_bf16=fast)
        blueprint, weights = Blueprint.of(config, self._functions), self._weights
        policy = TorchLearner.load(
            blueprint, trainable=self._trainable, checkpoint=weights.get("policy")
        )
        self.learners, self.facts, self.sampler = (
            {"policy": policy},
            policy.model.facts,
            NoSampler(),
        )
        if self._trainable and config.critic.model:
            self.learners["critic"] = critic = TorchLearner.load(
                blueprint.for_critic(), trainable=True, checkpoint=weights.get("critic")
            )
            self.facts = {**self.facts, "critic_flat_reason": critic.model.flat_reason}
        if config.samples:
            cache_tokens = config.sampling.cache_tokens
            self.sampler = BuiltinSampler(policy.model, cache_tokens, self._background)

    def _on_workers(
        self, config: Config, machines: Sequence[Machine], stack: ExitStack
    ) -> Players | None:
        from callgrove.cluster.deployment import Deployment

        workers = Deployment(
            config,
            self._functions,
            machines,
            self._background,
            stack,
            training=self._trainable,
            weights=self._weights,
        )
        stack.callback(self._background.shutdown)  # First, or rollouts would revive the samplers.
        self.config = workers.config.updated({"device": config.device})
        self.facts, self.sampler, self.check = workers.facts, workers.sampler, workers.check
        self.learners = workers.learners
        return workers.players


def _machines(config: Config, stack: ExitStack, training: bool) -> list[Machine]:
    check_settings(config)
    if not training and not config.samples:
        return []
    if config.cluster.on_ray:
        return ray_machines(config, stack, training=training)
    return [this_machine(config, training=training)] if needs_workers(config) else []
