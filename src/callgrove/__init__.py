"""Reinforcement learning for language models that call functions."""

from callgrove import advantages, envs, losses, rewards
from callgrove.config import Config
from callgrove.engine.rollouts import runtime as _rollouts
from callgrove.envs.env_loop import use_env
from callgrove.envs.functions import BadCall
from callgrove.envs.shortlist import Index as _Index
from callgrove.envs.shortlist import ToolRetriever as _ToolRetriever
from callgrove.envs.shortlist import shortlist
from callgrove.envs.tasks import with_tasks
from callgrove.envs.tool_loop import use_tools
from callgrove.errors import CallgroveError, ContextFull, InputError, WorkerFailed
from callgrove.protocols import Context, LossInputs, ValueInputs
from callgrove.records import (
    Episode,
    Evaluation,
    Example,
    Group,
    Reply,
    Reward,
    Task,
    ToolCall,
    Turn,
)
from callgrove.runs import display as _display
from callgrove.runs.checkpoints import locate_model as _locate_model
from callgrove.runs.earlier_stages import trained_keys_of as _trained_keys_of
from callgrove.training.loops import train
from callgrove.training.results import Result
from callgrove.training.run import STOP, Run
from callgrove.training.standalone import evaluate, load_tasks
from callgrove.util.secrets import strike_in_logs as _strike_in_logs
from callgrove.util.threads import prepare_torchs_threads as _prepare_torchs_threads

__all__ = [
    "STOP",
    "BadCall",
    "CallgroveError",
    "Config",
    "Context",
    "ContextFull",
    "Episode",
    "Evaluation",
    "Example",
    "Group",
    "InputError",
    "LossInputs",
    "Reply",
    "Result",
    "Reward",
    "Run",
    "Task",
    "ToolCall",
    "Turn",
    "ValueInputs",
    "WorkerFailed",
    "advantages",
    "envs",
    "evaluate",
    "load_tasks",
    "losses",
    "rewards",
    "shortlist",
    "train",
    "use_env",
    "use_tools",
    "with_tasks",
]


def _make_endpoint(runtime: _rollouts.EpisodeRuntime) -> _rollouts.Endpoint:
    # Imported at first use, so that the trainer works without `serving`.
    from callgrove.serving.endpoint.for_rollouts import EpisodeEndpoint

    return EpisodeEndpoint(runtime)


def _load_index(model: str) -> _Index:
    from callgrove.models.retrieval.index import load_index  # Imports torch.

    return load_index(_locate_model(model))


_rollouts.EpisodeRuntime.make_endpoint = _make_endpoint
_ToolRetriever.load_index = _load_index
_ToolRetriever.trained_keys_of = _trained_keys_of
_prepare_torchs_threads()
_strike_in_logs()
# The records lie below the code that can show them in a notebook.
Episode._repr_html_ = _display.episode  # type: ignore[attr-defined]
Evaluation._repr_html_ = _display.evaluation  # type: ignore[attr-defined]
Group._repr_html_ = _display.group  # type: ignore[attr-defined]
