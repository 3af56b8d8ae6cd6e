"""Choose how new weights reach the samplers. Nothing here needs a process, a server or a GPU."""

import platform
from dataclasses import dataclass
from pathlib import Path

from callgrove.cluster.role import Role
from callgrove.cluster.servers.commands import given_flags
from callgrove.cluster.transfer.links import NCCL_BACKENDS, Backend
from callgrove.cluster.transfer.nccl_versions import NO_NCCL
from callgrove.config import Config
from callgrove.errors import InputError
from callgrove.records import MAIN

_NAMES = {"gloo": "gloo", "nccl": "NCCL", "vllm": "NCCL", "memory": "shared memory", None: "disk"}


@dataclass(frozen=True)
class WeightRoute:
    link: Backend | None
    """None means that the weights go through a folder."""
    reason: str

    @property
    def name(self) -> str:
        return _NAMES[self.link]

    def __str__(self) -> str:
        return f"by {self.name}, since {self.reason}"


def weight_route(
    config: Config, colocated: bool, nccl: tuple[str, str] | None = None
) -> WeightRoute:
    """`nccl` is the learner's version and the server's, where they are known."""
    sampler = config.sampler
    if sampler.transfer == "disk":
        return WeightRoute(None, "sampler.transfer=disk")
    direct = _direct_route(config, colocated, nccl)
    obstacle, fix = _obstacle(config, direct.link), "Leave it out."
    if not obstacle and nccl and direct.link in NCCL_BACKENDS and not _can_join(*nccl):
        obstacle = (
            f"NCCL joins only equal versions, and the learner has {nccl[0]} where "
            f"{sampler.engine} has {nccl[1]}"
        )
        fix = "Install one version of torch in both environments, or leave it out."
    if sampler.transfer == "direct":
        if obstacle:
            raise InputError(f"sampler.transfer=direct cannot work, since {obstacle}. {fix}")
        return direct
    if obstacle:
        return WeightRoute(None, obstacle)
    if sampler.url:
        return WeightRoute(None, "a running server may not have been started for a direct transfer")
    if sampler.engine != "builtin" and config.device == "cpu":
        return WeightRoute(None, "the server runs on the CPU")
    return direct


def role_of(
    config: Config,
    policy: str,
    scratch: Path,
    route: WeightRoute | None,
    *,
    training: bool,
    shared: bool,
) -> Role:
    """Describe the run to one policy's samplers. `route` is None if it sends no weights."""
    trained = training and policy in config.trained
    link = route.link if route and trained else None
    replayed = trained and config.replay_routing and _has_experts(config.of_policy(policy).model)
    count = len((MAIN, *config.policies))
    return Role(scratch / f"of-{policy}", trained, shared, link, count, replayed)


def _has_experts(model: str) -> bool:
    from callgrove.models.memory.budgets import Dimensions  # These import torch.
    from callgrove.models.metadata import load_architecture

    return Dimensions.of(load_architecture(model)).experts > 1


def _direct_route(config: Config, colocated: bool, nccl: tuple[str, str] | None) -> WeightRoute:
    engine = config.sampler.engine
    if config.device == "cpu":
        return WeightRoute("memory" if engine == "vllm" else "gloo", "the run is on CPUs")
    if colocated:
        link: Backend = "gloo" if engine == "sglang" else "memory"
        return WeightRoute(link, "NCCL cannot join two processes on one GPU")
    reason = "the samplers have GPUs of their own"
    if nccl:
        reason += f", and both sides load NCCL {nccl[0]}"
    elif engine != "builtin":
        reason += " (both sides must load one version of NCCL)"
    return WeightRoute("vllm" if engine == "vllm" else "nccl", reason)


def _obstacle(config: Config, link: Backend | None) -> str | None:
    sampler = config.sampler
    if config.mesh.pipeline > 1:
        return "no one rank of a pipeline has every layer"
    if sampler.engine == "builtin":
        return None
    if config.lora.rank:
        return "a server takes a LoRA adapter as a folder"
    if link == "memory" and "--worker-extension-cls" in given_flags(sampler.args):
        return "sampler.args has a --worker-extension-cls, and shared memory needs ours"
    if link == "memory" and config.device == "cpu" and (sampler.url or config.cluster.nodes > 1):
        return "vLLM on a CPU takes weights directly only if it is started on the learner's machine"
    if link == "memory" and config.device == "cpu" and platform.system() != "Linux":
        return "vLLM on a CPU takes weights directly through shared memory, which needs Linux"
    return None


def _can_join(ours: str, theirs: str) -> bool:
    return ours == theirs != NO_NCCL
