"""Load one of a run's models from its settings, whole or in shards."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from callgrove.chat.constraints.matching import Lexicon
from callgrove.config import FUNCTION_KEYS, MODEL_FUNCTION_KEYS, Config, Mesh
from callgrove.errors import InputError
from callgrove.models.adapter_files import base_bits, is_adapter, whole_fingerprint
from callgrove.models.devices import keep_to_cpu_quota, pick_device, pick_dtype
from callgrove.models.kernels.matmul import speed_up_linears
from callgrove.models.kernels.norms import speed_up_norms
from callgrove.models.lora import add_lora, share_base, speed_up_adapters
from callgrove.models.media.encoder import MediaEncoder
from callgrove.models.media.families import preprocessor_of
from callgrove.models.memory.budgets import Dimensions, bytes_each, check_fits, count_parameters
from callgrove.models.memory.heap import heap
from callgrove.models.memory.recompute import recompute_activations
from callgrove.models.metadata import load_architecture, load_tokenizer
from callgrove.models.model import MEDIA_PARTS, Model
from callgrove.models.parallel.ranks import Ranks
from callgrove.models.pretrained import is_classifier, load_adapted, load_network, load_quantised
from callgrove.models.probe import probe_head, switch_to_tree
from callgrove.models.scalar_head import take_head
from callgrove.models.tree.routing import NOT_REPLAYED, put_routers_on_tree
from callgrove.records import MAIN

_log = logging.getLogger(__name__)
_NOT_SENT = ("data", *FUNCTION_KEYS)
_LR_FACTORS = {"sft": 10, "reward_model": 10, "critic": 10, "dpo": 1 / 3}
# A teacher gives a steadier gradient than a reward does, which bears larger steps.
_LR_FACTORS |= dict.fromkeys(("distill", "self_distill"), 10 / 3)


def completed(config: Config, *, fast_bf16: bool) -> Config:
    """The config with the values that depend on the model and the device filled in."""

    def default_lr(model: str, purpose: str) -> float:
        # Larger models need smaller steps: 3e-5 at 135M parameters, down to the usual 1e-6.
        lr = max(4000 / max(1, count_parameters(load_architecture(model))), 1e-6)
        lr = min(lr * _LR_FACTORS.get(purpose, 1), 1e-4)
        return float(f"{lr * (10 if config.lora.rank else 1):.0e}")

    def lr_of(name: str) -> float:
        own = config.of_policy(name)
        same = config.optim.lr if own.model == config.model else None
        return own.optim.lr or same or default_lr(own.model, config.algorithm)

    precision, critic = "bf16" if fast_bf16 else "fp32", config.critic
    return config.updated(
        {
            "precision": precision if config.precision == "auto" else config.precision,
            "optim": {"lr": lr_of(MAIN)},
            "policies": {name: {"lr": lr_of(name)} for name in config.trained[1:]},
            "critic": {"lr": critic.lr or default_lr(critic.model, "critic")}
            if critic.model
            else {},
        }
    )


@dataclass(frozen=True)
class ModelSpec:
    """All that a process needs to load one of the run's models."""

    config: Config
    functions: Mapping[str, Any] = field(default_factory=dict)
    """The user's `load_model`, `parallelize` and `optimizer`, where they are given."""
    merged: Path | None = None
    """If `config.model` is an adapter, this is a folder in which it is already merged."""
    scalar: bool = False
    """Whether it is a critic or a reward model."""
    unmerged: str | None = None
    """A model that is only sampled from. If it is an adapter, it is not merged into its base."""

    @classmethod
    def of(cls, config: Config, functions: Mapping[str, Any], merged: Path | None = None) -> Self:
        # The functions and the tasks that a config holds need not be fit to send to a worker.
        config = config.model_copy(update={k: Config.model_fields[k].default for k in _NOT_SENT})
        own = {key: functions.get(key) for key in MODEL_FUNCTION_KEYS}
        return cls(config, own, merged, scalar=config.algorithm == "reward_model")

    def for_critic(self, merged: Path | None = None) -> "ModelSpec":
        config = self.config.updated({"model": self.config.critic.model})
        return ModelSpec(config, {**self.functions, "load_model": None}, merged, scalar=True)

    def for_teacher(self) -> "ModelSpec":
        config = self.config.updated({"model": self.config.teacher.model, "lora.bits": 0})
        return ModelSpec(config, {**self.functions, "load_model": None})

    def for_policy(self, name: str, merged: Path | None = None) -> "ModelSpec":
        return replace(self, config=self.config.of_policy(name), merged=merged)

    def sharded(self, ranks: int) -> "ModelSpec":
        """The spec for a role, such as the critic, that is sharded over GPUs of its own."""
        return replace(self, config=self.config.updated({"mesh": Mesh(shard=ranks).model_dump()}))

    @property
    def initial(self) -> str:
        is_quantised = self.config.lora.bits and self.config.sampler.engine == "builtin"
        return self.config.model if is_quantised else str(self.merged or self.config.model)


def _bits_for(source: str, wanted: int, trainable: bool) -> int:
    """The bits to quantise the base to. A frozen adapter defaults to those it was trained on."""
    if wanted and (own := base_bits(source)) not in (0, wanted):
        _log.warning(
            "%s learned on a base in %d bits, and differs on one in %d.", source, own, wanted
        )
    return wanted or (0 if trainable else base_bits(source))


def load_model(
    spec: ModelSpec,
    *,
    trainable: bool,
    checkpoint: Path | None = None,
    ranks: Ranks | None = None,
    base: Model | None = None,
) -> Model:
    """The initial model, or the one that a checkpoint of the run holds.

    `base` is the same model under another adapter, whose frozen weights this one then shares.
    """
    config = spec.config
    device = ranks.device if ranks else pick_device(config.device)
    keep_to_cpu_quota()
    dtype = pick_dtype(config.precision, device)
    lora = trainable and config.lora.rank > 0
    full = trainable and not lora
    source = str(checkpoint) if checkpoint and not lora else spec.initial
    bits = 0 if ranks else _bits_for(source, config.lora.bits, trainable)
    each = bytes_each(config, dtype, full=full, bits=bits)
    check_fits(load_architecture(config.model), each, device, ranks.shape if ranks else None)
    # Small updates vanish in bf16, so whatever is trained stays in fp32.
    stored = torch.float32 if full else dtype
    own = spec.functions.get("load_model")
    load = partial(load_network, source, stored, own, scalar=spec.scalar)
    if ranks:
        from callgrove.models.parallel.sharding import load_in_shards

        network = load_in_shards(load, ranks, dtype, spec.functions.get("parallelize"))
    elif bits:
        network = load_quantised(source, dtype, own, bits, device, scalar=spec.scalar)
    elif source == spec.unmerged and dtype != torch.float32 and is_adapter(source):
        # As in training. Merged and rounded to bf16, a small update would be lost.
        network = load_adapted(source, own, dtype=dtype).get_base_model()
    else:
        network = load()
    if full and getattr(network, "is_quantized", False):
        raise InputError(
            f"{source} is quantised in a way that cannot be undone, so its weights cannot be "
            "trained. Name the model that it was made from."
        )
    if base:
        share_base(network, base.network)
    if spec.scalar:
        take_head(network, device, keep=is_classifier(source))
    model = Model(network, dtype, ranks=ranks, scalar=spec.scalar, bits=bits)
    model.flat_reason = "tree=false"
    model.lexicon = Lexicon(partial(load_tokenizer, config.model))
    for name, part in network.base_model.named_children():
        if name in MEDIA_PARTS:
            part.requires_grad_(False)
    if lora:
        model.base_fingerprint = whole_fingerprint(config.model)
        model.adapter = add_lora(network, config, checkpoint, ranks)
    elif not trainable:
        network.requires_grad_(False)
    # Dropout stays off for good: the learner's logprobs must be those that were sampled from.
    (network if ranks or bits else network.to(device)).eval()
    speed_up_linears(network)
    if not ranks:  # On a mesh, an adapter's parts have hooks of their own, and norms are split.
        speed_up_adapters(network)
        speed_up_norms(network)
    if device.type == "cpu":
        heap.keep_freed()
    if config.tree:
        switch_to_tree(model)
    if model.on_tree and config.replay_routing and not model.scalar:
        model.has_routers = put_routers_on_tree(network)
        model.replays = model.has_routers and trainable
    is_wanted = config.replay_routing and config.plays and trainable and not model.scalar
    if is_wanted and not model.replays and Dimensions.of(network.config).experts > 1:
        _log.warning(NOT_REPLAYED)
    if ranks and not model.on_tree and ranks.shape.pipeline * ranks.shape.context > 1:
        raise InputError(
            "mesh.pipeline and mesh.context need the token tree, which this model is not on "
            f"({model.flat_reason}). Use mesh.shard."
        )
    if ranks and ranks.shape.context > 1 and any(ranks.gather(model.state_bytes)):
        raise InputError("mesh.context cannot split recurrent layers. Use mesh.shard.")
    if not model.scalar:
        if preprocessor := preprocessor_of(config.model, network.config, config.vision):
            model.images = MediaEncoder(network, preprocessor)
            network.get_encoder(preprocessor.kind).set_attn_implementation(
                "sdpa"
            )  # It has no tree.
        if not model.on_tree:
            probe_head(model)
    if trainable and config.recompute:
        # On a mesh, each further micro-batch would gather the weights again.
        if model.on_tree and not (ranks or config.offload_activations):
            model.kept_tokens = config.kept_tokens or 0
        recompute_activations(model, offload=config.offload_activations)
    return model
