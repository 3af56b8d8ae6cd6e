"""Ready rollouts and tasks. An environment is an async function of a task and a context."""

from callgrove.envs.memory import summary, window
from callgrove.envs.rollouts import shortlisted, single_turn
from callgrove.envs.shortlist import by_keywords, shortlist
from callgrove.envs.tool_loop import use_tools

__all__ = [
    "by_keywords",
    "shortlist",
    "shortlisted",
    "single_turn",
    "summary",
    "use_tools",
    "window",
]
