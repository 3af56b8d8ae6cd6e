"""The settings with which to use what a run has trained."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from callgrove.config import OFFLINE, SCALE_KEYS, Config
from callgrove.errors import InputError
from callgrove.runs.checkpoints import home_in, locate_model
from callgrove.runs.folder import RunFolder
from callgrove.training.setup.fingerprints import (
    check_unchanged,
    own_retriever,
    teammates,
    with_commits,
)
from callgrove.training.setup.prepare import SERVICE_LOOP
from callgrove.training.setup.reopening import reopened, stored_settings
from callgrove.training.setup.resolving import resolve
from callgrove.training.setup.rewards import models_in

OF_THE_MODEL = ("chat", "vision", "lora", "parser", "load_model")
"""The settings that say how a model is loaded and talked to."""
_FOR_TRAINING = (*SCALE_KEYS, "critic", "teacher", "advantage", "parallelize", "optimizer")
"""Left out, so that evaluation needs neither the training hardware nor these functions."""
_WORKED_OUT_AGAIN = ("out", "micro_batch_tokens", "kept_tokens", "sampling.cache_tokens")


def teammates_of(stored: Config, model: str) -> dict[str, Any]:
    """The run's other policies, as they were when `model` was saved."""
    beside, found = Path(locate_model(model)).parent, {}
    for name, policy in stored.policies.items():
        own = stored.of_policy(name)
        weights = home_in(beside, name) / "model" if policy.trainable else own.model
        found[name] = {**dict(policy), "model": weights, "chat": own.chat, "vision": own.vision}
    return found


def model_settings(run: RunFolder, given: Mapping[str, Any], *, trust: bool) -> dict[str, Any]:
    """The run's `OF_THE_MODEL` settings, with the user's changes."""
    stored, changes = (
        {key: value for key, value in settings.items() if key in OF_THE_MODEL}
        for settings in (run.settings(), given)
    )
    return reopened(run, Config(**stored), changes, trust=trust).given()


def config_of_run(model: str, run: RunFolder, given: Mapping[str, Any], *, trust: bool) -> Config:
    info, names_tasks = run.info(), given.get("data", {}).get("eval")
    if info["loop"] == SERVICE_LOOP and not names_tasks:
        raise InputError(f"Clients brought {run.path} its tasks. Name some with data.eval=FILE.")
    settings = {k: v for k, v in stored_settings(run).items() if k not in _FOR_TRAINING}
    changes: dict[str, Any] = dict.fromkeys(_WORKED_OUT_AGAIN)
    if model.endswith("@0"):  # The models that the run began with, which its settings name.
        check_unchanged(run, [settings["model"]])
    else:
        changes |= {"model": model, "policies": teammates_of(Config(**settings), model)}
    # A loop of the user's own may have passed a rollout that the config does not name.
    changes["rollout"] = info["functions"]["rollout"][-1]["name"]
    if names_tasks:  # With 0, an SFT run's replies would not be sampled.
        changes["eval.every"] = None
    trained_by = settings["algorithm"]
    asks_replies = trained_by == "dpo" and given.keys() & {"reward", "rollout"}
    algorithm = given.get("algorithm", "grpo" if asks_replies else trained_by)
    if algorithm != trained_by:  # Then the run's loss, and its rows, mean something else.
        if not names_tasks:
            raise InputError(
                f"{run.path} held out rows for {trained_by}. To measure it in another way, "
                "name the tasks with data.eval=FILE."
            )
        changes |= {"algorithm": algorithm, "data.train": None, "data.weights": None}
    if algorithm != trained_by or algorithm not in OFFLINE:
        del settings["loss"]
    stored = Config(**settings).updated(changes)
    config = resolve(reopened(run, stored, given, trust=trust))
    config = with_commits(config, info.get("commits", {}))
    models = [settings["model"]] if config.algorithm == "dpo" else []
    models += teammates(config)
    if "reward" not in given:
        models += models_in(config.reward)
    if "retriever" not in given and not config.trains_retriever:
        models += filter(None, [own_retriever(config)])
    check_unchanged(run, models)
    return config
