"""Rehearse each role of a job, and add up their memory for each device."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from callgrove import losses
from callgrove.cluster import colocation
from callgrove.cluster.placement import SCRATCH_PREFIX, gpus_by_role, needs_workers, place
from callgrove.cluster.servers.commands import command_line, memory_fraction, with_given_share
from callgrove.cluster.transfer.routes import role_of, weight_route
from callgrove.config import Config
from callgrove.engine.learning.logits import LOGITS_PER_SLICE
from callgrove.engine.learning.packing import PASS_FACTORS
from callgrove.errors import InputError
from callgrove.losses.options import declare, needs_of
from callgrove.models.loading import ModelSpec
from callgrove.models.memory.budgets import (
    Held,
    holds_reference,
    loads_reference,
    weight_bytes,
    with_budgets,
)
from callgrove.models.memory.free_memory import Memory
from callgrove.models.parallel.mesh_fit import check_parallelism
from callgrove.protocols import Loss, LossInputs
from callgrove.records import MAIN
from callgrove.runs.findings.history import Finding
from callgrove.tools.advisor.hardware import GB, Hardware
from callgrove.tools.advisor.rehearsal.roles import (
    RESTING,
    HostedModel,
    Parts,
    learner_peak,
    sampler_peak,
)
from callgrove.tools.advisor.workload import Workload
from callgrove.training.setup.rewards import models_beside_learner, models_in
from callgrove.util.secrets import without_keys
from callgrove.util.tracebacks import describe

# Python with its libraries; or CUDA's context and NCCL's buffers.
_RUNTIME = {"cpu": 0.65 * GB, "mps": 0.65 * GB, "cuda": 1.5 * GB}
_PORT = 8000
"""The port that is shown in a server's command. A run takes any that is free."""


class Rehearsal:
    """A job on some hardware. Making one is quick, and `run` takes seconds to find its memory.

    `config` must be resolved, and have its precision. It gets the budgets that a run would choose.
    """

    def __init__(
        self, config: Config, functions: Mapping[str, Any], work: Workload, hardware: Hardware
    ) -> None:
        self.functions, self.work, self.hardware = functions, work, hardware
        self.roles: dict[str, Parts] = {}
        """What each role holds of one device at its peak."""
        self.devices: dict[str, Parts] = {}
        """What a device holds at its peak, for each role that has devices of its own."""
        self.problems: list[Finding] = []
        """The reasons that the job does not fit."""
        self.flat_reason: str | None = None
        self.loss_error: str | None = None
        """What the loss raised, after which a plain one stood in for it."""
        config = with_given_share(config).updated({"device": hardware.device})
        check_parallelism(config, training=True)
        self._runtime = {"runtime": _RUNTIME[hardware.device]}
        self._on_workers = needs_workers(config)
        self._shared = self._on_workers and _shares_gpus(config, hardware)
        sends_weights = self._on_workers and config.samples
        self.route = weight_route(config, self._shared) if sends_weights else None
        self.config = config = self._budgeted(config)
        self._spec = ModelSpec.of(config, functions)
        has_servers = config.samples and config.sampler.engine != "builtin"
        policies = (MAIN, *config.policies) if has_servers and not config.sampler.url else ()
        scratch = Path(SCRATCH_PREFIX)
        self._servers = {
            name: role_of(config, name, scratch, self.route, training=True, shared=self._shared)
            for name in policies
        }
        """The role of each policy's servers, if the job starts any."""

    @property
    def certain(self) -> float:
        """The bytes on a learner's device that are known without running."""
        held = Held.of(self.config, self.hardware.device, self.functions["loss"], training=True)
        return held.resting + held.gradients

    @property
    def may_fit(self) -> bool:
        fits = self.certain <= colocation.USABLE * self.hardware.memory
        return fits and not self.problems and not list(self._server_problems())

    @property
    def fits(self) -> bool:
        return not self.problems

    def run(self) -> Self:
        # Only rehearsals compute on the meta device, and each says which device that stands for.
        for by_device in LOGITS_PER_SLICE, PASS_FACTORS:
            by_device["meta"] = by_device[self.hardware.device]
        for role, models in self._groups().items():
            parts, flat_reason = learner_peak(models, self.work)
            self.roles[role] = self._runtime | parts
            if role == "learner":
                self.flat_reason = flat_reason
        if sampler := self._sampler():
            self.roles["sampler"] = sampler
        if size := sum(weight_bytes(model, self.config) for model in self._reward_models()):
            self.roles["reward_model"] = {"reward_model": size}
        self.devices = self._devices()
        self.problems = self.problems or [*self._server_problems(), *self._device_problems()]
        return self

    def commands(self) -> dict[str, list[str]]:
        """The command that starts each policy's servers, less any token in `sampler.args`."""
        return {
            name: list(map(without_keys, command_line(self._spec.for_policy(name), role, _PORT)))
            for name, role in self._servers.items()
        }

    def _budgeted(self, config: Config) -> Config:
        hardware, loss = self.hardware, self.functions["loss"]
        memory = Memory(int(hardware.memory), int(hardware.memory - self._runtime["runtime"]))
        memory = colocation.beside(memory, config, models_beside_learner(config))
        if not self._shared:
            return with_budgets(config, hardware.device, memory.free, training=True, loss=loss)
        config = colocation.with_shared_budgets(config, memory, loss)
        try:
            return colocation.with_server_share(config, memory, loss)
        except InputError as error:
            message, _, fix = str(error).partition(". ")
            self.problems.append(Finding("does_not_fit", f"{message}.", fix))
        if config.sampler.engine == "builtin" or config.sampler.memory_fraction:
            return config
        least = math.ceil(100 * colocation.least_for_samplers(config) / memory.total) / 100
        return config.updated({"sampler.memory_fraction": min(1, least)})

    def _groups(self) -> dict[str, list[HostedModel]]:
        """The models that each group of ranks holds."""
        config, spec, loss = self.config, self._spec, self._with_fallback(self.functions["loss"])
        reference = loads_reference(config, loss) and not config.reference.gpus
        learner = [HostedModel(spec.for_policy(name), loss, reference) for name in config.trained]
        groups = {"learner": learner}
        if not self._on_workers:  # Otherwise a frozen policy is only in its samplers.
            frozen = [name for name in config.policies if name not in config.trained]
            learner += [HostedModel(spec.for_policy(name), None) for name in frozen]
        if config.reference.gpus:
            specs = [spec] if holds_reference(config, loss) else []
            specs += [spec.for_teacher()] if config.teacher.model else []
            groups["reference"] = [
                HostedModel(s.sharded(config.reference.gpus), None) for s in specs
            ]
        elif config.teacher.model:
            learner.append(HostedModel(spec.for_teacher(), None))
        if config.critic.model and config.critic.gpus:
            critic = spec.for_critic().sharded(config.critic.gpus)
            groups["critic"] = [HostedModel(critic, losses.value)]
        elif config.critic.model:
            learner.append(HostedModel(spec.for_critic(), losses.value))
        return groups

    def _with_fallback(self, loss: Loss) -> Loss:
        """Catch the loss's errors, since a correct one may check values, which are fake here."""

        @declare(needs_of(loss))
        def rehearsed(inputs: Any) -> Any:
            try:
                return loss(inputs)
            except Exception as error:
                self.loss_error = describe(error)
                return inputs.logprobs if isinstance(inputs, LossInputs) else inputs.values

        return rehearsed

    def _sampler(self) -> Parts:
        config = self.config
        if self._servers:
            return {"server": self._server_bytes()}
        if not config.samples or config.sampler.url:
            return {}
        parts = dict(self._runtime) if self._on_workers else {}
        for name in (MAIN, *config.policies):
            spec = self._spec.for_policy(name)
            own = sampler_peak(spec, self.work, beside_learner=not self._on_workers)
            parts |= {part: parts.get(part, 0) + size for part, size in own.items()}
        return parts

    def _server_bytes(self) -> float:
        """A server takes the whole of its share of the GPU when it starts."""
        if self.hardware.device != "cuda":
            return colocation.least_for_samplers(self.config)
        shares = (memory_fraction(self.config, role) for role in self._servers.values())
        return sum(shares) * self.hardware.memory

    def _devices(self) -> dict[str, Parts]:
        config, devices = self.config, dict(self.roles)
        if self._on_workers and self.hardware.device != "cuda":
            return {"learner": self._on_one_machine()}
        if self._shared or not self._on_workers:
            sampler, learner = devices.pop("sampler", {}), devices["learner"]
            own = {part: size for part, size in sampler.items() if part != "runtime"}
            resting = {part: size for part, size in learner.items() if part in RESTING}
            sampling = self._runtime | resting | own
            if self._shared:
                sampling["runtime"] += sampler.get("runtime", 0)
                sampling["weights_in_transit"] = colocation.in_transit(config)
                asleep = colocation.ASLEEP * (1 + len(config.policies))
                learner = learner | {"sleeping_sampler": asleep}
            devices["learner"] = max(learner, sampling, key=lambda parts: sum(parts.values()))
        if not config.cluster.rollout_gpus:  # The controller then puts it on the first GPU.
            devices["learner"] = devices["learner"] | devices.pop("reward_model", {})
        return devices

    def _on_one_machine(self) -> Parts:
        placement = place(self.config, 0, training=True)
        counts = {"learner": placement.learner, "sampler": placement.samplers}
        counts |= {"reference": placement.reference, "critic": placement.critic}
        total = {"controller": self._runtime["runtime"]}
        for role, parts in self.roles.items():
            each = len(counts[role]) / self.config.cluster.nodes if role in counts else 1
            total |= {part: total.get(part, 0) + each * size for part, size in parts.items()}
        return total

    def _server_problems(self) -> Iterator[Finding]:
        if not self._servers:
            return
        least, share = colocation.least_for_samplers(self.config), self._server_bytes()
        if least > share:
            yield Finding(
                "does_not_fit",
                f"A server needs {least / GB:.0f} GB of each GPU, and has {share / GB:.0f}.",
                "Raise sampler.tensor or sampler.memory_fraction.",
            )

    def _device_problems(self) -> Iterator[Finding]:
        memory = self.hardware.memory
        for role, parts in self.devices.items():
            # A server keeps within its share, so the margin is for the rest.
            server = parts.get("server", 0)
            if server + (sum(parts.values()) - server) / colocation.USABLE > memory:
                yield Finding(
                    "does_not_fit",
                    f"A {role.replace('_', ' ')}'s device needs {sum(parts.values()) / GB:.1f} GB, "
                    f"and has {memory / GB:.1f}, of which a tenth is left for fragmentation.",
                    _remedy(parts),
                )

    def _reward_models(self) -> list[str]:
        """The reward models that take memory on the hardware that is rehearsed for."""
        config = self.config
        if config.cluster.rollout_gpus or self.hardware.device == "cpu":
            return models_in(config.reward)
        return models_beside_learner(config)


def _shares_gpus(config: Config, hardware: Hardware) -> bool:
    if hardware.device != "cuda":
        return False
    if (needed := sum(gpus_by_role(config, training=True).values())) > hardware.count:
        raise InputError(f"These settings need {needed} GPUs, and there are {hardware.count}.")
    return place(config, hardware.per_node, training=True).samplers_share_gpus


def _remedy(parts: Parts) -> str:
    largest = max(parts, key=lambda name: parts[name])
    if largest == "activations":
        return "Lower micro_batch_tokens, or for one long episode set mesh.context or mesh.tensor."
    if largest in ("cache", "sampling"):
        return "Lower sampling.cache_tokens."
    if largest == "sampler_weights":
        return "Lower sampling.cache_tokens, or divide the weights with vLLM and sampler.tensor."
    if largest == "reward_model":
        return "Give it a GPU of its own, with cluster.rollout_workers=1 cluster.rollout_gpus=true."
    return "Use more GPUs with mesh.shard, or set lora.rank=16 or mesh.offload=true."
