"""OpenRLHF's settings, with its defaults as of August 2026."""

from pathlib import Path

from callgrove.importing.openrlhf import offline, ppo
from callgrove.importing.openrlhf.flags import read
from callgrove.importing.sources import Launch
from callgrove.importing.translation import Translation

__all__ = ["read", "translate"]


def translate(translation: Translation, launch: Launch) -> None:
    (ppo if "ppo" in launch.module else offline).translate(translation, launch)
    translation.settle(Path(__file__).with_name("rest.toml"))
