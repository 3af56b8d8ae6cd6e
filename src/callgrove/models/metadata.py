"""Read a model's tokenizer and config. None of transformers' slow modelling code is imported."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from callgrove.errors import InputError
from callgrove.models.adapter_files import base_of_adapter, root_of
from callgrove.models.revisions import for_transformers, optional_file
from callgrove.util import private_apis

REMOTE_CODE = "CALLGROVE_REMOTE_CODE"
"""It is an environment variable, so that no run or config can turn it on."""
_TOKENIZERS = (
    *("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "tekken.json"),
    *("vocab.json", "vocab.txt"),
)
_OPT_IN = f"If you have read that code and trust it, set {REMOTE_CODE}=1."


def allows_remote_code() -> bool:
    return os.environ.get(REMOTE_CODE) == "1"


def has_tokenizer(name: str) -> bool:
    return any(optional_file(one, file) for one in (name, root_of(name)) for file in _TOKENIZERS)


def load_tokenizer(name: str) -> Any:
    if (base := base_of_adapter(name)) and not optional_file(name, "tokenizer_config.json"):
        return load_tokenizer(base)
    if not has_tokenizer(name):  # transformers may make up one that has only special tokens.
        load_architecture(name)  # A model that is not there at all has its own message.
        raise InputError(f"The model {name!r} has no tokenizer. Put its files beside config.json.")
    # Mistral's own class takes no chat template. Converted, it gives the same ids and does.
    tokenizer = read_with(transformers.AutoTokenizer.from_pretrained, name, mistral_format=False)
    if file := _fallback_file(name, "tokenizer.json", "tokenizer.model"):
        _merge_by_score(tokenizer, file)
    # A vision model's processor has the template that is used.
    if file := _fallback_file(name, "chat_template.jinja", "chat_template.json"):
        tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
    # transformers marks the tokenizer.json files that split words otherwise than Mistral does.
    if tokenizer.chat_template and getattr(tokenizer, "fix_mistral_regex", True):
        return tokenizer
    if not (tekken := optional_file(name, "tekken.json")):
        return tokenizer
    from transformers.integrations.mistral import convert_tekken_tokenizer

    converted = convert_tekken_tokenizer(str(tekken), tokenizer.chat_template)
    converted.name_or_path = name
    return converted


def _fallback_file(name: str, usual: str, fallback: str) -> Path | None:
    return None if optional_file(name, usual) else optional_file(name, fallback)


def _merge_by_score(tokenizer: Any, file: Path) -> None:
    """Order merges as SentencePiece does. transformers' order, by id, splits indents otherwise."""
    core = getattr(tokenizer, "backend_tokenizer", None)
    if core is None or not getattr(core.model, "byte_fallback", False):
        return  # It is not SentencePiece's BPE.
    from sentencepiece import SentencePieceProcessor  # transformers needed it for this file.

    own, saved = SentencePieceProcessor(str(file)), json.loads(core.to_str())
    saved["model"]["merges"].sort(
        key=lambda pair: (own.get_score(own.piece_to_id("".join(pair))), *map(len, pair)),
        reverse=True,
    )
    core.model = type(core).from_str(json.dumps(saved)).model


def load_architecture(name: str) -> Any:
    """The model's config, without its weights."""
    if name.lower().endswith(".gguf"):
        raise InputError(f"{name} is for llama.cpp or Ollama. Name the run that it came from.")
    if base := base_of_adapter(name):
        return load_architecture(base)
    architecture = read_with(transformers.AutoConfig.from_pretrained, name)
    if not allows_remote_code() and (kernel := _kernel_in(architecture)):
        raise InputError(f"The model {name!r} would fetch and run the kernel {kernel}. {_OPT_IN}")
    return architecture


def _kernel_in(architecture: Any) -> str | None:
    """Any Hub kernel that the config names, which is loaded whatever `trust_remote_code` says."""
    kernels = [name for name in private_apis.named_implementations(architecture) if "/" in name]
    parts = (v for v in vars(architecture).values() if isinstance(v, transformers.PreTrainedConfig))
    return next(filter(None, [*kernels, *map(_kernel_in, parts)]), None)


def load_end_ids(name: str) -> list[int]:
    """The end-of-text ids that the model's own files list."""
    name = root_of(name)
    configs = [load_architecture(name).get_text_config()]
    repository, options = for_transformers(name)
    with suppress(OSError):  # The file is optional.
        configs.append(transformers.GenerationConfig.from_pretrained(repository, **options))
    ids: list[int] = []
    for config in configs:
        listed = getattr(config, "eos_token_id", None)
        ids += [listed] if isinstance(listed, int) else listed or []
    return ids


def read_with(loader: Callable[..., Any], name: str, **options: Any) -> Any:
    transformers.utils.logging.disable_progress_bar()
    repository, revision = for_transformers(name)
    try:
        return loader(repository, trust_remote_code=allows_remote_code(), **revision, **options)
    except (MemoryError, InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # The hub client and each file format raise their own types.
        if "trust_remote_code" in str(error):
            raise InputError(f"The model {name!r} comes with code of its own. {_OPT_IN}") from None
        cause = str(error).strip().split("\n")[0]
        raise InputError(
            f"Cannot load the model {name!r}: {cause}\nGive a Hugging Face model name, a folder "
            "with a model in it, or a run folder. A gated model needs `hf auth login`."
        ) from None


def layer_configs(architecture: Any) -> list[Any]:
    """transformers refuses to give one value for a size in which the layers differ."""
    text = architecture.get_text_config()
    return list(text.per_layer_config) if text.is_heterogeneous else [text]
