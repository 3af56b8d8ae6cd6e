"""The models that a run is built on: the Hub's by their commits, and local ones by fingerprint.

The Hub's branches move, and an earlier stage that trains for longer changes its folder.
"""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from callgrove.config import Config
from callgrove.config.retrieval import DEFAULT_RETRIEVER, KEYWORDS
from callgrove.models.checksums import check_intact
from callgrove.runs.folder import RunFolder
from callgrove.training.setup.rewards import models_in, with_models_located


def with_models(config: Config, locate: Callable[[str], str]) -> Config:
    """With each model that the given settings name under the name that `locate` finds for it."""
    given = config.model_fields_set
    names = {"model": config.model if "model" in given else None}
    names |= {"critic.model": config.critic.model, "teacher.model": config.teacher.model}
    names["retriever.model"] = own_retriever(config)
    names |= {f"policies.{name}.model": policy.model for name, policy in config.policies.items()}
    changes: dict[str, Any] = {key: locate(model) for key, model in names.items() if model}
    if "reward" in given:
        changes["reward"] = with_models_located(config.reward, locate)
    return config.updated(changes)


def with_commits(config: Config, commits: dict[str, str]) -> Config:
    """With each Hub model named by its commit: the one in `commits`, which gains any it lacks."""
    config = config.updated({"model": config.model})  # The default model is the Hub's too.
    return with_models(config, partial(_pinned, commits=commits))


def fingerprints(config: Config) -> dict[str, str]:
    from callgrove.models.adapter_files import whole_fingerprint  # Imports torch.

    found = {name: whole_fingerprint(name) for name in (config.model, *models_loaded_again(config))}
    return {name: value for name, value in found.items() if value}


def own_retriever(config: Config) -> str | None:
    """The embedding model that the user chose. The default one has its commit already."""
    model = config.retriever.model
    return None if model in (KEYWORDS, DEFAULT_RETRIEVER) else model


def teammates(config: Config) -> list[str]:
    return [config.of_policy(name).model for name in config.policies]


def models_loaded_again(config: Config) -> list[str]:
    """What every resume loads: teammates, reward models, a teacher, a retriever, LoRA's bases."""
    bases = [name for name in (config.model, config.critic.model) if name and config.lora.rank]
    # A retriever's hard negatives come from the model that it began with.
    retriever = config.model if config.trains_retriever else own_retriever(config)
    others = filter(None, (config.teacher.model, retriever))
    return [*teammates(config), *models_in(config.reward), *bases, *others]


def check_unchanged(folder: RunFolder, models: Iterable[str]) -> None:
    from callgrove.models.adapter_files import check_fingerprint  # Imports torch.

    recorded = folder.info().get("models", {})
    for name in models:
        check_fingerprint(name, recorded.get(name), f"The run in {folder.path}")
        check_intact(name)


def _pinned(model: str, commits: dict[str, str]) -> str:
    if model not in commits and not Path(model).exists():
        from callgrove.models.adapter_files import pinned  # Imports torch.

        if (found := pinned(model)) != model:
            commits[model] = found
    return commits.get(model, model)
