"""The embeddings of images and sounds, which take the place of their negative ids.

B: sequences, T: their length, N: the tokens of images, D: hidden size, L: Qwen3-VL's further layers
that take image features, plus one.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from callgrove.chat.image_places import PLACES, MediaFormat, key_of
from callgrove.errors import CallgroveError
from callgrove.models.tree.trie import Ids
from callgrove.records import Media

KEPT_BYTES = 512 * 2**20
Features = tuple[Tensor, tuple[int, int] | None]
"""The embeddings as [L, N, D], and their rows and columns if positions follow those."""


class Preprocessor(Protocol):
    kind: str
    has_grid_positions: bool

    def format_for(self, tokenizer: Any) -> MediaFormat: ...

    def encode(self, base_model: Any, media: Media | None, device: torch.device) -> Features:
        """None stands for a blank one."""


@dataclass(frozen=True)
class _Encoded:
    digest: str
    features_LND: Tensor
    """They are cached in host memory."""
    grid: tuple[int, int] | None


class MediaEncoder:
    """The model's frozen encoder of images or sounds, whose output is cached."""

    def __init__(self, network: Any, preprocessor: Preprocessor) -> None:
        self._network, self._preprocessor = network, preprocessor
        self._kept: OrderedDict[int, _Encoded] = OrderedDict()
        self._bytes = 0
        self.has_grid_positions = preprocessor.has_grid_positions

    def count_new(self, images: Iterable[Media]) -> int:
        """How many of these `prepare` would have to encode."""
        return len(set(map(key_of, images)) - self._kept.keys())

    def prepare(self, images: Iterable[Media], device: torch.device, run: Any, idle: int) -> None:
        """Cache these until the next call. `run` calls a function with the weights gathered.

        A blank one is encoded `idle` times, to keep step with ranks that have more to encode.
        """
        for _ in range(idle):
            run(lambda: self._encode(None, device))
        wanted = set()
        for image in images:
            wanted.add(key := key_of(image))
            if key not in self._kept:
                self._kept[key] = run(partial(self._encode, image, device))
                self._bytes += self._kept[key].features_LND.nbytes
            if self._kept[key].digest != image.digest:
                raise CallgroveError(
                    f"Two images have one key. Save {image} again, a little changed."
                )
            self._kept.move_to_end(key)
        while self._bytes > KEPT_BYTES and len(self._kept) > len(wanted):
            self._bytes -= self._kept.popitem(last=False)[1].features_LND.nbytes

    def inputs(self, tokens: Ids, device: torch.device) -> dict[str, Any]:
        """The decoder's arguments for one or more rows of ids, of which some are negative."""
        ids_BT = torch.from_numpy(np.atleast_2d(tokens)).to(device)
        embeds_BTD = self._network.get_input_embeddings()(ids_BT.clamp(min=0))
        keys, places = np.divmod(-tokens[tokens < 0], PLACES)
        starts = np.flatnonzero(np.diff(keys, prepend=-1))
        runs = zip(keys[starts].tolist(), np.split(places - 1, starts[1:]), strict=True)
        rows = [self._kept[key].features_LND[:, torch.from_numpy(own)] for key, own in runs]
        first_ND, *deeper = torch.cat(rows, 1).to(device, embeds_BTD.dtype)
        inputs = {"inputs_embeds": embeds_BTD.index_put((ids_BT < 0,), first_ND)}
        more = {"visual_pos_masks": ids_BT < 0, "deepstack_visual_embeds": deeper}
        return inputs | (more if deeper else {})

    def grid_positions(self, sequence: Ids) -> Ids:
        """Qwen-VL's time, row and column of each id. An image takes up its longer side."""
        steps, offsets = np.ones(len(sequence), np.int64), np.zeros((3, len(sequence)), np.int64)
        for start in np.flatnonzero((sequence < 0) & (-sequence % PLACES == 1)):
            rows, columns = self._kept[int(-sequence[start]) // PLACES].grid or (1, 1)
            own = slice(start, start + rows * columns)
            offsets[1:, own] = np.divmod(np.arange(rows * columns), columns)
            steps[own], steps[own.stop - 1] = 0, max(rows, columns)
        return np.cumsum(steps) - steps + offsets

    # The sampler runs in inference mode, whose tensors the learner could not use.
    @torch.inference_mode(False)
    @torch.no_grad()
    def _encode(self, media: Media | None, device: torch.device) -> _Encoded:
        features_LND, grid = self._preprocessor.encode(self._network.base_model, media, device)
        return _Encoded(media.digest if media else "", features_LND.cpu(), grid)
