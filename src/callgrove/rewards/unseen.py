"""Say so when a reward that reads text alone scores an episode with images."""

import logging
from functools import cache

from callgrove.records import Episode

_log = logging.getLogger(__name__)


def note_unseen_images(episode: Episode, reader: str) -> None:
    if any(turn.images for turn in episode.turns):
        _warn(reader)


@cache
def _warn(reader: str) -> None:
    _log.warning("%s is not shown the images, and scores by the text alone.", reader)
