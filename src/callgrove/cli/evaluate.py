"""`callgrove eval`."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from callgrove.cli.common import AsJson, Overrides, command
from callgrove.config import Config, merge
from callgrove.run.checkpoints import find_run
from callgrove.run.evaluation import run_held_out
from callgrove.run.functions import load_function
from callgrove.run.metrics import evaluation_of
from callgrove.run.report import describe_evaluation, describe_model, say
from callgrove.run.settings import parse_overrides
from callgrove.run.setup import load_splits, resolve


def evaluate(
    model: Annotated[
        str, typer.Argument(metavar="MODEL_OR_RUN", help="A model, RUN, RUN@STEP or RUN@best.")
    ],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Measure a model on held-out tasks: a run's own, or those in data.eval=FILE."""
    with command(as_json) as document:
        config = _config(model, parse_overrides(overrides or []))
        rollout = load_function("rollout", config.rollout)
        reward = load_function("reward", config.reward)
        tasks = load_splits(config).held_out

        from callgrove.run.engine import Engine  # Imports torch, so bad input is refused first.

        engine = Engine(config, reward, trainable=False)
        try:
            say(describe_model(config.model, engine.facts))
            result = evaluation_of(run_held_out(engine.collector, rollout, tasks))
        finally:
            engine.close()
        print(describe_evaluation(result))
        document |= vars(result)


def _config(model: str, overrides: Mapping[str, Any]) -> Config:
    settings: dict[str, Any] = {}
    if found := find_run(model):
        settings = found[0].settings()
        # A loop of the user's own may have passed a rollout that the config does not name.
        used = found[0].info()["functions"]["rollout"][-1]["name"]
        settings = merge(settings, {"rollout": used})
        if "train" in merge({}, overrides).get("data", {}):
            settings["data"] = {}
    config = resolve(Config(**merge(settings, {"model": model, **overrides})))
    unused = {"train": None} if config.data.eval else {}
    return config.updated({"data": unused, "eval": {"every": None}})
