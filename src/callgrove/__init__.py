"""Reinforcement learning for language models that call functions."""

from callgrove import envs, rewards
from callgrove.algorithms import advantages, losses
from callgrove.config import Config
from callgrove.envs import shortlist, use_env, use_tools, with_tasks
from callgrove.errors import CallgroveError, ContextFull, InputError, WorkerFailed
from callgrove.loops.train import train
from callgrove.protocols import Context, LossInputs, ValueInputs
from callgrove.records import Episode, Example, Group, Reply, Reward, Task, ToolCall, Turn
from callgrove.run.run import Run

__all__ = [
    "CallgroveError",
    "Config",
    "Context",
    "ContextFull",
    "Episode",
    "Example",
    "Group",
    "InputError",
    "LossInputs",
    "Reply",
    "Reward",
    "Run",
    "Task",
    "ToolCall",
    "Turn",
    "ValueInputs",
    "WorkerFailed",
    "advantages",
    "envs",
    "losses",
    "rewards",
    "shortlist",
    "train",
    "use_env",
    "use_tools",
    "with_tasks",
]
