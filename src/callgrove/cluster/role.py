"""What a sampler replica is told about the run."""

from dataclasses import dataclass
from pathlib import Path

from callgrove.cluster.transfer.links import Backend


@dataclass(frozen=True)
class Role:
    scratch: Path
    training: bool
    """Whether its policy is trained, and so sends it new weights."""
    colocated: bool
    """Whether it shares the learner's GPUs."""
    link: Backend | None
    """The backend of weight sync, or None if the weights come through a folder."""
    policies: int = 1
    """How many policies have a sampler on the same GPUs."""
    replayed: bool = False
    """Whether the learner will replay its choice of experts."""
