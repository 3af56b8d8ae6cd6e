"""The sections that say where a run's work is done."""

import shlex
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from callgrove.config.values import Count, CountOrZero, NotNegative, Section, Text, listed
from callgrove.util.secrets import remember


def _words(value: Any) -> Any:
    """Accept a command line as one string, or as a list that may have unquoted numbers."""
    if isinstance(value, str):
        return shlex.split(value)
    return [str(word) for word in value] if isinstance(value, list | tuple) else value


def _remembered(words: list[str]) -> list[str]:
    """Remember the secret after a flag such as `--hf-token`, so that logs can hide it."""
    remember(" ".join(words))
    return words


def web_address(url: str) -> str:
    if not url.startswith(("http://", "https://")):
        raise ValueError("write it as http://HOST:PORT")
    if "@" in url or "?" in url:
        raise ValueError("the run stores it, so it can have no password or query")
    return url.rstrip("/").removesuffix("/v1")


_Url = Annotated[str, AfterValidator(web_address)]
_Flags = Annotated[list[str], BeforeValidator(_words), AfterValidator(_remembered)]


class Mesh(Section):
    """These settings give the device mesh of the learner, which is the model being trained. The
    number of ranks is the product of the axes. See docs/scaling.md#the-mesh."""

    replicate: Count = 1
    """The number of whole replicas, which average their gradients as in DDP."""
    shard: Count = 1
    """The FSDP2 size, over which parameters, gradients and optimiser state are sharded."""
    tensor: Count = 1
    """The tensor-parallel size, over which each matrix is split."""
    pipeline: Count = 1
    """The pipeline-parallel size: the number of stages that the layers are split into."""
    context: Count = 1
    """The context-parallel size, over which the tokens of each token tree are split."""
    expert: Count = 1
    """The expert-parallel size, over which the experts of an MoE model are split."""
    offload: bool = False
    """Keep parameters, gradients and optimiser state in host memory."""

    @property
    def data_size(self) -> int:
        """The number of data-parallel ranks, among which a batch is divided."""
        return self.replicate * self.shard * self.expert

    @property
    def size(self) -> int:
        return self.data_size * self.tensor * self.pipeline * self.context

    @property
    def in_use(self) -> bool:
        return self.size > 1 or self.offload


class Sampler(Section):
    """These settings choose the inference engine for rollouts and place it. See docs/scaling.md."""

    engine: Literal["builtin", "vllm", "sglang"] = "builtin"
    """The inference engine. vLLM and SGLang run as servers."""
    replicas: Count | None = None
    """The number of sampler replicas. The default is as many as the sampler's GPUs hold, or one on
    CPUs. Setting it moves the built-in sampler into worker processes."""
    tensor: Count = 1
    """The tensor-parallel size, which is the number of GPUs for one server."""
    gpus: CountOrZero = 0
    """The GPUs set aside for all replicas together. With 0, they are colocated on the learner's.
    With `device=cpu`, every count of GPUs is a count of processes."""
    memory_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """The fraction of each GPU's memory that a server takes. The default is 0.85, or what the
    learner leaves when they are colocated."""
    python: Text | None = None
    """The Python interpreter in which the server is installed. The default is callgrove's own."""
    url: Annotated[list[_Url], BeforeValidator(listed), Field(min_length=1)] | None = None
    """The URLs of running servers to use. See docs/scaling.md#attaching."""
    args: _Flags = Field(default_factory=list)
    """Further command-line flags for the server, as a list or as one string."""
    transfer: Literal["auto", "direct", "disk"] = "auto"
    """How updated weights reach the sampler. See docs/scaling.md#weights."""


class Reference(Section):
    """This setting places the reference model, from which a KL is measured, and any teacher."""

    gpus: CountOrZero = 0
    """Their own GPUs, over which they are sharded. With 0, they share the learner's."""


class Cluster(Section):
    """These settings describe the nodes and the worker processes. See docs/scaling.md."""

    address: str | None = None
    """The address of a Ray cluster's head node, or `auto`. Setting it makes the run use Ray."""
    nodes: Count = 1
    """The number of nodes. More than one makes the run use Ray."""
    gpus_per_node: Count | None = None
    """The GPUs to take on each node. The default is what the run's models and workers need."""
    rollout_workers: CountOrZero = 0
    """The number of processes for rollouts and rewards. 0 runs them in the controller process."""
    rollout_gpus: bool = False
    """Give each rollout worker a GPU, for a reward model."""
    restarts: CountOrZero = 0
    """How many times a learner that has died is restarted. See docs/scaling.md#failures."""
    wait_seconds: NotNegative = 0.0
    """How long to wait for nodes that are busy or still starting."""

    @property
    def on_ray(self) -> bool:
        return self.address is not None or self.nodes > 1
