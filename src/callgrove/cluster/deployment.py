"""Start a run's workers where the placement puts them, and wire them together."""

import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from callgrove.cluster import colocation
from callgrove.cluster.code_upload import Code
from callgrove.cluster.learners import RankGroup, RemoteLearner
from callgrove.cluster.machines import Machine
from callgrove.cluster.placement import SCRATCH_PREFIX, Slot, place
from callgrove.cluster.rank import Rank
from callgrove.cluster.replica import BuiltinReplica
from callgrove.cluster.rollout_workers import RemoteRolloutWorkers, RolloutWorkerHost
from callgrove.cluster.samplers import SamplerPool
from callgrove.cluster.servers.commands import with_given_share
from callgrove.cluster.servers.sglang import SglangServer
from callgrove.cluster.servers.vllm import VllmServer
from callgrove.cluster.transfer.links import NCCL_BACKENDS
from callgrove.cluster.transfer.nccl_versions import NcclFinder, match_nccl
from callgrove.cluster.transfer.routes import role_of, weight_route
from callgrove.cluster.transfer.weight_sync import DirectSync, DiskSync, WeightSync
from callgrove.cluster.workers import Worker, call_all, results
from callgrove.config import Config
from callgrove.engine.rollouts.background import Background
from callgrove.engine.sampling.absent import NoSampler
from callgrove.engine.sampling.sampler import Samplers
from callgrove.errors import InputError
from callgrove.models import adapter_files, loading, pretrained
from callgrove.models.loading import ModelSpec
from callgrove.models.memory.budgets import holds_reference, with_budgets
from callgrove.models.parallel.mesh_fit import check_parallelism
from callgrove.protocols import CRITIC, Learner, Loss, Sampler
from callgrove.records import MAIN
from callgrove.util.containers import cpu_quota

_log = logging.getLogger(__name__)
_ENGINES = {"builtin": BuiltinReplica, "vllm": VllmServer, "sglang": SglangServer}
_TEACHER_INDEX = -1
"""Among the models that a rank holds, where the trained ones count from 0."""


class Deployment:
    """A run's workers. Closing `stack` stops them all, and so does the death of this process."""

    def __init__(
        self,
        config: Config,
        functions: Mapping[str, Any],
        machines: Sequence[Machine],
        background: Background,
        stack: ExitStack,
        *,
        training: bool,
        weights: Mapping[str, Path],
        reward_models: Sequence[str] = (),
    ) -> None:
        """The controller will load `reward_models` onto the first of the learner's devices."""
        gpus = len(machines[0].gpus)
        self.config = config = config.updated({"device": "cuda" if gpus else "cpu"})
        self._machines, self._stack, self._code = machines, stack, Code.here()
        self._seconds, self._engine = config.limits.worker_seconds, _ENGINES[config.sampler.engine]
        self._slots = slots = place(config, gpus, training=training)
        self._training, self._colocated = training, slots.samplers_share_gpus
        self._route = weight_route(config, self._colocated) if training and config.samples else None
        check_parallelism(config, training=training)
        self._scratch = self._make_scratch()
        self._holds_reference = holds_reference(config, functions.get("loss"))
        self._preload: str | None = None
        """The NCCL library that the learner and the samplers load in place of their own."""
        ours_to_start = config.sampler.engine != "builtin" and not config.sampler.url
        if ours_to_start and self._route and self._route.link in NCCL_BACKENDS:
            self._match_nccl()

        # All are started before any is waited for, so that their imports overlap.
        policies = (MAIN, *config.policies)
        learners = self._start_all("Learner rank", Rank, slots.learner)
        references = self._start_all("Reference rank", Rank, slots.reference)
        critics = self._start_all("Critic rank", Rank, slots.critic)
        samplers = {p: self._start_all(_sampler(p), self._engine, slots.samplers) for p in policies}
        rollouts = self._start_all("Rollout worker", RolloutWorkerHost, slots.rollouts)
        self._check_storage([*learners, *references, *critics, *chain(*samplers.values())])
        ranks, reference, critic = map(self._join, (learners, references, critics))
        self._groups = [group for group in (ranks, reference, critic) if group]

        if ranks:
            config = self._budget(ranks, functions.get("loss"), reward_models)
        spec = ModelSpec.of(config, functions)
        self._specs = {policy: self._spec_of(policy, spec) for policy in policies}
        self.facts: dict[str, Any] = {"device": config.device, "precision": config.precision}
        self.learners: dict[str, Learner] = {}
        self.critic: Learner | None = None
        self.teacher: Learner | None = None
        if ranks:
            self._load_learners(ranks, reference, critic, weights)
        self.samplers = Samplers()
        for policy, workers in samplers.items():
            self.samplers[policy] = self._make_pool(policy, workers, ranks, background)
        self.rollout_workers: RemoteRolloutWorkers | None = None
        if rollouts:
            arguments = RolloutWorkerHost, spec.config, functions["parser"]
            call_all(rollouts, self._seconds, "hold", *arguments)
            self.rollout_workers = RemoteRolloutWorkers(
                rollouts, functions["reward"], self.samplers, background
            )
            stack.callback(self.rollout_workers.close)
        self.facts["workers"] = self._describe()

    def check(self) -> None:
        for group in self._groups:
            group.check()

    def _match_nccl(self) -> None:
        """Choose the NCCL library first, since a worker loads it as soon as it starts."""
        sampler = self.config.sampler
        finders: list[list[Worker]] = []
        for slots, server in ((self._slots.learner, None), (self._slots.samplers, sampler)):
            one_on_each = list({slot.machine: slot for slot in slots}.values())
            finders.append(self._start_all("NCCL check", NcclFinder, one_on_each))
            call_all(finders[-1], self._seconds, "hold", NcclFinder, server)
        versions, self._preload = match_nccl(finders[0], finders[1], self._seconds)
        for worker in chain(*finders):
            worker.kill()
        self._route = weight_route(self.config, self._colocated, versions)
        if not self._route.link:
            _log.warning("Weights go %s. That is slower than NCCL.", self._route)

    def _make_scratch(self) -> Path:
        """Make a shared folder beside the checkpoints, where every node is known to see it."""
        parent = self.config.out or ("." if self.config.cluster.on_ray else tempfile.gettempdir())
        Path(parent).mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=parent)).absolute()
        self._stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        return scratch

    def _budget(self, ranks: RankGroup, loss: Loss | None, reward_models: Sequence[str]) -> Config:
        """Fill in the run's settings from the ranks' memory, and return those for its workers.

        Only the workers' have a server's share of the GPUs, since a run may resume on others.
        """
        fast = self.config.precision == "auto" and all(ranks.all("has_fast_bf16"))
        config = loading.completed(self.config, fast_bf16=fast)
        memory = min(ranks.all("memory"), key=lambda memory: memory.free)
        memory = colocation.beside(memory, config, reward_models)
        if not self._colocated:
            self.config = with_budgets(config, config.device, memory.free, training=True, loss=loss)
            return self.config
        self.config = colocation.with_shared_budgets(config, memory, loss)
        return colocation.with_server_share(with_given_share(self.config), memory, loss)

    def _spec_of(self, policy: str, main: ModelSpec) -> ModelSpec:
        config, spec = self.config, main.for_policy(policy)
        model, trained = spec.config.model, config.trained if self._training else ()
        if config.sampler.engine == "builtin" and policy not in trained:
            return replace(spec, unmerged=model)  # It only samples, and reads any model's files.
        # A server reads any files but an adapter's, and must match a learner of the same model.
        is_trained = any(config.of_policy(name).model == model for name in trained)
        return self._merged(spec) if is_trained or adapter_files.is_adapter(model) else spec

    def _merged(self, spec: ModelSpec) -> ModelSpec:
        """Write the model once as plain weights, if its files are not that.

        Neither shards nor a server can merge an adapter, or train FP8 or MXFP4 weights.
        """
        model = spec.config.model
        if not (adapter_files.is_adapter(model) or pretrained.is_dequantised(model)):
            return spec
        folder = self._scratch / f"initial-{hashlib.sha256(os.fsencode(model)).hexdigest()[:16]}"
        merged = replace(spec, merged=folder)
        if merged.initial == model:  # With `lora.bits`, the built-in engine reads the original.
            return spec
        if not folder.exists():
            pretrained.merge_adapter(model, folder)
        return merged

    def _load_learners(
        self,
        ranks: RankGroup,
        reference: RankGroup | None,
        critic: RankGroup | None,
        weights: Mapping[str, Path],
    ) -> None:
        main = self._specs[MAIN]
        self.facts = ranks.all("load", main, weights.get(MAIN), True)[0]
        self.learners[MAIN] = RemoteLearner(ranks, reference if self._holds_reference else None)
        for index, policy in enumerate(self.config.trained[1:], 1):
            ranks.all("load", self._specs[policy], weights.get(policy), True, index)
            self.learners[policy] = RemoteLearner(ranks, index=index)
        if self.config.critic.model:
            spec, group, index = self._merged(main.for_critic()), ranks, len(self.learners)
            if critic:
                spec, group, index = spec.sharded(self.config.critic.gpus), critic, 0
            facts = group.all("load", spec, weights.get(CRITIC), True, index)[0]
            self.facts["critic_flat_reason"] = facts["flat_reason"]
            self.critic = RemoteLearner(group, index=index)
        if self.config.teacher.model:
            spec, group = self._merged(main.for_teacher()), reference or ranks
            spec = spec.sharded(self.config.reference.gpus) if reference else spec
            facts = group.all("load", spec, None, False, _TEACHER_INDEX)[0]
            self.facts["teacher_flat_reason"] = facts["flat_reason"]
            self.teacher = RemoteLearner(group, index=_TEACHER_INDEX)
        ranks.all("release")
        if reference and self._holds_reference:
            reference.all("load", main.sharded(self.config.reference.gpus), None, False)

    def _make_pool(
        self, name: str, workers: Sequence[Worker], ranks: RankGroup | None, background: Background
    ) -> Sampler:
        if not workers:
            return NoSampler()
        config, slots, colocated = self.config, self._slots, self._colocated
        scratch, route = self._scratch, self._route
        role = role_of(config, name, scratch, route, training=self._training, shared=colocated)
        role.scratch.mkdir()
        sync: WeightSync | None = None
        if ranks and role.link:
            sync = DirectSync(ranks, config.trained.index(name), role.link, config, slots.senders)
        elif ranks and role.training:
            sync = DiskSync(ranks, config.trained.index(name), role.scratch, config.staleness + 2)
        hold = "hold", self._engine, self._specs[name], role

        def restart(n: int) -> Worker:
            worker = self._start(_sampler(name), self._engine, slots.samplers, n)
            self._check_storage([worker])
            results({worker: worker.call(*hold, n)}, self._seconds, "starting")
            return worker

        results({w: w.call(*hold, n) for n, w in enumerate(workers)}, self._seconds, "starting")
        return SamplerPool(
            workers,
            restart,
            sync,
            background,
            seconds=self._seconds,
            free_memory=(lambda: ranks.all("release")) if ranks and colocated else None,
            overlapping=self._training and config.staleness > 0,
        )

    def _join(self, workers: Sequence[Worker]) -> RankGroup | None:
        if not workers:
            return None
        group = RankGroup(workers, self._seconds)
        group.all("hold", Rank, self.config.device, doing="starting")
        group.join()
        return group

    def _start_all(self, name: str, kind: type, peers: Sequence[Slot]) -> list[Worker]:
        return [self._start(name, kind, peers, index) for index in range(len(peers))]

    def _start(self, name: str, kind: type, peers: Sequence[Slot], index: int) -> Worker:
        name, slot, slots = f"{name} {index}", peers[index], self._slots
        machine = self._machines[slot.machine]
        # The roles take turns on the cores, unless sampling overlaps learning.
        rivals = [*slots.learner, *slots.samplers] if self.config.staleness else peers
        threads = machine.cores // max(1, sum(other.machine == slot.machine for other in rivals))
        given = None if self.config.cluster.on_ray else os.environ.get("OMP_NUM_THREADS")
        if given == str(cpu_quota()):  # That is the whole container's, which the workers share.
            given = None
        env = {
            **machine.env,
            "CUDA_VISIBLE_DEVICES": ",".join(machine.gpus[place] for place in slot.gpus),
            "OMP_NUM_THREADS": given or str(max(1, threads)),
            "CALLGROVE_WORKER": name,
            "CALLGROVE_LOCAL_PEERS": str(sum(other.machine == slot.machine for other in peers)),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        if self._preload and slot in (*slots.learner, *slots.samplers):
            env["LD_PRELOAD"] = self._preload
        where = f" on {machine.host}" if len(self._machines) > 1 else ""
        worker = Worker(name + where, machine.host, machine.start(env))
        self._stack.callback(worker.kill)
        worker.call("install", self._code, kind)
        return worker

    def _check_storage(self, workers: Sequence[Worker]) -> None:
        seen = call_all(workers, self._seconds, "sees", self._scratch)
        if not all(seen):
            raise InputError(
                f"{workers[seen.index(False)].name} cannot see {self._scratch.parent}. Put "
                "`out` on a file system that every node has at the same path."
            )

    def _describe(self) -> str:
        config, slots = self.config, self._slots
        axes = [f"{axis} {size}" for axis, size in config.mesh if size > 1]
        roles = {
            f"learner ranks ({', '.join(axes) or 'no mesh'})": slots.learner,
            "reference ranks": slots.reference,
            "critic ranks": slots.critic,
            f"{config.sampler.engine} samplers": slots.samplers,
            "rollout workers": slots.rollouts,
        }
        text = ", ".join(f"{role}: {len(held)}" for role, held in roles.items() if held)
        if config.cluster.on_ray:
            text += f"; on {', '.join(machine.host for machine in self._machines)}"
        if self._colocated:
            text += "; the samplers share the learner's GPUs"
        if self._route:
            text += f"; weights go {self._route}"
        return text


def _sampler(policy: str) -> str:
    return "Sampler" if policy == MAIN else f"The {policy}'s sampler"
