"""The sections that say where a run's work is done."""

import shlex
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
)

from callgrove.config.values import (
    Count,
    CountOrZero,
    NotNegative,
    Section,
    Text,
    listed,
)


def _words(value: Any) -> Any:
    """A command line's, from one text or from a list in which numbers may stand bare."""
    if isinstance(value, str):
        return shlex.split(value)
    return [str(word) for word in value] if isinstance(value, list | tuple) else value


def web_address(url: str) -> str:
    if not url.startswith(("http://", "https://")):
        raise ValueError("write it as http://HOST:PORT")
    return url.rstrip("/").removesuffix("/v1")


_Url = Annotated[str, AfterValidator(web_address)]


class Mesh(Section):
    """The learner's ranks. Their number is the product of the axes."""

    replicate: Count = 1
    shard: Count = 1
    tensor: Count = 1
    pipeline: Count = 1
    context: Count = 1
    expert: Count = 1
    offload: bool = False
    """Keep parameters, gradients and the optimiser in host memory."""

    @property
    def data_size(self) -> int:
        """How many shares a batch is cut into."""
        return self.replicate * self.shard * self.expert

    @property
    def size(self) -> int:
        return self.data_size * self.tensor * self.pipeline * self.context

    @property
    def in_use(self) -> bool:
        return self.size > 1 or self.offload


class Sampler(Section):
    engine: Literal["builtin", "vllm", "sglang"] = "builtin"
    replicas: Count | None = None
    """None is as many as its GPUs hold, or one on CPUs."""
    tensor: Count = 1
    gpus: CountOrZero = 0
    """0 shares the learner's."""
    memory_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    python: Text | None = None
    url: Annotated[list[_Url], BeforeValidator(listed), Field(min_length=1)] | None = None
    args: Annotated[list[str], BeforeValidator(_words)] = Field(default_factory=list)
    transfer: Literal["auto", "direct", "disk"] = "auto"


class Reference(Section):
    gpus: CountOrZero = 0
    """0 shares the learner's."""


class Cluster(Section):
    address: str | None = None
    """Of a Ray cluster's head, or `auto`."""
    nodes: Count = 1
    gpus_per_node: Count | None = None
    rollout_workers: CountOrZero = 0
    """0 runs rollouts and rewards in the controller."""
    rollout_gpus: bool = False
    """Give each of those workers a GPU, for a reward model."""
    restarts: CountOrZero = 0
    wait_seconds: NotNegative = 0.0
    """For nodes that are busy or still starting."""

    @property
    def on_ray(self) -> bool:
        return self.address is not None or self.nodes > 1
