"""A run's memory and time, from the sizes of its models, its tokens and its hardware."""

import math
from dataclasses import dataclass
from functools import cache

import torch

from callgrove.advisor.hardware import GB, Hardware
from callgrove.advisor.workload import Workload
from callgrove.cluster.placement import needs_workers
from callgrove.config import Config
from callgrove.learning.logits import LOGITS_PER_SLICE
from callgrove.models.memory import Dimensions, budgets, count_parameters, kept_tokens
from callgrove.models.pretrained import load_architecture
from callgrove.run.functions import load_function
from callgrove.run.rewards import models_in
from callgrove.run.updating import uses_reference
from callgrove.sampling.decoders import PREFILL_TOKENS
from callgrove.sampling.sampler import MAX_RUNNING

# Python with its libraries and the holes in its heap; or CUDA's context and its allocator's holes.
_RUNTIME = {"cpu": 0.65 * GB, "mps": 0.65 * GB, "cuda": 1.5 * GB}
_USABLE = 0.9


@dataclass(frozen=True)
class Estimate:
    parts: dict[str, float]
    """Bytes on a learner's device at its peak."""
    sampler: float | None
    """Bytes on each device that only samples."""
    fits: bool
    seconds: dict[str, float]
    """Of `sampling` and the `update` in a step, and of one `evaluation`."""

    @property
    def memory(self) -> float:
        return sum(self.parts.values())


@cache
def sizes_of(model: str) -> tuple[int, Dimensions]:
    architecture = load_architecture(model)
    return count_parameters(architecture), Dimensions.of(architecture)


class Estimator:
    """`config` has been resolved, and has its precision."""

    def __init__(self, config: Config, workload: Workload, hardware: Hardware) -> None:
        self._config, self._work, self._hardware = config, workload, hardware
        self._parameters, self._sizes = sizes_of(config.model)
        self._dtype = torch.bfloat16 if config.precision == "bf16" else torch.float32
        self._bytes, self._runtime = self._dtype.itemsize, _RUNTIME[hardware.device]
        self._has_reference = bool(config.shaping.kl) or uses_reference(
            config, load_function("loss", config.loss)
        )
        self._ways = config.mesh.size / config.mesh.replicate
        self._apart = needs_workers(config) and config.samples
        """Whether samplers have weights of their own."""

    def estimate(self) -> Estimate:
        config, hardware, held = self._config, self._hardware, self._held()
        architecture, spare = load_architecture(config.model), hardware.memory - sum(held.values())
        micro, slots = budgets(
            architecture, spare, hardware.device, self._dtype, recompute=config.recompute
        )
        serving = self._serving(config.sampling.cache_tokens or slots)
        kept = config.kept_tokens
        if kept is None:
            kept = kept_tokens(config, architecture, spare, hardware.device)
        activations = self._activations(config.micro_batch_tokens or micro, kept)
        learning = {**held, "activations": activations}
        sampling = {key: value for key, value in held.items() if key != "gradients"}
        own = None
        if not self._apart:
            copies = config.samples * self._trained(config.model) * self._bytes
            sampling["sampling"] = serving + copies
        elif hardware.device == "cpu":
            ranks = {key: value * config.mesh.size for key, value in learning.items()}
            learning = ranks | {"sampling": serving + self._runtime, "controller": self._runtime}
        elif config.sampler.gpus or config.sampler.url:
            own = serving
        else:
            sampling["sampling"] = serving
        # A checkpoint is mapped while its tensors are converted.
        loading = {"runtime": self._runtime, "weights": held["weights"]}
        loading["file"] = 2 * self._parameters * (hardware.device == "cpu")
        peak = max((learning, sampling, loading), key=lambda parts: sum(parts.values()))
        fits = max(sum(peak.values()), own or 0) <= _USABLE * hardware.memory
        return Estimate({k: v for k, v in peak.items() if v}, own, fits, self._seconds())

    def _held(self) -> dict[str, float]:
        config, mesh = self._config, self._config.mesh
        critic = [config.critic.model] * bool(config.critic.model and not config.critic.gpus)
        learners = [config.of_policy(name).model for name in config.trained] + critic
        frozen = [config.of_policy(n).model for n in config.policies if n not in config.trained]
        trained = sum(self._trained(str(model)) for model in learners)
        # Adapters on one model share it, and are whole on each rank.
        bases = (
            {config.of_policy(name).model for name in config.trained} if config.lora.rank else ()
        )
        still = sum(self._frozen(str(model)) for model in (*bases, *critic * bool(bases), *frozen))
        ways = 1 if config.lora.rank else self._ways
        on_device = not (mesh.offload and self._hardware.device == "cuda")
        # DPO scores with the reference before it trains, and LoRA turns its adapter off.
        second = self._has_reference and not (
            config.lora.rank or config.offline or config.reference.gpus
        )
        judges = sum(sizes_of(model)[0] for model in models_in(config.reward))
        layer = self._parameters / self._sizes.layers + self._sizes.vocabulary * self._sizes.width
        gathered = 2 * self._bytes + (0 if config.lora.rank else 4)
        return {
            "runtime": self._runtime,
            "weights": (4 * trained / ways + still / self._ways) * on_device,
            "gradients": 4 * trained / ways * on_device,
            "optimizer": config.optim.bits / 4 * trained / ways * on_device,
            "reference": second * self._parameters * self._bytes / self._ways * on_device,
            "reward_model": judges * self._bytes * (not config.cluster.rollout_gpus),
            "gathered_layers": mesh.in_use * layer * gathered / mesh.tensor,
        }

    def _trained(self, model: str) -> float:
        parameters, sizes = sizes_of(model)
        each_layer = 9 * sizes.width + 2 * sizes.keys + 3 * sizes.inner
        return self._config.lora.rank * each_layer * sizes.layers or parameters

    def _frozen(self, model: str) -> float:
        parameters, sizes = sizes_of(model)
        if not (bits := self._config.lora.bits):
            return parameters * self._bytes
        tied = getattr(load_architecture(model), "tie_word_embeddings", False)
        embeddings = sizes.vocabulary * sizes.width * (1 if tied else 2)
        return embeddings * self._bytes + (parameters - embeddings) * (bits + 0.5) / 8

    def _activations(self, budget: int, kept: int) -> float:
        config, sizes, mesh = self._config, self._sizes, self._config.mesh
        episode = self._work.longest + (0 if config.offline else self._work.reply(config))
        share = self._work.step_tokens(config) / config.minibatches / mesh.data_size
        tokens = max(episode, min(budget * mesh.context, share)) / mesh.context
        # What a layer keeps for a token, with its norms in fp32 at any precision.
        in_layer = (
            24 * sizes.width + self._bytes * (6 * sizes.width + 4 * sizes.inner) / mesh.tensor
        )
        layers = sizes.layers  # A pipeline's stage has fewer, but holds several micro-batches.
        each = 4 * layers * sizes.width + 3 * in_layer if config.recompute else layers * in_layer
        logits = 4 * 4 * min(LOGITS_PER_SLICE[self._hardware.device], tokens * sizes.vocabulary)
        # Elsewhere the head's gradient is made whole before it is added.
        in_place = self._hardware.device == "cpu" and not mesh.in_use
        head = 0 if config.lora.rank or in_place else 4 * sizes.vocabulary * sizes.width
        return tokens * each + min(tokens, kept) * layers * in_layer + logits + head

    def _serving(self, slots: int) -> float:
        """What sampling takes of a device: the cache, and any weights of its own."""
        config, sizes, work = self._config, self._sizes, self._work
        if not config.samples:
            return 0
        own = self._apart * (self._frozen(config.model) / config.sampler.tensor + self._runtime)
        each = 2 * sizes.layers * sizes.keys * self._bytes
        if config.sampler.engine != "builtin":
            share = config.sampler.memory_fraction or (0.85 if config.sampler.gpus else 0.5)
            least = own + 8 * (work.longest + work.reply(config)) * each / config.sampler.tensor
            # A server that cannot start within its share is counted as not fitting.
            return (
                share * self._hardware.memory
                if least < share * self._hardware.memory
                else self._hardware.memory
            )
        tasks = work.held_out * (config.eval.every != 0)
        evaluation = work.prompt_tokens(config, tasks) + tasks * work.reply(config)
        step = 0 if config.offline else work.step_tokens(config)
        rows = min(MAX_RUNNING, max(tasks, config.tasks_per_step * config.group_size))
        passing = 16 * rows * sizes.vocabulary + PREFILL_TOKENS * self._bytes * 4 * sizes.inner
        return own + 1.5 * min(slots, max(step, evaluation)) * each + passing

    def _seconds(self) -> dict[str, float]:
        config, work, sizes, hardware = self._config, self._work, self._sizes, self._hardware
        # About a twentieth of a mixture's weights lie outside its experts.
        share = 0.05 + 0.95 * sizes.active_experts / sizes.experts
        token = 2 * self._parameters * share / hardware.flops
        models = 1 + bool(config.critic.model)
        trains = ((2 if config.lora.rank else 3) + config.recompute) * (
            1 if config.offline else config.epochs
        )
        scores = self._has_reference + (
            config.minibatches * config.epochs > 1 and not config.offline
        )
        ranks = config.mesh.size if hardware.device == "cuda" else 1
        update = work.step_tokens(config) * token * (trains * models + scores + models - 1) / ranks
        samplers = (config.sampler.gpus or ranks) if hardware.device == "cuda" else 1
        reading = self._parameters * self._bytes / hardware.bandwidth / config.sampler.tensor
        overhead = sizes.layers * (1e-4 if config.sampler.engine != "builtin" else 2e-3)

        def sampling(tasks: int, episodes: int) -> float:
            waves = math.ceil(episodes / MAX_RUNNING / samplers)
            computed = work.prompt_tokens(config, tasks) + episodes * work.reply(config)
            return computed * token / samplers + waves * work.reply(config) * (reading + overhead)

        size, held_out = config.tasks_per_step, work.held_out * (config.eval.every != 0)
        measuring = work.prompt_tokens(config, held_out) * token / ranks * config.offline
        return {
            "sampling": 0 if config.offline else sampling(size, size * config.group_size),
            "update": update,
            "evaluation": measuring
            + config.samples * sampling(held_out, held_out * config.eval.samples),
        }
