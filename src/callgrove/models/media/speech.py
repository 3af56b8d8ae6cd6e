"""How Qwen2-Audio and Voxtral take a sound. Both have Whisper's encoder, which hears 30 seconds.

W: such windows, M: mel bins, F: a window's frames, N: embeddings, D: hidden size.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.masking_utils import create_bidirectional_mask

from callgrove.chat import audio
from callgrove.chat.media import contents
from callgrove.errors import InputError
from callgrove.models.media.encoder import Features
from callgrove.models.media.files import OWN, WHOLE, processor_files, save_files
from callgrove.records import Media


class Hearing:
    """It is loaded at first use, so text alone needs none of its files."""

    kind, has_grid_positions = "audio", False

    def __init__(self, model: str, architecture: Any) -> None:
        self._model, self._tower = model, architecture.audio_config
        self.placeholder: int = architecture.audio_token_id
        self._takes_windows = architecture.model_type == "voxtral"
        """Voxtral reads whole windows, and any number of them. Qwen2-Audio reads part of one."""

    def format_for(self, tokenizer: Any) -> "Placeholders":
        # Mistral's tokenizer writes this token, and the template that is made from it does not.
        opening = ["[BEGIN_AUDIO]"] if self._takes_windows else []
        return Placeholders(self, tokenizer.convert_tokens_to_ids(opening))

    def save(self, folder: Path) -> None:
        save_files(processor_files(self._model), folder)

    def embeddings(self, size: tuple[int, int]) -> int:
        return self._count(audio.length_at(size, self._rate))

    def encode(self, base_model: Any, media: Media | None, device: torch.device) -> Features:
        samples = audio.decoded(contents(media), self._rate) if media else np.zeros(self._rate)
        window, tower = self._extractor.n_samples, base_model.audio_tower
        padded = np.pad(samples, (0, -len(samples) % window))
        options = {"sampling_rate": self._rate, "truncation": False, "return_tensors": "pt"}
        with torch.autocast("cpu", enabled=False):  # Its spectrogram is a product in torch.
            mel_MF = self._extractor(padded, **options)["input_features"][0]
        mel_WMF = (
            mel_MF.to(device, tower.dtype).unflatten(1, (len(padded) // window, -1)).transpose(0, 1)
        )
        if self._takes_windows:
            features_ND = base_model.get_audio_features(mel_WMF, return_dict=True).pooler_output
            return features_ND[None], None
        places = torch.arange(self._tower.max_source_positions, device=device)[None]
        mask = create_bidirectional_mask(
            config=tower.config,
            inputs_embeds=mel_WMF.new_zeros((*places.shape, 1)),
            attention_mask=places < self._positions(len(samples)),
        )
        hidden_1ND = tower(mel_WMF, attention_mask=mask).last_hidden_state
        return base_model.multi_modal_projector(hidden_1ND)[:, : self._count(len(samples))], None

    def _positions(self, samples: int) -> int:
        """The encoder has one for every two frames."""
        return math.ceil(math.ceil(samples / int(self._extractor.hop_length)) / 2)

    def _count(self, samples: int) -> int:
        window, tower = int(self._extractor.n_samples), self._tower
        if self._takes_windows:
            joined = tower.intermediate_size // tower.hidden_size
            return max(1, math.ceil(samples / window)) * int(tower.max_source_positions // joined)
        if samples > window or self._positions(samples) < 2:
            raise InputError(
                f"A sound lasts {samples / self._rate:.2f} seconds, and this model takes 0.03 to "
                f"{window / self._rate:g}. Cut a longer one into several."
            )
        return self._positions(samples) // 2

    @property
    def _rate(self) -> int:
        return int(self._extractor.sampling_rate)

    @cached_property
    def _extractor(self) -> Any:
        files = processor_files(self._model)
        if not (settings := files.get(WHOLE, {}).get("feature_extractor") or files.get(OWN)):
            raise InputError(f"{self._model} has no {OWN}. Copy it from its base model.")
        return transformers.WhisperFeatureExtractor.from_dict(settings)


class Placeholders:
    """The `MediaFormat` of a chat template."""

    kind = "audio"

    def __init__(self, hearing: Hearing, opening: Sequence[int]) -> None:
        self._hearing, self._opening = hearing, opening
        self.placeholder, self.save = hearing.placeholder, hearing.save

    def ids(self, size: tuple[int, int]) -> Sequence[int]:
        return (*self._opening, *[self.placeholder] * self._hearing.embeddings(size))
