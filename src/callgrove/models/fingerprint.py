"""Notice that the weights in a folder are no longer those that something was built on."""

import hashlib
from pathlib import Path

_SAMPLES, _SAMPLE_BYTES = 256, 4096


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
