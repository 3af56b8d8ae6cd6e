"""What an adapter's folder says of its base, and a chain of adapters as one."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from callgrove.errors import InputError
from callgrove.models.fingerprint import fingerprint
from callgrove.models.notes import Notes

ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_NOT_PLAIN = (
    *("use_dora", "use_rslora", "alpha_pattern", "rank_pattern", "target_parameters"),
    *("alora_invocation_tokens", "layer_replication", "lora_bias"),
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""Others, such as PiSSA, take their first values out of the base's weights."""


def is_adapter(name: str) -> bool:
    return (Path(name) / ADAPTER_CONFIG).is_file()


def adapter_settings(name: str) -> Any:
    return json.loads((Path(name) / ADAPTER_CONFIG).read_bytes())


def base_of_adapter(name: str) -> str | None:
    if not is_adapter(name):
        return None
    chain = [name]
    while is_adapter(chain[-1]):
        chain.append(str(adapter_settings(chain[-1]).get("base_model_name_or_path") or name))
        if chain[-1] in chain[:-1]:
            raise InputError(
                f"The adapter {name} lies on no model. Mend base_model_name_or_path in its "
                f"{ADAPTER_CONFIG}."
            )
    base, recorded = chain[1], Notes.of(name).base_fingerprint
    if recorded and recorded != fingerprint(base):
        raise InputError(
            f"The adapter {name} was trained on {base}, which has since changed or gone. Put those "
            "weights back."
        )
    return base


def base_bits(name: str) -> int:
    return Notes.of(name).base_bits


def read_adapter(name: str) -> tuple[dict[str, tuple[Tensor, Tensor]], dict[str, Tensor]]:
    """Each module's two factors, the scale in the second; and whole tensors, such as a head."""
    settings = adapter_settings(name)
    is_lora = settings["peft_type"] == "LORA" and not any(map(settings.get, _NOT_PLAIN))
    if not is_lora or settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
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
    root_print = Notes.of(chain[0]).base_fingerprint
    Notes(base_fingerprint=root_print, base_bits=base_bits(name)).save(folder)
