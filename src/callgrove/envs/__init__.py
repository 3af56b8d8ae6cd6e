"""Ready rollouts and tasks. An environment is an async function of a task and a context."""

from callgrove.envs.rollouts import shortlisted, single_turn
from callgrove.envs.shortlist import shortlist

__all__ = ["shortlist", "shortlisted", "single_turn"]
