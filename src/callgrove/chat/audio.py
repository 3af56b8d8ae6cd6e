"""Check and decode sounds, with libsndfile."""

import io
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from callgrove.errors import InputError, UnreadableFile, missing_extra

MAX_SAMPLES = 2**27
"""Over all channels. It is 23 minutes of stereo at 48 kHz."""
_UNKNOWN_LENGTH = 2**30
"""A program that writes to a pipe cannot go back to fill in the length, and gives a huge one."""
BEGINNINGS = re.compile(
    rb"RIFF....WAVE|fLaC|OggS|ID3[\x02-\x04]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]", re.S
)
SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".m4a")


def is_in_memory(value: Any) -> bool:
    """As `datasets` and transformers hold a sound."""
    return isinstance(value, Mapping) and value.keys() >= {"array", "sampling_rate"}


def as_file(value: Mapping[str, Any]) -> bytes:
    try:
        samples, saved = np.asarray(value["array"], np.float32), io.BytesIO()
        if samples.ndim == 2 and len(samples) < samples.shape[1]:  # torchaudio puts channels first.
            samples = samples.T
        # In 16 bits, since a file of floats holds the time at which it was written.
        _libraries()[0].write(saved, samples.clip(-1, 1), value["sampling_rate"], format="WAV")
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"a sound's `array` and `sampling_rate` are not valid ({error})") from None
    if np.abs(samples).max(initial=0) > 2:
        raise InputError("a sound's `array` must be between -1 and 1. Divide integers by 32,768")
    return saved.getvalue()


def measured(data: bytes, name: str) -> tuple[tuple[int, int], str]:
    """Its samples and their rate, and its format, from decoding it once."""
    soundfile, _ = _libraries()
    if not BEGINNINGS.match(data):
        raise InputError(f"{name} is not one of WAV, FLAC, Ogg and MP3. Convert it")
    declared = int.from_bytes(data[4:8], "little") if data.startswith(b"RIFF") else 0
    if 1.01 * len(data) < declared < _UNKNOWN_LENGTH:
        raise InputError(f"{name} is cut short, at {len(data):,} of its {declared:,} bytes")
    try:
        header = soundfile.info(io.BytesIO(data))
        if header.frames >= _UNKNOWN_LENGTH:
            raise InputError(f"{name} does not state its length. Convert it to WAV")
        if header.frames * header.channels > MAX_SAMPLES:
            raise InputError(f"{name} is over the limit of {MAX_SAMPLES:,} samples. Shorten it")
        samples, rate = soundfile.read(io.BytesIO(data), dtype="float32")
    except RuntimeError as error:
        raise InputError(f"{name} is damaged ({getattr(error, 'error_string', error)})") from None
    if not len(samples) or not np.isfinite(samples).all():
        raise InputError(f"{name} is empty, or has samples that are not numbers")
    if np.abs(samples).max() > 100:
        raise InputError(f"{name} has samples far outside -1 to 1. Divide them by 32,768")
    return (len(samples), rate), header.format.lower().removesuffix("ex")


def decoded(data: bytes, rate: int) -> np.ndarray:
    """One channel at this rate, of `length_at` samples."""
    soundfile, soxr = _libraries()
    channels, own_rate = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)
    samples = soxr.resample(channels.mean(1), own_rate, rate)
    length = length_at((len(channels), own_rate), rate)
    return np.pad(samples[:length], (0, max(0, length - len(samples))))


def length_at(size: tuple[int, int], rate: int) -> int:
    return round(size[0] * rate / size[1])


def _libraries() -> tuple[Any, Any]:
    try:
        import soundfile
        import soxr
    except ImportError:
        raise UnreadableFile(str(missing_extra("A sound", "audio"))) from None
    return soundfile, soxr
