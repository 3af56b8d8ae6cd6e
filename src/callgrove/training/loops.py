"""The built-in loop, written with the public calls of `Run`. An algorithm is only settings."""

import logging
from collections.abc import Callable
from typing import Any

from callgrove.errors import WorkerFailed
from callgrove.training.results import Result
from callgrove.training.run import Run
from callgrove.training.setup.prepare import prepare
from callgrove.training.setup.resolving import ConfigSource, as_config

_log = logging.getLogger(__name__)


def train(
    config: ConfigSource = None,
    *,
    resume: bool = False,
    trust: bool = False,
    on_step: Callable[[dict[str, float]], object] | None = None,
    **settings: Any,
) -> Result:
    """Train a model. `config` is a `Config`, a dict or a file, and `settings` override it."""
    restarts = 0
    while True:
        run = Run(prepare(as_config(config, settings), resume=resume, trust=trust), on_step=on_step)
        try:
            with run:
                if run.config.offline:
                    for examples in run.batches():
                        run.update(examples)
                else:
                    for _ in run.steps():
                        run.train_step()
            return run.result
        except WorkerFailed as error:
            if (restarts := restarts + 1) > run.config.cluster.restarts:
                raise
            _log.warning("%s\nRestart %d, from the last checkpoint.", error, restarts)
            resume, settings = True, settings | {"out": run.config.out}
