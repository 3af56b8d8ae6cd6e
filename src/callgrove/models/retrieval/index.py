"""Score a catalogue's tools for a request, with the catalogue's embeddings computed once.

A request is embedded alone, and a catalogue in batches that depend on nothing else. So rounding
cannot make a score depend on what else was asked.
"""

import hashlib
import json
import logging
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from huggingface_hub import constants
from torch import Tensor

from callgrove.models.checksums import checksums
from callgrove.models.notes import NOTES_FILE
from callgrove.models.retrieval.encoder import Encoder
from callgrove.models.revisions import at_commit

_FEWEST_FOR_THE_DISK = 64
"""A smaller catalogue is quick to embed, and data may have one for each row."""
_UNREADABLE = (OSError, ValueError, EOFError, KeyError, BadZipFile)
_log = logging.getLogger(__name__)


class Index:
    """It is good for as long as the encoder's weights stay the same."""

    def __init__(self, encoder: Encoder, identity: str | None = None) -> None:
        """`identity` stands for the weights. Without it, nothing is kept on disk."""
        self._encoder, self._identity = encoder, identity
        self.embed = lru_cache(maxsize=64)(self._embed)
        self._query = lru_cache(maxsize=4096)(self._embed_query)

    def scores(self, query: str, tools: tuple[str, ...]) -> list[float]:
        return (self.embed(tools) @ self._query(query)).tolist()

    @torch.no_grad()
    def _embed_query(self, query: str) -> Tensor:
        return self._encoder.vectors(self._encoder.query_ids([query]))[0].cpu()

    @torch.no_grad()
    def _embed(self, tools: tuple[str, ...]) -> Tensor:
        if file := self._file(tools):
            # A zip file has a checksum, so one that is cut short or half written is not used.
            with suppress(*_UNREADABLE), file.open("rb") as stream:
                return torch.tensor(np.load(stream)["vectors"])
        vectors_ND = self._encoder.vectors(self._encoder.tool_ids(tools)).cpu()
        if file:
            try:
                file.parent.mkdir(parents=True, exist_ok=True)
                np.savez(file, vectors=vectors_ND.numpy())
            except OSError as error:
                _log.warning("The tools' embeddings are not kept: %s. Set HF_ASSETS_CACHE.", error)
        return vectors_ND

    def _file(self, tools: tuple[str, ...]) -> Path | None:
        if not self._identity or len(tools) < _FEWEST_FOR_THE_DISK:
            return None
        key = json.dumps([self._identity, self._encoder.network.device.type, tools])
        name = hashlib.sha256(key.encode()).hexdigest()
        return Path(constants.HF_ASSETS_CACHE, "callgrove", "embeddings", f"{name}.npz")


def load_index(model: str, device: str = "cpu") -> Index:
    """The index of a folder or a Hub model. It is loaded again only if the folder has changed."""
    if not (folder := Path(model)).is_dir():
        return _load(model, None, device)
    files = (file for file in (*folder.glob("*"), *folder.glob("*/*.json")) if file.is_file())
    names = {file.relative_to(folder).as_posix() for file in files} - {NOTES_FILE}
    return _load(model, json.dumps(checksums(folder, names)), device)


@lru_cache(maxsize=2)
def _load(model: str, content: str | None, device: str) -> Index:
    model = at_commit(model)
    return Index(Encoder(model, device), content or model)
