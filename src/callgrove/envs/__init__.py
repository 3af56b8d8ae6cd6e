"""Ready rollouts and tasks. An environment is an async function of a task and a context."""

from collections.abc import Callable
from typing import Any

from callgrove.envs.built_in.frozen_lake import frozen_lake
from callgrove.envs.built_in.household import household
from callgrove.envs.memory import summary, window
from callgrove.envs.rollouts import shortlisted, single_turn
from callgrove.envs.shortlist import by_keywords, shortlist
from callgrove.envs.tool_loop import use_tools

ROLLOUTS: dict[str, Callable[..., Any]] = {
    "single_turn": single_turn,
    "shortlist": shortlisted,
    "frozen_lake": frozen_lake,
    "household": household,
}
