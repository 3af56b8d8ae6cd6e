"""The local models that a run is built on. An earlier stage that trains for longer changes them."""

from collections.abc import Iterable

from callgrove.config import Config
from callgrove.errors import InputError
from callgrove.models.fingerprint import fingerprint
from callgrove.run.folder import RunFolder
from callgrove.run.rewards import models_in


def fingerprints(config: Config) -> dict[str, str]:
    names = (config.model, *teammates(config), *models_in(config.reward))
    found = {name: fingerprint(name) for name in names}
    return {name: value for name, value in found.items() if value}


def teammates(config: Config) -> list[str]:
    return [config.of_policy(name).model for name in config.policies]


def check_unchanged(folder: RunFolder, models: Iterable[str]) -> None:
    recorded = folder.info().get("models", {})
    for name in models:
        if name in recorded and fingerprint(name) != recorded[name]:
            raise InputError(
                f"The run in {folder.path} was built on {name}, which has since changed or gone. "
                "Put those weights back, or start a new run from this one with model=RUN@STEP."
            )
