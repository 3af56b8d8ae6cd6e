"""A run's samplers, learners and rollout workers, whether in this process or on a cluster."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from callgrove.config import Config
from callgrove.engine.rollouts.background import Background
from callgrove.engine.rollouts.collector import Collector
from callgrove.engine.rollouts.context import EpisodeContext
from callgrove.engine.rollouts.runtime import EpisodeRuntime
from callgrove.engine.rollouts.worker import RolloutWorker, RolloutWorkers
from callgrove.errors import InputError
from callgrove.protocols import CRITIC, Learner
from callgrove.training.setup.deploying import deploy, find_machines
from callgrove.training.setup.fingerprints import with_commits


class Engine:
    def __init__(
        self,
        config: Config,
        functions: Mapping[str, Any],
        *,
        trainable: bool,
        weights: Mapping[str, Path] | None = None,
        context: type[EpisodeContext] = EpisodeContext,
    ) -> None:
        """`weights` are a checkpoint's, by the name of the policy, or under `CRITIC`."""
        with ExitStack() as stack:
            machines = find_machines(config, stack, trainable)
            # transformers is slow to import, so that waits until the hardware is checked.
            from callgrove.models.chats import load_chats

            config = with_commits(config, {})  # So that every worker loads the same.
            self.functions, self.trainable = functions, trainable
            self.chats = {} if config.trains_retriever else load_chats(config, functions["parser"])
            self.templates = {name: template for name, (template, _) in self.chats.items()}
            self.background = stack.enter_context(Background(config.limits.rollout_seconds))
            loaded, self._layers = deploy(
                config, functions, machines, self.background, stack, trainable, weights or {}
            )
            self.config = loaded.config
            """With the values that depend on the model and the hardware filled in."""
            self.facts, self.samplers, self.check = loaded.facts, loaded.samplers, loaded.check
            self.learners: dict[str, Learner] = loaded.learners
            """The learners of the trained policies. `models` has the critic too."""
            self.models = self.learners | ({CRITIC: loaded.critic} if loaded.critic else {})
            self.teacher = loaded.teacher
            workers: RolloutWorkers | None = loaded.rollout_workers
            if not workers:
                runtime = EpisodeRuntime(self.samplers, self.chats, config)
                stack.callback(runtime.resources.close_on, self.background)
                workers = RolloutWorker(runtime, functions["reward"], context)
            self.collector = Collector(workers, config, self.background)
            self.close = stack.pop_all().close

    def model(self, name: str) -> Learner:
        if name not in self.models:
            raise InputError("This run has no critic. Use algorithm=ppo, or set critic.model.")
        return self.models[name]

    @property
    def updates(self) -> int:
        """How many optimiser steps all models have had."""
        return sum(learner.version for learner in self.models.values())

    def publish(self, *policies: str) -> None:
        """Give the samplers of these policies, or of all, their learners' current weights."""
        for name in policies or self.learners:
            self.samplers[name].publish(self.learners[name].version)

    @contextmanager
    def checking(self, check_stop: Callable[[], None]) -> Iterator[None]:
        """Check before each layer, since reading a batch of prompts can take a CPU minutes."""
        with ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(layer.register_forward_pre_hook(lambda *_: check_stop()))
            yield

    def host_memory(self) -> float:
        """The share that is in use on this machine, or in its container."""
        import torch

        from callgrove.models.memory.free_memory import memory_of

        memory = memory_of(torch.device("cpu"))
        return round(1 - memory.free / memory.total, 3)
