"""Reinforcement learning: sample, give credit, update."""

from collections.abc import Callable
from typing import Any

from callgrove.run.resolving import ConfigSource
from callgrove.run.run import Result, Run

LOOP = "rl"


def train(
    config: ConfigSource = None,
    *,
    resume: bool = False,
    on_step: Callable[[dict[str, float]], object] | None = None,
    **settings: Any,
) -> Result:
    """Train a model. `config` is a `Config`, a dict or a file, and `settings` override it."""
    with Run(config, resume=resume, on_step=on_step, loop=LOOP, **settings) as run:
        for groups in run.rollouts():
            run.update(run.advantages(groups))
    return run.result
