"""`callgrove eval`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from callgrove.cli.common import AsJson, Overrides, command
from callgrove.config import SCALE_KEYS, Config
from callgrove.data.sources import describe_source, entries
from callgrove.errors import InputError
from callgrove.records import Task
from callgrove.run.checkpoints import find_run
from callgrove.run.engine import Engine
from callgrove.run.evaluation import evaluation_of, run_held_out
from callgrove.run.folder import RunFolder
from callgrove.run.report import describe_evaluation, describe_model, printable, say
from callgrove.run.resolving import resolve, with_reward_for
from callgrove.run.settings import parse_overrides
from callgrove.run.setup import load_functions, load_splits


def evaluate(
    model: Annotated[
        str, typer.Argument(metavar="MODEL_OR_RUN", help="A model, RUN, RUN@STEP or RUN@best.")
    ],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Measure a model on held-out tasks: a run's own, or those in data.eval=FILE."""
    with command(as_json) as document:
        given = parse_overrides(overrides or [])
        # RUN/model is the path that training prints, and means the run.
        found = find_run(model.rstrip("/").removesuffix("/model"))
        config, tasks = _for_run(model, found[0], given) if found else _for_model(model, given)
        functions = load_functions(config, ("rollout", "reward", "parser", "load_model"))
        source = config.data.eval or config.data.train or "the built-in task"
        say(f"Held-out tasks of {describe_source(source)}")

        engine = Engine(config, functions, trainable=False)
        try:
            say(describe_model(config.model, engine.facts))
            result = evaluation_of(run_held_out(engine.collector, functions["rollout"], tasks))
        finally:
            engine.close()
        print(printable(describe_evaluation(result)))
        document |= vars(result)


def _for_model(model: str, given: Mapping[str, Any]) -> tuple[Config, Sequence[Task]]:
    config = resolve(Config(model=model).updated(given))
    splits = load_splits(config)
    return with_reward_for(config, splits.reward), splits.held_out


def _for_run(model: str, run: RunFolder, given: Mapping[str, Any]) -> tuple[Config, Sequence[Task]]:
    # A loop of the user's own may have passed a rollout that the config does not name.
    used = run.info()["functions"]["rollout"][-1]["name"]
    # The hardware that it was trained on may not be here.
    settings = {key: value for key, value in run.settings().items() if key not in SCALE_KEYS}
    stored = Config(**settings).updated({"rollout": used, "model": model, "out": None})
    config = resolve(stored.updated(given))
    if given.get("data", {}).get("eval"):
        # The training file, if it is still there, serves to warn of overlap.
        if not all(Path(str(entry)).exists() for entry in entries(config.data.train)):
            config = config.updated({"data": {"train": None, "weights": None}})
        return config, load_splits(config).held_out

    count = given.get("data", {}).get("held_out") and config.data.held_out
    splits = load_splits(config.updated({"data": {"held_out": stored.data.held_out}}))
    if splits.digest != run.info()["data_hash"]:
        raise InputError(
            f"These are not the tasks that {run.path} began with, so it is not known which it "
            "was trained on. Name the tasks to evaluate on with data.eval=FILE."
        )
    if not splits.held_out or (count or 0) > len(splits.held_out):
        raise InputError(
            f"{run.path} held out {len(splits.held_out)} tasks and trained on the rest. Name other "
            "tasks to evaluate on with data.eval=FILE."
        )
    return config, splits.held_out[:count]
