"""The names that the `advantage` setting knows."""

from collections.abc import Callable
from typing import Any

from callgrove import advantages
from callgrove.config import Config

BY_NAME: dict[str, Callable[..., Any]] = {
    "grpo": advantages.grpo,
    "dr_grpo": advantages.dr_grpo,
    "rloo": advantages.rloo,
    "remax": advantages.remax,
    "opo": advantages.opo,
    "reinforce++": advantages.reinforce_pp,
    "reinforce++_baseline": advantages.reinforce_pp_baseline,
    "gae": advantages.gae,
    "step_gae": advantages.step_gae,
    "gigpo": advantages.gigpo,
    "siblings": advantages.siblings,
    "none": advantages.none,
}
_WITHIN_GROUPS = ("grpo", "dr_grpo", "rloo", "opo", "reinforce++_baseline", "gigpo")


def compares_episodes(config: Config) -> bool:
    """Whether the advantage compares a group's episodes, so that equal rewards teach nothing."""
    use = config.advantage.use or "grpo"
    return any(use in (name, BY_NAME[name]) for name in _WITHIN_GROUPS)
