"""A loaded language model, and the two ways to run it: on a tree, or on flat sequences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from callgrove.chat.constraints.matching import Lexicon
from callgrove.errors import InputError
from callgrove.models.media.families import SPEECH
from callgrove.models.parallel.ranks import Ranks
from callgrove.models.tree.attention import Layout
from callgrove.models.tree.trie import Ids
from callgrove.records import Media

if TYPE_CHECKING:
    from callgrove.models.media.encoder import MediaEncoder

T = TypeVar("T")
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
"""The relative error within which the start-up probes take two ways of computing for equal."""
MEDIA_PARTS: tuple[str, ...] = ("visual", "vision_model", "vision_tower", "audio_tower")
MEDIA_PARTS += ("connector", "multi_modal_projector")
"""The modules that turn an image or a sound into embeddings. These are never trained."""


def auto_class(architecture: Any) -> Any:
    """Some text models, such as Mistral Small 3.1, are published only inside a vision model."""
    if architecture.model_type in SPEECH:
        return transformers.AutoModelForMultimodalLM
    kind = type(architecture)
    vision = kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if vision and kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


@dataclass
class Model:
    network: Any
    """The transformers model. Any LoRA layers are inside it."""
    dtype: torch.dtype = torch.float32
    """The type that matrix products run in."""
    adapter: Any = None
    """peft's wrapper around `network`, when LoRA is on."""
    base_fingerprint: str | None = None
    """The fingerprint of a local model beneath `adapter`, as it was when it was loaded."""
    flat_reason: str | None = "the tree has not been switched on"
    """Why the model runs flat; None when it runs on the tree."""
    ranks: Ranks | None = None
    """Set when the network is this rank's part of one on a mesh."""
    scalar: bool = False
    """A critic or a reward model: it gives one value for a position, in place of logits."""
    bits: int = 0
    """The width of the base's matrices if they are quantised, or else 0."""
    images: MediaEncoder | None = None
    lexicon: Lexicon = field(default_factory=Lexicon)
    has_plain_head: bool = False
    """On the flat path: whether `head` was found to give the model's own logits."""
    pads_exactly: bool = False
    """On the flat path: whether a sequence was found to give the same in a padded batch."""
    state_bytes: int = 0
    """On the tree: the size of one sequence's state in this rank's recurrent layers."""
    has_routers: bool = False
    """On the tree: whether its choice of experts can be recorded and replayed."""
    replays: bool = False
    """Whether it gives a turn's ids the `experts` that the turn has. Only their policy may."""
    kept_tokens: int = 0
    """How many tokens' activations a pass keeps, in spite of `recompute`."""

    @property
    def on_tree(self) -> bool:
        return self.flat_reason is None

    @property
    def device(self) -> torch.device:
        return self.ranks.device if self.ranks else torch.device(self.network.device)

    @property
    def vocabulary(self) -> int:
        return int(self.network.get_input_embeddings().num_embeddings)

    @property
    def facts(self) -> dict[str, str | None]:
        return {
            "device": self.device.type,
            "precision": "fp32" if self.dtype == torch.float32 else "bf16",
            "base": f"{self.bits} bits" if self.bits else None,
            "path": "tree" if self.on_tree else "flat",
            "flat_reason": self.flat_reason,
        }

    @property
    def sampling_dtype(self) -> torch.dtype:
        """What a sampler keeps the trained matrices in."""
        return self.dtype if self.adapter is None else torch.float32

    @property
    def trained(self) -> dict[str, Tensor]:
        return {name: p for name, p in self.network.named_parameters() if p.requires_grad}

    @cached_property
    def borrowed(self) -> set[str]:
        """The embeddings that a last stage holds for its tied head. They are the first stage's."""
        if self.ranks is None or self.ranks.stage == 0:
            return set()
        return {name for name in self.network.state_dict() if ".embed_tokens." in name}

    def with_root_weights(self, compute: Callable[[], T]) -> T:
        """Compute with FSDP's root weights gathered, as only the network's own forward does."""
        result: T = self.network.with_root_weights(compute) if self.ranks else compute()
        return result

    def show(self, images: Sequence[Media]) -> None:
        """Encode the images that the next passes read. On a mesh, every rank must call it."""
        if not self.images:
            if images:
                raise InputError("A turn has an image, and a critic or a text model can see none.")
            return
        idle = 0
        if self.ranks:  # The encoder's weights are sharded, so all ranks must run it equally often.
            new = self.images.count_new(images)
            idle = max(self.ranks.gather(new)) - new
        if images or idle:
            with self.autocast():
                self.images.prepare(images, self.device, self.with_root_weights, idle)

    def positions(self, sequence: Ids | list[int]) -> Ids:
        """The position ids: one for each token, or three for Qwen-VL."""
        if self.images and self.images.has_grid_positions:
            return self.images.grid_positions(np.asarray(sequence, np.int64))
        return np.arange(len(sequence))

    def tree_hidden(self, tokens: Ids, positions: Ids, layout: Layout) -> Tensor:
        """The last hidden state of each node."""
        hidden_ND: Tensor = self._body(tokens, positions, tree=layout).last_hidden_state[0]
        return hidden_ND

    def head(self, hidden_ND: Tensor) -> Tensor:
        """Logits in fp32. The start-up probe checks them against the model's own."""
        with self.autocast():
            return self.adjusted(self.network.get_output_embeddings()(hidden_ND).float())

    def adjusted(self, logits_NV: Tensor) -> Tensor:
        """Scale or cap the head's outputs, for the models that do."""
        config = self.network.config.get_text_config()
        for name in ("logit_scale", "lm_head_multiplier"):
            if scale := getattr(config, name, None):
                logits_NV = logits_NV * scale
        if divisor := getattr(config, "logits_scaling", None):
            logits_NV = logits_NV / divisor
        if cap := getattr(config, "final_logit_softcapping", None):
            logits_NV = torch.tanh(logits_NV / cap) * cap
        return logits_NV

    def flat_logits(self, tokens: Ids, last: int, **options: Any) -> tuple[Tensor, Any]:
        """The model's own forward on one sequence: its `last` rows of logits, and its cache."""
        with self.autocast():
            output = self.network(
                input_ids=self.tensor(tokens)[None],
                logits_to_keep=last,
                **{"use_cache": False, **options},
            )
        return output.logits[0, -last:].float(), output.get("cache")

    def flat_hidden(self, tokens: Ids) -> Tensor:
        """The last hidden state of each token of one sequence, by the model's own attention."""
        return self.batch_hidden(tokens[None])[0]

    def batch_hidden(self, tokens_BT: Ids) -> Tensor:
        """The same for sequences padded on the right, where a causal model needs no mask."""
        positions = None
        if (tokens_BT < 0).any():
            positions = np.stack([self.positions(row) for row in tokens_BT], axis=-2)
        hidden_BTD: Tensor = self._body(tokens_BT, positions).last_hidden_state
        return hidden_BTD

    def batch_logits(self, tokens_BT: Ids, places_E: Ids) -> Tensor:
        """The model's own forward on such sequences: its logits at these places of all B x T."""
        places, was_called = self.tensor(places_E), False

        # `logits_to_keep` takes the same columns of every row, which could be all of them.
        def only_those(head: Any, inputs: tuple[Tensor, ...]) -> Tensor:
            nonlocal was_called
            was_called = True
            return inputs[0].flatten(0, 1)[places][None]

        head = self.network.get_output_embeddings()
        with self.autocast(), head.register_forward_pre_hook(only_those, prepend=True):
            logits = self.network(input_ids=self.tensor(tokens_BT), use_cache=False).logits
        logits_EV: Tensor = logits[0] if was_called else logits.flatten(0, 1)[places]
        return logits_EV.float()

    def tensor(self, ids: NDArray[Any]) -> Tensor:
        return torch.from_numpy(ids).to(self.device)

    def autocast(self) -> AbstractContextManager[Any]:
        # The meta device has no autocast, so a rehearsal reads the CPU's flag.
        kind = "cpu" if self.device.type == "meta" else self.device.type
        # A pass casts each weight once, and the cache would hold every copy until it ends.
        in_bf16 = self.dtype == torch.bfloat16
        return torch.autocast(kind, torch.bfloat16, in_bf16, cache_enabled=False)

    def _body(self, tokens: Ids, positions: Ids | None, **options: Any) -> Any:
        """Run the layers beneath the head, on one row of tokens or on several."""
        if tokens.ndim == 1:
            tokens, positions = tokens[None], None if positions is None else positions[..., None, :]
        if positions is not None:
            options["position_ids"] = self.tensor(positions)
        options["use_cache"] = False
        with self.autocast():
            if self.images and (tokens < 0).any():
                inputs = self.images.inputs(tokens, self.device)
                return self.network.get_decoder()(**inputs, **options)
            return self.network.base_model(input_ids=self.tensor(tokens), **options)
