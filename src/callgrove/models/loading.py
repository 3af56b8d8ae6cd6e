"""Load tokenizers and weights, add LoRA, and write the result back."""

import copy
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from callgrove.config import Config
from callgrove.errors import InputError, suggest
from callgrove.models.devices import pick_device, pick_dtype
from callgrove.models.fingerprint import fingerprint
from callgrove.models.memory import check_fits
from callgrove.models.model import Model, auto_class
from callgrove.models.probe import switch_to_tree
from callgrove.models.recompute import recompute_activations

_BASE_FINGERPRINT = "base_fingerprint.txt"


def load_tokenizer(name: str) -> Any:
    if (base := _base_of_adapter(name)) and not (Path(name) / "tokenizer_config.json").exists():
        return load_tokenizer(base)
    # Mistral's own class takes no chat template. Converted, it gives the same ids and does.
    tokenizer = _load(transformers.AutoTokenizer.from_pretrained, name, mistral_format=False)
    # transformers marks the tokenizer.json files that split words otherwise than Mistral does.
    if tokenizer.chat_template and getattr(tokenizer, "fix_mistral_regex", True):
        return tokenizer
    try:
        tekken = transformers.utils.cached_file(name, "tekken.json")
    except OSError:
        return tokenizer
    from transformers.integrations.mistral import convert_tekken_tokenizer

    converted = convert_tekken_tokenizer(tekken, tokenizer.chat_template)
    converted.name_or_path = name
    return converted


def load_architecture(name: str) -> Any:
    """The model's config, without its weights."""
    if base := _base_of_adapter(name):
        return load_architecture(base)
    return _load(transformers.AutoConfig.from_pretrained, name)


def load_end_ids(name: str) -> list[int]:
    """The end-of-text ids that the model's own files list."""
    if base := _base_of_adapter(name):
        return load_end_ids(base)
    configs = [load_architecture(name).get_text_config()]
    with suppress(OSError):  # The file is optional.
        configs.append(transformers.GenerationConfig.from_pretrained(name))
    ids: list[int] = []
    for config in configs:
        listed = getattr(config, "eos_token_id", None)
        ids += [listed] if isinstance(listed, int) else listed or []
    return ids


def load_model(config: Config, *, trainable: bool, checkpoint: Path | None = None) -> Model:
    """The run's initial policy, or the one that a checkpoint of the run holds."""
    device = pick_device(config.device)
    dtype = pick_dtype(config.precision, device)
    lora = trainable and config.lora.rank > 0
    check_fits(load_architecture(config.model), device, dtype, full=trainable and not lora)
    source = str(checkpoint) if checkpoint and not lora else config.model
    # Small updates vanish in bf16, so whatever is trained stays in fp32.
    network = _load_network(source, torch.float32 if trainable and not lora else dtype)
    model = Model(network, dtype, flat_reason="tree=false")
    if lora:
        model.adapter = _add_lora(network, config, checkpoint)
    else:
        network.requires_grad_(trainable)
    # Dropout stays off for good: the learner must score the distribution that was sampled.
    network.to(device).eval()
    if config.tree:
        switch_to_tree(model)
    if trainable and config.recompute:
        recompute_activations(network)
    return model


def save_model(model: Model, folder: Path, *, merge: bool = False) -> None:
    """Write what was trained: the whole model, the adapter alone, or the two merged."""
    if model.adapter is None:
        model.network.save_pretrained(folder)
    elif merge:
        copy.deepcopy(model.adapter).float().merge_and_unload().save_pretrained(folder)
    else:
        model.adapter.save_pretrained(folder, save_embedding_layers=False)
        if base := fingerprint(model.network.name_or_path):
            (folder / _BASE_FINGERPRINT).write_text(base)


def is_adapter(name: str) -> bool:
    return (Path(name) / "adapter_config.json").is_file()


def _base_of_adapter(name: str) -> str | None:
    if not is_adapter(name):
        return None
    settings = json.loads((Path(name) / "adapter_config.json").read_text(encoding="utf-8"))
    base, recorded = str(settings["base_model_name_or_path"]), Path(name) / _BASE_FINGERPRINT
    if recorded.exists() and recorded.read_text() != fingerprint(base):
        raise InputError(
            f"The adapter {name} was trained on {base}, which has since changed or gone. Put those "
            "weights back."
        )
    return base


def _load_network(name: str, dtype: torch.dtype) -> Any:
    if base := _base_of_adapter(name):
        from peft import PeftModel

        # Merged, so that the reference is this policy and not the base beneath it.
        adapted = PeftModel.from_pretrained(_load_network(base, torch.float32), name)
        network = adapted.merge_and_unload().to(dtype)
        network.name_or_path = name
        return network
    loader = auto_class(load_architecture(name)).from_pretrained
    network, report = _load(loader, name, dtype=dtype, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"The model {name!r} has no weights for {', '.join(missing[:3])}, so they would be "
            "random. Use a complete causal language model."
        )
    return network


def _add_lora(network: Any, config: Config, checkpoint: Path | None) -> Any:
    from peft import LoraConfig, PeftModel, get_peft_model

    if checkpoint:
        return PeftModel.from_pretrained(network, checkpoint, is_trainable=True)
    _check_targets(network, config.lora.targets or [])
    settings = LoraConfig(
        r=config.lora.rank,
        lora_alpha=config.lora.alpha,
        target_modules=config.lora.targets or "all-linear",
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.seed)
        try:
            return get_peft_model(network, settings)
        except ValueError as error:
            raise InputError(f"lora.targets does not fit this model: {error}") from None


def _check_targets(network: Any, targets: list[str]) -> None:
    # The head often shares its weights with the embeddings, and merging would change both.
    ends = (network.get_input_embeddings(), network.get_output_embeddings())
    names = [name for name, m in network.named_modules() if m not in ends and hasattr(m, "weight")]
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            hint = suggest(target, {name.rpartition(".")[2] for name in names})
            raise InputError(f"lora.targets: {target!r} is no layer that LoRA can adapt. {hint}")


def _load(loader: Callable[..., Any], name: str, **options: Any) -> Any:
    transformers.utils.logging.disable_progress_bar()
    try:
        return loader(name, trust_remote_code=False, **options)
    except MemoryError:
        raise
    except Exception as error:  # The hub client and each file format raise their own types.
        cause = str(error).strip().split("\n")[0]
        raise InputError(
            f"Cannot load the model {name!r}: {cause}\nGive a Hugging Face model name, a folder "
            "with a model in it, or a run folder. A gated model needs `hf auth login`."
        ) from None
