"""What something was built on: in how many bits, and whether those weights have changed."""

import hashlib
from pathlib import Path

BASE_FINGERPRINT = "base_fingerprint.txt"
BASE_BITS = "base_bits.txt"
"""Beside an adapter that was trained on a quantised base."""
_SAMPLES, _SAMPLE_BYTES = 256, 4096


def base_bits(adapter: str) -> int:
    file = Path(adapter) / BASE_BITS
    return int(file.read_text()) if file.is_file() else 0


def fingerprint(model: str) -> str | None:
    """A hash of samples from a local model's weights, quick at any size; None for a hub name."""
    files = sorted(Path(model).glob("*.safetensors"))
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            for sample in range(_SAMPLES):
                stream.seek(file.stat().st_size * sample // _SAMPLES)
                digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest() if files else None
