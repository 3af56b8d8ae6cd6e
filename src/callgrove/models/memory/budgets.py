"""What a run needs in memory: refuse a model that cannot fit, and size the budgets to the rest."""

import copy
import os
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from callgrove.config import Config, Mesh
from callgrove.errors import InputError
from callgrove.losses.options import needs_of
from callgrove.models.memory.free_memory import memory_of
from callgrove.models.metadata import allows_remote_code, layer_configs, load_architecture
from callgrove.models.model import auto_class
from callgrove.protocols import Loss

SMALLEST_BUDGET = 256
_SMALLER = (
    "The least is needed with lora.rank=16 lora.bits=4. Or use a smaller model, or spread it over "
    "more devices with mesh.shard."
)
_SHARE = 0.4
"""The share of spare memory that each of the two budgets may take. The estimates are rough."""
_LARGEST = {"cpu": (4096, 16384), "mps": (4096, 16384), "cuda": (16384, 262144)}
"""The tokens in a micro-batch and in the cache past which little speed is gained."""
_MOST_KEPT = {"cpu": 1024, "mps": 1024, "cuda": 4096}
_FEWEST_KEPT = 640
"""A CPU's micro-batches end at this count, so fewer would shrink them."""
_counts: dict[str, int] = {}
"""Parameter counts by config, since building even an empty 72B takes a third of a second."""


@dataclass(frozen=True)
class Dimensions:
    width: int
    inner: int
    layers: int
    keys: int
    """The width of one token's keys."""
    vocabulary: int
    experts: int
    active_experts: int

    @property
    def in_layer(self) -> int:
        """The most bytes that a layer's backward pass needs for one token."""
        return 4 * (16 * self.width + 6 * self.inner)

    @classmethod
    def of(cls, architecture: Any) -> Self:
        """Where layers differ, as Gemma 4's do, each size is the largest layer's."""
        layers = layer_configs(architecture)

        def size(names: str, otherwise: int) -> int:
            values = ([getattr(layer, name, None) for name in names.split()] for layer in layers)
            return max(int(np.max(next(filter(None, own), otherwise))) for own in values)

        width, heads = size("hidden_size", 1024), size("num_attention_heads", 16)
        return cls(
            width,
            size("intermediate_size", 4 * width),
            size("num_hidden_layers", 32),
            size("num_key_value_heads", heads) * size("head_dim", width // heads),
            size("vocab_size", 32000),
            size("num_experts num_local_experts n_routed_experts", 1),
            size("num_experts_per_tok", 1),
        )


def count_parameters(architecture: Any) -> int:
    if (key := architecture.to_json_string()) not in _counts:
        try:
            with torch.device("meta"):
                network = auto_class(architecture).from_config(
                    copy.deepcopy(architecture), trust_remote_code=allows_remote_code()
                )
        except ValueError:
            return 0  # Not a causal language model, which loading will explain.
        _counts[key] = int(network.num_parameters())
    return _counts[key]


def bytes_each(config: Config, dtype: torch.dtype, *, full: bool, bits: int) -> float:
    """The bytes of a parameter: its weight and, in `full` training, gradient and AdamW state."""
    if full:
        return 8 + config.optim.bits / 4
    return bits / 8 if bits else dtype.itemsize


def check_fits(
    architecture: Any, each: float, device: torch.device, mesh: Mesh | None, fix: str = _SMALLER
) -> None:
    if device.type == "meta":  # A rehearsal says itself what does not fit.
        return
    parameters = count_parameters(architecture)
    needed = parameters * each
    if mesh:
        device = torch.device("cpu") if mesh.offload else device
        needed = needed * mesh.replicate / mesh.size * local_peers(device)
    if needed > (present := memory_of(device).total):
        raise InputError(
            f"A model of {parameters / 1e9:.1f}B parameters needs at least {needed / 1e9:.0f} GB "
            f"for this, and the {device.type} has {present / 1e9:.0f} GB. {fix}"
        )


def local_peers(device: torch.device) -> int:
    """How many ranks share this device's memory. On a CPU, all those of the machine do."""
    return int(os.environ.get("CALLGROVE_LOCAL_PEERS", 1)) if device.type == "cpu" else 1


@dataclass(frozen=True)
class Held:
    """The bytes on each of the learner's devices that do not depend on the batch."""

    resting: float
    """What stays between updates: the weights, the optimiser's state, any reference and teacher."""
    gradients: float

    @classmethod
    def of(cls, config: Config, device: str, loss: Loss | None, *, training: bool) -> Self:
        if config.mesh.offload and device == "cuda":
            return cls(0, 0)
        names = [config.model, config.critic.model if not config.critic.gpus else None]
        names += [policy.model or config.model for policy in config.policies.values()]
        counts = [count_parameters(load_architecture(name)) for name in names if name]
        mesh, dtype = config.mesh, dtype_of(config)
        own = sum(counts) * mesh.replicate / mesh.size
        if mesh.pipeline > 2:  # The first and the last stage also hold the embeddings or the head.
            sizes = Dimensions.of(load_architecture(config.model))
            ends = len(counts) * sizes.vocabulary * sizes.width
            own += ends * (mesh.pipeline - 2) * mesh.replicate / mesh.size
        teacher = 0.0
        if training and config.teacher.model and not config.reference.gpus:
            teacher = weight_bytes(config.teacher.model, config) * mesh.replicate / mesh.size
        if not training or config.lora.rank:
            frozen = own * bytes_each(config, dtype, full=False, bits=config.lora.bits)
            return cls(frozen + teacher, 0)
        resting = own * (bytes_each(config, dtype, full=True, bits=0) - 4) + teacher
        if loads_reference(config, loss) and not config.reference.gpus:
            resting += own * counts[0] / max(1, sum(counts)) * dtype.itemsize
        return cls(resting, 4 * own)


def loads_reference(config: Config, loss: Loss | None) -> bool:
    """Whether a reference copy is needed. LoRA turns its adapter off, and DPO caches logprobs."""
    return _refers(config, loss) and not (config.lora.rank or config.offline)


def holds_reference(config: Config, loss: Loss | None) -> bool:
    """Whether `reference.gpus` hold the reference. They may be there for a teacher alone."""
    return _refers(config, loss) or not config.teacher.model


def _refers(config: Config, loss: Loss | None) -> bool:
    teaches_itself = config.teacher.hint and not config.teacher.model
    return bool(config.shaping.kl or teaches_itself or (loss and needs_of(loss).reference))


def dtype_of(config: Config) -> torch.dtype:
    return torch.bfloat16 if config.precision == "bf16" else torch.float32


def weight_bytes(model: str, config: Config) -> int:
    """The size of a model that is run but not trained."""
    return count_parameters(load_architecture(model)) * dtype_of(config).itemsize


def with_budgets(
    config: Config, device: str, free: int, *, training: bool, loss: Loss | None = None
) -> Config:
    """Size the config's micro-batch and cache to what `free` leaves beside the weights."""
    held = Held.of(config, device, loss, training=training)
    architecture, spare = load_architecture(config.model), free - held.resting - held.gradients
    micro_batch, cache = budgets(
        architecture, spare, device, dtype_of(config), recompute=config.recompute
    )
    if training and config.sampler.gpus and device == "cuda":  # Each has the whole model too.
        models = [config.model, *(config.of_policy(name).model for name in config.policies)]
        left = (free - sum(weight_bytes(model, config) for model in models)) / len(models)
        _, cache = budgets(architecture, left, device, dtype_of(config), recompute=True)
    chosen: dict[str, int] = {"micro_batch_tokens": config.micro_batch_tokens or micro_batch}
    if config.kept_tokens is None:
        chosen["kept_tokens"] = kept_tokens(config, architecture, spare, device)
    if config.samples:
        chosen["sampling.cache_tokens"] = config.sampling.cache_tokens or cache
    return config.updated(chosen)


def kept_tokens(config: Config, architecture: Any, spare: float, device: str) -> int:
    """How many tokens skip recomputing."""
    if not config.recompute or config.offload_activations or config.mesh.in_use:
        return 0
    sizes, most = Dimensions.of(architecture), _MOST_KEPT[device]
    room, each = _SHARE * spare, sizes.layers * sizes.in_layer
    if device != "cuda":
        return next((count for count in (most, _FEWEST_KEPT) if count * each <= room), 0)
    if config.precision == "bf16":
        each //= 2
        if not config.lora.rank:  # A kept layer also holds its trained matrices, cast.
            room -= 2 * count_parameters(architecture)
    fitting = min(most, int(room / each))
    return _power_below(fitting) if fitting >= SMALLEST_BUDGET else 0


def budgets(
    architecture: Any, spare: float, device: str, dtype: torch.dtype, *, recompute: bool
) -> tuple[int, int]:
    """Tokens in a micro-batch and in the cache. As powers of two, they seldom vary between runs."""
    sizes = Dimensions.of(architecture)
    width, layers, in_layer = sizes.width, sizes.layers, sizes.in_layer
    learning = 4 * layers * width + 2 * in_layer if recompute else layers * in_layer
    # Beside all the layers' keys, one layer's are copied as it grows, or for each head of queries.
    caching = 2 * (layers + 10) * sizes.keys * dtype.itemsize

    def fitting(each: int, most: int) -> int:
        return _power_below(max(SMALLEST_BUDGET, min(most, int(_SHARE * spare / each))))

    micro_batch, cache = _LARGEST[device]
    return fitting(learning, micro_batch // (1 if recompute else 4)), fitting(caching, cache)


def _power_below(count: int) -> int:
    """The greatest power of two that is not over it."""
    return 1 << count.bit_length() - 1
