"""Which models take images or sounds. Their code is imported only for such a model."""

from typing import TYPE_CHECKING, Any

from callgrove.config import Vision
from callgrove.errors import InputError

if TYPE_CHECKING:
    from callgrove.models.media.encoder import Preprocessor

SPEECH = ("qwen2_audio", "voxtral")
TILED = ("idefics3", "smolvlm")
GRIDDED = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")


def preprocessor_of(model: str, architecture: Any, vision: Vision) -> "Preprocessor | None":
    """The model's preprocessor of images or sounds, or None if callgrove can give it neither."""
    kind = architecture.model_type
    for key, kinds, family in (("tiles", TILED, "SmolVLM"), ("max_pixels", GRIDDED, "Qwen-VL")):
        if getattr(vision, key) is not None and kind not in kinds:
            raise InputError(f"vision.{key} is for {family}, and this model is {kind}. Remove it.")
    if kind in SPEECH:
        from callgrove.models.media.speech import Hearing

        return Hearing(model, architecture)
    if kind in (*TILED, *GRIDDED):
        from callgrove.models.media.vision import Sight

        return Sight(model, architecture, vision, is_tiled=kind in TILED)
    return None
