"""How SmolVLM and Qwen-VL take an image: its pixels, the ids that stand for it, and its embeddings.

transformers' whole processors need torchvision, for video, so only their image part is used.
"""

from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from callgrove.chat.media import opened
from callgrove.config import Vision
from callgrove.errors import InputError
from callgrove.models.media.encoder import Features
from callgrove.models.media.files import OWN, WHOLE, processor_files, save_files
from callgrove.records import Media


class Sight:
    """Turns a picture into pixels. It is loaded at first use, so text alone needs no Pillow."""

    kind = "image"

    def __init__(self, model: str, architecture: Any, vision: Vision, *, is_tiled: bool) -> None:
        self._model, self._architecture, self._vision = model, architecture, vision
        self.placeholder: int = architecture.image_token_id
        self.is_tiled = is_tiled
        self.has_grid_positions = not self.is_tiled

    def format_for(self, tokenizer: Any) -> "Placeholders":
        return Placeholders(self, tokenizer)

    def encode(self, base_model: Any, media: Media | None, device: torch.device) -> Features:
        inputs = self(opened(media) if media else _blank_picture((64, 64)))
        tensors = {k: v.to(device) for k, v in inputs.items() if k not in ("rows", "cols")}
        output = base_model.get_image_features(**tensors, return_dict=True)
        layers = [output.pooler_output, *(output.get("deepstack_features") or ())]
        features = torch.stack([torch.cat(list(layer)).flatten(0, -2) for layer in layers])
        return features, self.grid(inputs) if self.has_grid_positions else None

    def __call__(self, picture: Any) -> dict[str, Any]:
        options = {"return_row_col_info": True} if self.is_tiled else {}
        try:
            return dict(self._processor([picture], return_tensors="pt", **options))
        except ValueError as error:
            raise InputError(f"The model cannot take an image of {picture.size}: {error}") from None

    def grid(self, inputs: dict[str, Any]) -> tuple[int, int]:
        """Qwen-VL's rows and columns of embeddings."""
        merged = self._architecture.vision_config.spatial_merge_size
        _, rows, columns = inputs["image_grid_thw"][0].tolist()
        return rows // merged, columns // merged

    @property
    def per_tile(self) -> int:
        tower = self._architecture.vision_config
        return int(tower.image_size // tower.patch_size // self._architecture.scale_factor) ** 2

    def save(self, folder: Path) -> None:
        """Write its files with the `vision` settings, so that a server prepares images alike."""
        save_files(self._files, folder)

    @cached_property
    def _files(self) -> dict[str, dict[str, Any]]:
        files = processor_files(self._model)
        own = files.get(WHOLE, {}).pop("image_processor", None) or files.get(OWN, {})
        if self._vision.tiles is not None:
            own["do_image_splitting"] = self._vision.tiles
        if most := self._vision.max_pixels:
            least = own.get("min_pixels") or own.get("size", {}).get("shortest_edge") or 56 * 56
            size = {"shortest_edge": min(least, most), "longest_edge": most}
            own |= {"size": size, "min_pixels": size["shortest_edge"], "max_pixels": most}
        return files | ({OWN: own} if "image_processor_type" in own else {})

    @cached_property
    def _processor(self) -> Any:
        if OWN not in self._files:
            raise InputError(f"{self._model} has no {OWN}. Copy it from its base model.")
        family = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}.get(self._architecture.model_type)
        # Always Pillow's, so that pixels do not depend on whether torchvision is installed.
        kind = getattr(transformers, f"{family or 'Qwen2VL'}ImageProcessorPil")
        return kind.from_dict(dict(self._files[OWN]))


class Placeholders:
    """The `MediaFormat` of a chat template."""

    kind = "image"

    def __init__(self, preprocessor: Sight, tokenizer: Any) -> None:
        self._preprocessor, self._tokenizer = preprocessor, tokenizer
        self.placeholder, self.save = preprocessor.placeholder, preprocessor.save
        self.ids = cache(self._ids)

    def _ids(self, size: tuple[int, int]) -> tuple[int, ...]:
        inputs = self._preprocessor(_blank_picture(size))
        if not self._preprocessor.is_tiled:
            rows, columns = self._preprocessor.grid(inputs)
            return (self.placeholder,) * (rows * columns)
        tile = self._tokenizer.convert_ids_to_tokens(self.placeholder) * self._preprocessor.per_tile
        rows, columns = (int(inputs[key][0][0]) for key in ("rows", "cols"))
        edge, text = "<fake_token_around_image>", ""
        for row in range(1, rows + 1):
            text += "".join(f"{edge}<row_{row}_col_{n}>{tile}" for n in range(1, columns + 1))
            text += "\n" if row < rows else "\n\n"
        text += f"{edge}<global-img>{tile}{edge}"
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _blank_picture(size: tuple[int, int]) -> Any:
    import PIL.Image  # It is an extra, which only a run with images needs.

    return PIL.Image.new("RGB", size)
