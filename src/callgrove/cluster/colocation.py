"""Divide a GPU's memory between the learner and a colocated sampler, which take turns on it.

The learner's weights and its optimiser's state stay while the sampler works. That state appears
only with the first update, so a sampler that measured what is free would take too much.
"""

import math
from collections.abc import Sequence

from callgrove.cluster.transfer.buckets import BUCKET_BYTES
from callgrove.config import Config
from callgrove.errors import InputError
from callgrove.models.memory.budgets import (
    Dimensions,
    Held,
    budgets,
    bytes_each,
    count_parameters,
    dtype_of,
    weight_bytes,
    with_budgets,
)
from callgrove.models.memory.free_memory import Memory
from callgrove.models.metadata import load_architecture
from callgrove.protocols import Loss

USABLE = 0.9
"""The share of a GPU that is planned for. The rest is for the holes in torch's allocator."""
ASLEEP = 2 * 10**9
"""The bytes that a sleeping sampler keeps: its CUDA context and graphs."""
_WORKING_BYTES = 3 * 10**9
"""The CUDA context and the activations of a server or a reward model."""
_LONG_PROMPT = 4096


def beside(memory: Memory, config: Config, reward_models: Sequence[str]) -> Memory:
    """Subtract the reward models, which are not loaded until they first score."""
    taken = sum(weight_bytes(model, config) for model in reward_models)
    if taken and config.device == "cuda":
        taken += _WORKING_BYTES
    return Memory(memory.total, memory.free - taken)


def with_shared_budgets(config: Config, memory: Memory, loss: Loss | None) -> Config:
    """As `with_budgets`, for a learner whose GPUs have a sampler of each policy too."""
    if config.sampler.engine == "builtin" and not config.sampling.cache_tokens:
        spare = _left_for_samplers(config, memory, loss) - least_for_samplers(config)
        sizes = load_architecture(config.model), spare / (1 + len(config.policies))
        _, cache = budgets(*sizes, "cuda", dtype_of(config), recompute=True)
        config = config.updated({"sampling.cache_tokens": cache})
    free = memory.free - ASLEEP * (1 + len(config.policies))
    return with_budgets(config, "cuda", free, training=True, loss=loss)


def with_server_share(config: Config, memory: Memory, loss: Loss | None) -> Config:
    """Fill in `sampler.memory_fraction`. It follows from the mesh, so a run does not store it."""
    left, least = _left_for_samplers(config, memory, loss), least_for_samplers(config)
    wanted = (config.sampler.memory_fraction or 0) * memory.total
    # The default leaves a tenth of the whole GPU. A share that the user names, and the least that
    # works, must still leave the learner a margin in proportion to what it holds.
    most = memory.total - (USABLE * memory.total - left) / USABLE
    if wanted > most >= least:
        raise InputError(
            f"The server is given {wanted / 1e9:.0f} GB of each GPU, and after its first update "
            f"the learner leaves {most / 1e9:.0f} GB. Leave its share out of "
            "sampler.memory_fraction and sampler.args."
        )
    if least > most:
        raise InputError(
            f"A sampler needs {least / 1e9:.0f} GB of each GPU, and after its first update the "
            f"learner leaves {max(0, most) / 1e9:.0f} GB. Raise mesh.shard or sampler.tensor, give "
            "the samplers GPUs of their own with sampler.gpus, or set mesh.offload=true."
        )
    if wanted or config.sampler.engine == "builtin":
        return config
    percent = max(math.floor(100 * left / memory.total), math.ceil(100 * least / memory.total))
    return config.updated({"sampler.memory_fraction": percent / 100})


def least_for_samplers(config: Config) -> float:
    """The bytes that samplers need on each GPU: weights, and the cache for one long episode."""
    models = [config.model, *(config.of_policy(name).model for name in config.policies)]
    episode = _LONG_PROMPT + config.sampling.max_tokens
    return sum(_fixed_bytes(config, m) + episode * _bytes_per_token(config, m) for m in models)


def cached_tokens(config: Config, share: float) -> int:
    """How many tokens a server of the run's model can cache with `share` bytes of each GPU."""
    cache = share - _fixed_bytes(config, config.model)
    return max(0, int(cache / _bytes_per_token(config, config.model)))


def _fixed_bytes(config: Config, model: str) -> float:
    architecture, dtype = load_architecture(model), dtype_of(config)
    sizes, parameters = Dimensions.of(architecture), count_parameters(architecture)
    ends = min(parameters, 2 * sizes.vocabulary * sizes.width)  # These are never quantised.
    each = bytes_each(config, dtype, full=False, bits=config.lora.bits)
    weights = ends * dtype.itemsize + (parameters - ends) * each
    return _WORKING_BYTES + weights / config.sampler.tensor


def _bytes_per_token(config: Config, model: str) -> float:
    """The bytes of a server's cache. Recurrent layers have none, and latent attention little."""
    architecture = load_architecture(model)
    sizes, text = Dimensions.of(architecture), architecture.get_text_config()
    kinds = getattr(text, "layer_types", None) or ["attention"] * sizes.layers
    layers = sum("attention" in kind and "linear" not in kind for kind in kinds)
    width = 2 * sizes.keys / config.sampler.tensor
    if latent := getattr(text, "kv_lora_rank", None):
        width = latent + getattr(text, "qk_rope_head_dim", 0)
    return max(1, layers) * width * dtype_of(config).itemsize


def in_transit(config: Config) -> float:
    """The extra bytes during weight sync: two whole layers, and two buckets on each side."""
    if config.lora.rank:
        return 0
    architecture, itemsize = load_architecture(config.model), dtype_of(config).itemsize
    sizes = Dimensions.of(architecture)
    bucket = max(BUCKET_BYTES, sizes.vocabulary * sizes.width * itemsize)
    return 2 * count_parameters(architecture) / sizes.layers * itemsize + 4 * bucket


def _left_for_samplers(config: Config, memory: Memory, loss: Loss | None) -> float:
    resting = Held.of(config, "cuda", loss, training=True).resting
    return memory.free - (1 - USABLE) * memory.total - resting - in_transit(config)
