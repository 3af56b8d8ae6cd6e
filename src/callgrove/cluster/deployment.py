"""Start a run's workers where the placement puts them, and wire them together."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from callgrove.cluster.learners import RankGroup, RemoteLearner
from callgrove.cluster.machines import Machine
from callgrove.cluster.placement import SCRATCH_PREFIX, Seat, place
from callgrove.cluster.players import PlayerHost, RemotePlayers
from callgrove.cluster.rank import Rank
from callgrove.cluster.samplers import SamplerPool
from callgrove.cluster.shipping import Code
from callgrove.cluster.transfer import choose_transfer, goes_direct
from callgrove.cluster.workers import Worker, call_all, results
from callgrove.config import Config, Mesh
from callgrove.errors import InputError
from callgrove.models import loading, pretrained
from callgrove.models.loading import Blueprint
from callgrove.models.mesh_fit import check_mesh
from callgrove.protocols import Learner, Sampler
from callgrove.rollouts.background import Background
from callgrove.sampling.absent import NoSampler
from callgrove.sampling.replica import BuiltinReplica
from callgrove.sampling.servers.server import Role
from callgrove.sampling.servers.sglang import SglangServer
from callgrove.sampling.servers.vllm import VllmServer

_ENGINES = {"builtin": BuiltinReplica, "vllm": VllmServer, "sglang": SglangServer}


class Deployment:
    """`stack` stops every worker. They also stop if this process dies."""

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
    ) -> None:
        gpus = len(machines[0].gpus)
        self.config = config = config.updated({"device": "cuda" if gpus else "cpu"})
        self._machines, self._stack, self._code = machines, stack, Code.here()
        self._seconds = config.limits.worker_seconds
        self._seats = place(config, gpus, training=training)
        shared = self._seats.samplers_share_gpus
        direct = training and config.samples and goes_direct(config, shared)
        if training:
            check_mesh(pretrained.load_architecture(config.model), config.mesh)
        if training and config.critic.model and not config.critic.gpus:
            check_mesh(pretrained.load_architecture(config.critic.model), config.mesh)
        self._role = Role(self._make_scratch(), training, shared, direct)

        # All are started before any is waited for, so that their imports overlap.
        seats, self._engine = self._seats, _ENGINES[config.sampler.engine]
        learners = self._start_all("Learner rank", Rank, seats.learner)
        references = self._start_all("Reference rank", Rank, seats.reference)
        critics = self._start_all("Critic rank", Rank, seats.critic)
        samplers = self._start_all("Sampler", self._engine, seats.samplers)
        players = self._start_all("Rollout worker", PlayerHost, seats.rollouts)
        self._check_storage([*learners, *references, *critics, *samplers])
        ranks, reference, critic = map(self._join, (learners, references, critics))
        self._groups = [group for group in (ranks, reference, critic) if group]
        self._blueprint = self._make_blueprint(functions, ranks)
        self.facts: dict[str, Any] = {"device": config.device, "precision": self.config.precision}
        self.learners: dict[str, Learner] = {}
        if ranks:
            self.facts = ranks.all("load", self._blueprint, weights.get("policy"), True)[0]
            self.learners["policy"] = RemoteLearner(ranks, reference)
            if self.config.critic.model:
                self.learners["critic"] = self._load_critic(ranks, critic, weights.get("critic"))
            ranks.all("release")
        if reference:
            reference.all("load", _sharded(self._blueprint, config.reference.gpus), None, False)
        self.sampler: Sampler = NoSampler()
        if samplers:
            self.sampler = SamplerPool(
                self._load_samplers(dict(enumerate(samplers))),
                self._restart_sampler,
                choose_transfer(config, ranks, self._role.scratch, shared) if ranks else None,
                background,
                seconds=self._seconds,
                make_room=(lambda: ranks.all("release")) if ranks and shared else None,
                overlapping=training and config.staleness > 0,
            )
        self.players = self._load_players(players, functions, background)
        self.facts["workers"] = self._describe(direct)

    def check(self) -> None:
        for group in self._groups:
            group.check()

    def _make_scratch(self) -> Path:
        """Beside the checkpoints, since that is the place which every node is known to see."""
        parent = self.config.out or ("." if self.config.cluster.on_ray else tempfile.gettempdir())
        Path(parent).mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=parent)).absolute()
        self._stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        return scratch

    def _make_blueprint(self, functions: Mapping[str, Any], ranks: RankGroup | None) -> Blueprint:
        if ranks:
            fast = self.config.precision == "auto" and all(ranks.all("has_fast_bf16"))
            self.config = loading.completed(self.config, fast_bf16=fast)
        return Blueprint.of(self.config, functions, self._merged(self.config.model, "initial"))

    def _merged(self, model: str, name: str) -> Path | None:
        """Neither shards nor a server can merge an adapter."""
        if not pretrained.is_adapter(model):
            return None
        pretrained.merge_adapter(model, self._role.scratch / name)
        return self._role.scratch / name

    def _load_critic(
        self, ranks: RankGroup, own: RankGroup | None, weights: Path | None
    ) -> RemoteLearner:
        critic = self.config.critic
        blueprint = self._blueprint.for_critic(self._merged(str(critic.model), "critic"))
        if own:
            facts = own.all("load", _sharded(blueprint, critic.gpus), weights, True)[0]
        else:
            facts = ranks.all("load_beside", blueprint, weights)[0]
        self.facts["critic_flat_reason"] = facts["flat_reason"]
        return RemoteLearner(own) if own else RemoteLearner(ranks, which=1)

    def _join(self, workers: Sequence[Worker]) -> RankGroup | None:
        if not workers:
            return None
        group = RankGroup(workers, self._seconds)
        group.all("hold", Rank, self.config.device, doing="starting")
        group.join()
        return group

    def _load_samplers(self, workers: Mapping[int, Worker]) -> list[Worker]:
        calls = {
            worker: worker.call("hold", self._engine, self._blueprint, self._role, index)
            for index, worker in workers.items()
        }
        results(calls, self._seconds, "starting")
        return list(calls)

    def _restart_sampler(self, index: int) -> Worker:
        seats = self._seats.samplers
        worker = self._start(f"Sampler {index}", self._engine, seats[index], seats)
        self._check_storage([worker])
        return self._load_samplers({index: worker})[0]

    def _load_players(
        self, workers: Sequence[Worker], functions: Mapping[str, Any], background: Background
    ) -> RemotePlayers | None:
        if not workers:
            return None
        arguments = PlayerHost, self._blueprint.config, functions["parser"]
        call_all(workers, self._seconds, "hold", *arguments)
        return RemotePlayers(workers, functions["reward"], self.sampler, background)

    def _start_all(self, name: str, kind: type, seats: Sequence[Seat]) -> list[Worker]:
        return [self._start(f"{name} {n}", kind, seat, seats) for n, seat in enumerate(seats)]

    def _start(self, name: str, kind: type, seat: Seat, peers: Sequence[Seat]) -> Worker:
        machine, seats = self._machines[seat.machine], self._seats
        # The roles take turns on the cores, unless sampling overlaps learning.
        rivals = [*seats.learner, *seats.samplers] if self.config.staleness else peers
        threads = machine.cores // max(1, sum(other.machine == seat.machine for other in rivals))
        given = None if self.config.cluster.on_ray else os.environ.get("OMP_NUM_THREADS")
        env = {
            **machine.env,
            "CUDA_VISIBLE_DEVICES": ",".join(machine.gpus[place] for place in seat.gpus),
            "OMP_NUM_THREADS": given or str(max(1, threads)),
            "CALLGROVE_WORKER": name,
            "CALLGROVE_LOCAL_PEERS": str(sum(other.machine == seat.machine for other in peers)),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        where = f" on {machine.host}" if len(self._machines) > 1 else ""
        worker = Worker(name + where, machine.host, machine.start(env))
        self._stack.callback(worker.kill)
        worker.call("install", self._code, kind)
        return worker

    def _check_storage(self, workers: Sequence[Worker]) -> None:
        seen = call_all(workers, self._seconds, "sees", self._role.scratch)
        if not all(seen):
            raise InputError(
                f"{workers[seen.index(False)].name} cannot see {self._role.scratch.parent}. Put "
                "`out` on a file system that every node has at the same path."
            )

    def _describe(self, direct: bool) -> str:
        config, seats = self.config, self._seats
        axes = [f"{axis} {size}" for axis, size in config.mesh if size > 1]
        roles = {
            f"learner ranks ({', '.join(axes) or 'no mesh'})": seats.learner,
            "reference ranks": seats.reference,
            "critic ranks": seats.critic,
            f"{config.sampler.engine} samplers": seats.samplers,
            "rollout workers": seats.rollouts,
        }
        text = ", ".join(f"{role}: {len(held)}" for role, held in roles.items() if held)
        text += f"; on {', '.join(m.host for m in self._machines)}" * config.cluster.on_ray
        text += "; the samplers share the learner's GPUs" * self._role.shared
        sends = self._role.training and config.samples
        return text + f"; weights go {'directly' if direct else 'by disk'}" * sends


def _sharded(blueprint: Blueprint, ranks: int) -> Blueprint:
    mesh = Mesh(shard=ranks).model_dump()
    return replace(blueprint, config=blueprint.config.updated({"mesh": mesh}))
