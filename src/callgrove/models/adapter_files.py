"""What an adapter's folder says of its base, and a chain of adapters as one."""

import json
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from callgrove.errors import InputError
from callgrove.models.fingerprint import BASE_FINGERPRINT, fingerprint

ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
BASE_BITS = "base_bits.txt"
"""Beside an adapter that was trained on a quantised base."""
_PREFIX = "base_model.model."
_NOT_PLAIN = ("use_dora", "use_rslora", "alpha_pattern", "rank_pattern", "target_parameters")


def is_adapter(name: str) -> bool:
    return (Path(name) / ADAPTER_CONFIG).is_file()


def adapter_settings(name: str) -> Any:
    return json.loads((Path(name) / ADAPTER_CONFIG).read_bytes())


def base_of_adapter(name: str) -> str | None:
    if not is_adapter(name):
        return None
    base = str(adapter_settings(name)["base_model_name_or_path"])
    recorded = Path(name) / BASE_FINGERPRINT
    if recorded.exists() and recorded.read_text() != fingerprint(base):
        raise InputError(
            f"The adapter {name} was trained on {base}, which has since changed or gone. Put those "
            "weights back."
        )
    return base


def base_bits(name: str) -> int:
    file = Path(name) / BASE_BITS
    return int(file.read_text()) if file.is_file() else 0


def read_adapter(name: str) -> tuple[dict[str, tuple[Tensor, Tensor]], dict[str, Tensor]]:
    """Each module's two factors, the scale in the second; and whole tensors, such as a head."""
    settings = adapter_settings(name)
    if settings["peft_type"] != "LORA" or any(map(settings.get, _NOT_PLAIN)):
        raise InputError(
            f"{name} is not a plain LoRA adapter, so it cannot lie on a quantised base. Merge it "
            f"first: callgrove export {name} --format hf --out FOLDER."
        )
    stored = load_file(Path(name) / ADAPTER_FILE)
    rest, factors = {key.removeprefix(_PREFIX): value.float() for key, value in stored.items()}, {}
    for module in [key.partition(".lora_A.")[0] for key in rest if ".lora_A." in key]:
        down, up = (rest.pop(f"{module}.lora_{side}.weight") for side in "AB")
        factors[module] = down, up * settings["lora_alpha"] / len(down)
    return factors, rest


def stack_adapters(name: str, folder: Path) -> None:
    """Write an adapter and those beneath it as one, whose rank is the sum of theirs."""
    chain = [name]
    while is_adapter(root := str(base_of_adapter(chain[0]))):
        chain.insert(0, root)
    by_module = defaultdict(list)
    tensors: dict[str, Tensor] = {}
    for factors, whole in map(read_adapter, chain):
        tensors |= whole
        for module, pair in factors.items():
            by_module[module].append(pair)
    rank = sum(adapter_settings(one)["r"] for one in chain)
    for module, pairs in by_module.items():
        down, up = torch.cat([pair[0] for pair in pairs]), torch.cat([pair[1] for pair in pairs], 1)
        pad = torch.nn.functional.pad  # For a module that only some of them adapt.
        tensors[f"{module}.lora_A.weight"] = pad(down, (0, 0, 0, rank - len(down)))
        tensors[f"{module}.lora_B.weight"] = pad(up, (0, rank - len(down)))
    folder.mkdir()
    save_file({_PREFIX + k: v for k, v in tensors.items()}, folder / ADAPTER_FILE, {"format": "pt"})
    own = {"r": rank, "lora_alpha": rank, "target_modules": sorted(by_module)}
    settings = adapter_settings(name) | own | {"base_model_name_or_path": root}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2))
    for file in (Path(name, BASE_BITS), Path(chain[0], BASE_FINGERPRINT)):
        if file.exists():
            shutil.copy(file, folder)
