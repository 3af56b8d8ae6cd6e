"""Read what transformers and peft have saved: networks and adapters."""

import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from callgrove.errors import InputError
from callgrove.models import quantised
from callgrove.models.adapter_files import (
    adapter_folder,
    adapter_settings,
    base_bits,
    base_of_adapter,
    is_adapter,
    root_of,
)
from callgrove.models.checksums import check_intact
from callgrove.models.media.files import PROCESSOR_FILES
from callgrove.models.metadata import load_architecture, load_tokenizer, read_with
from callgrove.models.model import auto_class
from callgrove.models.revisions import for_transformers, optional_file
from callgrove.models.scalar_head import HEAD, scalar_options
from callgrove.util.tracebacks import describe

_DEQUANTISED = ("fp8", "mxfp8", "mxfp4", "compressed-tensors")
_NO_KERNELS = {"use_kernels": False}
"""Without this, a model that is loaded straight onto a GPU runs code that it fetches."""


def is_dequantised(name: str) -> bool:
    """Whether its files hold FP8, MXFP4 or the like, which loading turns into plain weights."""
    return _dequantising(load_architecture(name)) is not None


def _dequantising(architecture: Any) -> Any:
    """The config that dequantises on loading. On a GPU, the default keeps untrainable weights."""
    from transformers.quantizers import AutoQuantizationConfig

    for config in (architecture, architecture.get_text_config()):
        stored = getattr(config, "quantization_config", None) or {}
        if stored.get("quant_method") in _DEQUANTISED:
            return AutoQuantizationConfig.from_dict({**stored, "dequantize": True})
    return None


def merge_adapter(name: str, folder: Path) -> None:
    """Write an adapter or an FP8 model as one plain model, in fp32 to keep small updates."""
    load_network(name, torch.float32, scalar=is_classifier(name)).save_pretrained(folder)
    name = root_of(name)
    # SGLang builds a multimodal model's processor, with its tokenizer, even to serve ids.
    if files := [file for one in PROCESSOR_FILES if (file := optional_file(name, one))]:
        load_tokenizer(name).save_pretrained(folder)
        for file in files:
            shutil.copyfile(file, folder / file.name)


def load_classifier(name: str, dtype: torch.dtype) -> Any:
    """Load any sequence classifier, to be run by its own forward."""
    kind = transformers.AutoModelForSequenceClassification
    return _load_complete(kind, name, dtype=dtype).eval()


def load_encoder(name: str) -> Any:
    """Load a network with no head, in fp32. BERT's pooler is not used, so it may be missing."""
    pooler = ("pooler.dense.weight", "pooler.dense.bias")
    load_architecture(name)  # It refuses a config that would fetch a kernel.
    return _load_complete(transformers.AutoModel, name, pooler, dtype=torch.float32).eval()


def is_classifier(name: str) -> bool:
    if is_adapter(name):
        return bool(adapter_settings(name).get("task_type") == "SEQ_CLS")
    kinds = load_architecture(name).architectures or ()
    return any(kind.endswith("ForSequenceClassification") for kind in kinds)


def load_network(
    name: str,
    dtype: torch.dtype,
    own: Callable[..., Any] | None = None,
    *,
    scalar: bool = False,
    rounded: int = 0,
    **options: Any,
) -> Any:
    """Load a network with its adapters merged. `rounded` rounds its weights to so many bits."""
    if is_adapter(name):
        # Merged, so that the reference is this policy and not the base beneath it.
        network = load_adapted(name, own, scalar=scalar, rounded=rounded).merge_and_unload()
        network.name_or_path = name
        return network.to(dtype).requires_grad_()
    if rounded:
        network = load_quantised(name, dtype, own, rounded, torch.device("cpu"), scalar=scalar)
        with _quiet_transformers():
            return network.dequantize(dtype)
    _check_generates(name, scalar or bool(own))
    architecture = load_architecture(name)
    if scalar:
        options |= scalar_options(name, architecture, is_classifier(name))
    if dequantising := _dequantising(architecture):
        options["quantization_config"] = dequantising
    if own:
        return _load_own(own, name, dtype, options | _NO_KERNELS)
    kind = transformers.AutoModelForSequenceClassification if scalar else auto_class(architecture)
    new_keys = [f"{HEAD}.weight"] if scalar and not is_classifier(name) else []
    # transformers would report other stages' weights, or a language model's head, as unexpected.
    with _quiet_transformers() if options else nullcontext():
        network = _load_complete(kind, name, new_keys, dtype=dtype, **options)
    if dequantising:  # transformers removes it from the outer config alone.
        vars(network.config.get_text_config()).pop("quantization_config", None)
    if not scalar:
        # Training uses none of the base's sampling defaults, so a saved model must not have them.
        ids = ("bos_token_id", "eos_token_id", "pad_token_id")
        kept = {key: getattr(network.generation_config, key) for key in ids}
        network.generation_config = transformers.GenerationConfig(**kept)
    return network


def load_adapted(
    name: str,
    own: Callable[..., Any] | None = None,
    *,
    scalar: bool = False,
    rounded: int = 0,
    dtype: torch.dtype = torch.float32,
) -> Any:
    """Load a `PeftModel`: the adapter in fp32, and the weights it was trained on in `dtype`."""
    quantised.import_bitsandbytes()
    from peft import PeftConfig, PeftModel

    _check_generates(name, scalar or bool(own))
    folder, base = str(adapter_folder(name)), str(base_of_adapter(name))
    check_intact(base)
    settings = PeftConfig.from_pretrained(folder)
    if scalar and not is_classifier(name):
        settings.task_type = None
    bits = rounded or base_bits(name)
    network = load_network(base, dtype, own, scalar=scalar, rounded=bits)
    return PeftModel.from_pretrained(network, folder, config=settings)


def load_quantised(
    name: str,
    dtype: torch.dtype,
    own: Callable[..., Any] | None,
    bits: int,
    device: torch.device,
    *,
    scalar: bool,
) -> Any:
    """Load a base in 4 or 8 bits, with any adapters frozen on top of it."""
    _check_generates(name, scalar or bool(own))
    if base := base_of_adapter(name):
        check_intact(base)
        network = load_quantised(base, dtype, own, bits, device, scalar=scalar)
        quantised.add_frozen_adapter(network, name)
        return network
    if getattr(load_architecture(name), "quantization_config", None):
        raise InputError(f"{name} is already quantised. Name the model that it was made from.")
    load = partial(load_network, name, own=own, scalar=scalar)
    return quantised.load_in_bits(load, bits, dtype, device)


def _check_generates(name: str, any_head: bool) -> None:
    if not any_head and is_classifier(name):
        raise InputError(
            f"{name} is a reward model or another classifier, and cannot write text. To score "
            f"with it, set reward={name}."
        )


def _load_complete(kind: Any, name: str, new_keys: Collection[str] = (), **options: Any) -> Any:
    """Load a network, and refuse one whose files lack any weight but those in `new_keys`."""
    options |= {"output_loading_info": True, **_NO_KERNELS}
    network, report = read_with(kind.from_pretrained, name, **options)
    if missing := set(report["missing_keys"]).difference(new_keys):
        raise InputError(
            f"The model {name!r} has no weights for {', '.join(sorted(missing)[:3])}, so they "
            "would be random. Use a complete causal language model, or as a reward a complete "
            "sequence classifier."
        )
    return network


def _load_own(
    load: Callable[..., Any], name: str, dtype: torch.dtype, options: Mapping[str, Any]
) -> Any:
    repository, revision = for_transformers(name)
    try:
        network = load(repository, dtype=dtype, **revision, **options)
    except Exception as error:
        raise InputError(f"load_model raised {describe(error)}") from error
    if not isinstance(network, transformers.PreTrainedModel) or network.dtype != dtype:
        raise InputError(
            f"load_model must give a transformers model in {dtype}. Pass its `**options` on to "
            "from_pretrained."
        )
    return network


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)
