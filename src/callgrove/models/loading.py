"""Load tokenizers and weights, whole or in shards."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
import transformers

from callgrove.chat.customising import customise
from callgrove.chat.parsing import auto
from callgrove.chat.template import ChatTemplate
from callgrove.config import FUNCTION_KEYS, MODEL_FUNCTION_KEYS, Config
from callgrove.errors import InputError, describe
from callgrove.models.devices import pick_device, pick_dtype
from callgrove.models.fingerprint import BASE_FINGERPRINT, fingerprint
from callgrove.models.lora import add_lora
from callgrove.models.memory import check_fits, count_parameters
from callgrove.models.model import Model, auto_class
from callgrove.models.probe import switch_to_tree
from callgrove.models.ranks import Ranks
from callgrove.models.recompute import recompute_activations
from callgrove.models.scalar_head import HEAD, scalar_options, take_head
from callgrove.protocols import Parser

_NOT_SENT = ("data", *FUNCTION_KEYS)
_RATE_FACTORS = {"sft": 10, "reward_model": 10, "critic": 10, "dpo": 1 / 3}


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


def load_chat(config: Config, parser: Parser = auto) -> tuple[ChatTemplate, int | None]:
    """A model's chat template and context length, without its weights."""
    architecture = load_architecture(config.model).get_text_config()
    customise(tokenizer := load_tokenizer(config.model), config.chat)
    template = ChatTemplate(tokenizer, load_end_ids(config.model), parser)
    return template, getattr(architecture, "max_position_embeddings", None)


def completed(config: Config, *, fast_bf16: bool) -> Config:
    """The config with the values that depend on the model and the device filled in."""

    def rate(model: str, purpose: str) -> float:
        # Larger models need smaller steps: 3e-5 at 135M parameters, down to the usual 1e-6.
        lr = max(4000 / max(1, count_parameters(load_architecture(model))), 1e-6)
        lr = min(lr * _RATE_FACTORS.get(purpose, 1), 1e-4)
        return float(f"{lr * (10 if config.lora.rank else 1):.0e}")

    precision, critic = "bf16" if fast_bf16 else "fp32", config.critic
    return config.updated(
        {
            "precision": precision if config.precision == "auto" else config.precision,
            "optim": {"lr": config.optim.lr or rate(config.model, config.algorithm)},
            "critic": {"lr": critic.lr or rate(critic.model, "critic")} if critic.model else {},
            "micro_batch_tokens": config.micro_batch_tokens or (4096 if config.recompute else 1024),
        }
    )


@dataclass(frozen=True)
class Blueprint:
    """All that a process needs to load one of the run's models."""

    config: Config
    functions: Mapping[str, Any] = field(default_factory=dict)
    """The user's `load_model`, `parallelize` and `optimizer`, where they are given."""
    merged: Path | None = None
    """If `config.model` is an adapter: a folder in which it is already merged."""
    scalar: bool = False
    """Whether it is a critic or a reward model."""

    @classmethod
    def of(cls, config: Config, functions: Mapping[str, Any], merged: Path | None = None) -> Self:
        # The functions and the tasks that a config holds need not be fit to send to a worker.
        config = config.model_copy(update={k: Config.model_fields[k].default for k in _NOT_SENT})
        own = {key: functions.get(key) for key in MODEL_FUNCTION_KEYS}
        return cls(config, own, merged, scalar=config.algorithm == "reward_model")

    def for_critic(self, merged: Path | None = None) -> "Blueprint":
        config = self.config.updated({"model": self.config.critic.model})
        return Blueprint(config, {**self.functions, "load_model": None}, merged, scalar=True)

    @property
    def initial(self) -> str:
        return str(self.merged or self.config.model)


def load_model(
    blueprint: Blueprint,
    *,
    trainable: bool,
    checkpoint: Path | None = None,
    ranks: Ranks | None = None,
) -> Model:
    """The initial model, or the one that a checkpoint of the run holds."""
    config = blueprint.config
    device = ranks.device if ranks else pick_device(config.device)
    dtype = pick_dtype(config.precision, device)
    lora = trainable and config.lora.rank > 0
    full = trainable and not lora
    check_fits(load_architecture(config.model), device, dtype, full=full, ranks=ranks)
    source = str(checkpoint) if checkpoint and not lora else blueprint.initial
    # Small updates vanish in bf16, so whatever is trained stays in fp32.
    stored = torch.float32 if full else dtype
    own = blueprint.functions.get("load_model")
    load = partial(_load_network, source, stored, own, scalar=blueprint.scalar)
    if ranks:
        from callgrove.models.parallel import load_in_shards

        network = load_in_shards(load, ranks, dtype, blueprint.functions.get("parallelize"))
    else:
        network = load()
    if blueprint.scalar:
        take_head(network, device, keep=is_classifier(source))
    model = Model(network, dtype, flat_reason="tree=false", ranks=ranks, scalar=blueprint.scalar)
    if lora:
        network.name_or_path = config.model
        model.adapter = add_lora(network, config, checkpoint, ranks)
    elif not trainable:
        network.requires_grad_(False)
    # Dropout stays off for good: the learner must score the distribution that was sampled.
    (network if ranks else network.to(device)).eval()
    if config.tree:
        switch_to_tree(model)
    if ranks and not model.on_tree and ranks.shape.pipeline * ranks.shape.context > 1:
        raise InputError(
            "mesh.pipeline and mesh.context need the token tree, which this model is not on "
            f"({model.flat_reason}). Use mesh.shard."
        )
    if trainable and config.recompute:
        recompute_activations(network)
    return model


def merge_adapter(name: str, folder: Path) -> None:
    """Write an adapter, and all beneath it, as one model."""
    _load_network(name, torch.float32, scalar=is_classifier(name)).save_pretrained(folder)


def load_classifier(name: str, dtype: torch.dtype) -> Any:
    """Any sequence classifier, to be run by its own forward."""
    loader = transformers.AutoModelForSequenceClassification.from_pretrained
    network, report = _load(loader, name, dtype=dtype, output_loading_info=True)
    _check_complete(name, report["missing_keys"])
    return network.eval()


def is_classifier(name: str) -> bool:
    if is_adapter(name):
        return bool(_adapter_settings(name).get("task_type") == "SEQ_CLS")
    kinds = load_architecture(name).architectures or ()
    return any(kind.endswith("ForSequenceClassification") for kind in kinds)


def is_adapter(name: str) -> bool:
    return (Path(name) / "adapter_config.json").is_file()


def _adapter_settings(name: str) -> Any:
    return json.loads((Path(name) / "adapter_config.json").read_text(encoding="utf-8"))


def _base_of_adapter(name: str) -> str | None:
    if not is_adapter(name):
        return None
    base = str(_adapter_settings(name)["base_model_name_or_path"])
    recorded = Path(name) / BASE_FINGERPRINT
    if recorded.exists() and recorded.read_text() != fingerprint(base):
        raise InputError(
            f"The adapter {name} was trained on {base}, which has since changed or gone. Put those "
            "weights back."
        )
    return base


def _load_network(
    name: str,
    dtype: torch.dtype,
    own: Callable[..., Any] | None = None,
    *,
    scalar: bool = False,
    **options: Any,
) -> Any:
    if not scalar and not own and is_classifier(name):
        raise InputError(
            f"{name} is a reward model or another classifier, and cannot write text. To score "
            f"with it, set reward={name}."
        )
    if base := _base_of_adapter(name):
        from peft import PeftConfig, PeftModel

        settings = PeftConfig.from_pretrained(name)
        if scalar and not is_classifier(name):
            settings.task_type = None
        beneath = _load_network(base, torch.float32, own, scalar=scalar)
        # Merged, so that the reference is this policy and not the base beneath it.
        network = PeftModel.from_pretrained(beneath, name, config=settings).merge_and_unload()
        network.name_or_path = name
        return network.to(dtype).requires_grad_()
    architecture = load_architecture(name)
    if scalar:
        options |= scalar_options(name, architecture, is_classifier(name))
    if own:
        return _load_own(own, name, dtype, options)
    kind = transformers.AutoModelForSequenceClassification if scalar else auto_class(architecture)
    # Other stages' weights, and a language model's head, are "unexpected".
    with _quiet_report() if options else nullcontext():
        network, report = _load(
            kind.from_pretrained, name, dtype=dtype, output_loading_info=True, **options
        )
    new = {f"{HEAD}.weight"} if scalar and not is_classifier(name) else set()
    _check_complete(name, set(report["missing_keys"]) - new)
    return network


def _check_complete(name: str, missing: Collection[str]) -> None:
    if missing:
        raise InputError(
            f"The model {name!r} has no weights for {', '.join(sorted(missing)[:3])}, so they "
            "would be random. Use a complete causal language model, or as a reward a complete "
            "sequence classifier."
        )


def _load_own(
    load: Callable[..., Any], name: str, dtype: torch.dtype, options: Mapping[str, Any]
) -> Any:
    try:
        network = load(name, dtype=dtype, **options)
    except Exception as error:
        raise InputError(f"load_model raised {describe(error)}") from error
    if not isinstance(network, transformers.PreTrainedModel) or network.dtype != dtype:
        raise InputError(
            f"load_model must give a transformers model in {dtype}. Pass its `**options` on to "
            "from_pretrained."
        )
    return network


@contextmanager
def _quiet_report() -> Iterator[None]:
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


def _load(loader: Callable[..., Any], name: str, **options: Any) -> Any:
    transformers.utils.logging.disable_progress_bar()
    try:
        return loader(name, trust_remote_code=False, **options)
    except (MemoryError, InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # The hub client and each file format raise their own types.
        cause = str(error).strip().split("\n")[0]
        raise InputError(
            f"Cannot load the model {name!r}: {cause}\nGive a Hugging Face model name, a folder "
            "with a model in it, or a run folder. A gated model needs `hf auth login`."
        ) from None
