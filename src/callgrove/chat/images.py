"""Check and decode images, with Pillow."""

import io
import re
import warnings
from typing import Any

from callgrove.errors import InputError, UnreadableFile, missing_extra

MAX_PIXELS = 64_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
BEGINNINGS = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|BM.{12}[\x0c(48@l|]\0{3}|II[*+]\0|MM\0[*+]",
    re.DOTALL,
)
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_SMALLEST_FRAME = 16
"""A smaller array is more likely a grid of codes, as in MiniGrid."""


def is_in_memory(value: Any) -> bool:
    return _is_pillow(value) or _is_frame(value)


def as_file(value: Any) -> bytes:
    """A PIL image or an array, as a PNG."""
    picture = _pillow().Image.fromarray(value) if _is_frame(value) else value
    _flattened(picture).save(saved := io.BytesIO(), "PNG", compress_level=1)
    return saved.getvalue()


def measured(data: bytes, name: str) -> tuple[tuple[int, int], str]:
    """Its size and format, from decoding it once."""
    pillow = _pillow()
    too_large = InputError(f"{name} is over the limit of {MAX_PIXELS:,} pixels. Shrink it")
    try:
        with warnings.catch_warnings(action="ignore"):
            header = pillow.Image.open(io.BytesIO(data), formats=_FORMATS)
        if header.width * header.height > MAX_PIXELS:
            raise too_large
        size = decoded(data).size
    except pillow.Image.DecompressionBombError:
        raise too_large from None
    except pillow.UnidentifiedImageError:
        raise InputError(f"{name} is not one of {', '.join(_FORMATS)}. Convert it") from None
    except InputError:
        raise
    except Exception as error:  # Each of Pillow's decoders raises its own types.
        raise InputError(f"{name} is damaged or cut short ({error})") from None
    return size, {"MPO": "jpeg"}.get(header.format, header.format.lower())


def decoded(data: bytes) -> Any:
    return _flattened(_pillow().Image.open(io.BytesIO(data), formats=_FORMATS))


def _flattened(picture: Any) -> Any:
    """Convert to RGB as a viewer would. Pillow alone turns transparency black and clips 16 bits."""
    pillow = _pillow()
    picture = pillow.ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):
        picture = picture.convert("I").point(lambda value: value / 257).convert("L")
    if picture.mode in ("I", "F"):
        raise InputError("an image has 32 bits for a pixel, so its range is unknown. Save it in 8")
    if picture.has_transparency_data:
        white = pillow.Image.new("RGBA", picture.size, "white")
        picture = pillow.Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def _is_pillow(value: object) -> bool:
    return any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__)


def _is_frame(value: Any) -> bool:
    if type(value).__module__ != "numpy" or getattr(value, "ndim", 0) != 3:
        return False
    large = min(value.shape[:2]) >= _SMALLEST_FRAME
    return bool(large and value.dtype == "uint8" and value.shape[2] in (3, 4))


def _pillow() -> Any:
    try:
        import PIL.Image
        import PIL.ImageOps
    except ImportError:
        raise UnreadableFile(str(missing_extra("An image", "vision"))) from None
    return PIL
