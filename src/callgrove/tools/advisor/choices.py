"""Recommend an algorithm, a batch and a hardware layout, with a reason for each setting."""

from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from itertools import islice, product
from typing import Any

from callgrove.config import Config
from callgrove.data.reading import Purpose, TaskReader
from callgrove.data.recordings import tasks_in
from callgrove.errors import InputError
from callgrove.tools.advisor.hardware import Hardware
from callgrove.tools.advisor.workload import Workload
from callgrove.training.setup.rewards import models_in, with_models_located

Choices = dict[str, tuple[Any, str]]
"""Each setting's value and the reason for it, by the setting's dotted name."""
KINDS = ("checker", "reward_model", "pairs", "steps", "demonstrations")
_KIND_OF = {"sft": "demonstrations", "dpo": "pairs", "reward_model": "pairs"}
_KIND_OF |= {"gigpo": "steps", "step_ppo": "steps"}


def evident_kind(config: Config) -> str | None:
    """Return the kind of reward, if the settings or the data show it."""
    if "algorithm" in config.model_fields_set and config.algorithm in _KIND_OF:
        return _KIND_OF[config.algorithm]
    if models_in(config.updated({"reward": with_models_located(config.reward)}).reward):
        return "reward_model"
    is_chosen = config.reward.use or config.model_fields_set & {"algorithm", "rollout"}
    if is_chosen or not config.data.train:
        return "checker"
    reader, tasks = TaskReader(config.data.train, config.data, purpose=Purpose()), []
    with suppress(InputError):  # Reading it all will say what is wrong.
        rows = islice(reader.tolerant(most_broken=50), 50)
        tasks = [next(tasks_in(row)) for row in rows]
    if "preference" in reader.row_counts.layouts:
        return "pairs"
    is_checked = reader.row_counts.reward or all(isinstance(task.answer, list) for task in tasks)
    return "checker" if is_checked and tasks else None


def algorithm(kind: str, *, has_experts: bool) -> Choices:
    if kind == "pairs":
        why = "DPO learns from pairs as they are, with no sampling and no second model in memory."
        return {"algorithm": ("dpo", why)}
    if kind == "demonstrations":
        why = "With replies to imitate and no reward, SFT is the cheapest. RL can follow it."
        return {"algorithm": ("sft", why)}
    if kind == "steps":
        why = "GiGPO credits each turn, by comparing turns that began alike, and needs no critic."
        return {"algorithm": ("gigpo", why)}
    if kind == "reward_model":
        why = (
            "A reward model's small differences are mostly noise, which GRPO would scale up and "
            "RLOO does not. PPO would add a critic, and double the memory."
        )
        kl = "A learned reward can be gamed, so the model pays for leaving where it began."
        return {"algorithm": ("rloo", why), "shaping.kl": (0.02, kl)}
    if has_experts:
        why = "Routing among experts makes token ratios noisy, so GSPO clips whole replies."
        return {"algorithm": ("gspo", why)}
    why = "A checker's scores compare well within a group, so GRPO needs no critic or reference."
    why += " Where every sample fails, it learns from the expected reply, if the task has one."
    return {"algorithm": ("guided_grpo", why)}


def batch(config: Config, work: Workload, hardware: Hardware) -> Choices:
    is_gpu = hardware.device == "cuda"
    size = min(256, 16 * hardware.count) if is_gpu else 8
    if config.offline:
        size, sampling = min(size, max(8, work.tasks // 20)), {}
    else:
        sampling = _sampling(config, work)
    why = "Enough for a steady gradient" + (", and to keep each GPU busy." if is_gpu else ".")
    chosen: Choices = {"tasks_per_step": (min(size, work.tasks), why), **sampling}
    if work.held_out and is_gpu:
        chosen["eval.every"] = 20, "The weights that evaluate best are kept, as RUN@best."
    return chosen


def _sampling(config: Config, work: Workload) -> Choices:
    why = "Samples of a task share its prompt, so they are cheap."
    chosen: Choices = {"group_size": (config.group_size, why)}
    if "max_tokens" in config.sampling.model_fields_set:
        return chosen
    if work.call_tokens:
        why = f"The longest expected answer has about {work.call_tokens} tokens."
        chosen["sampling.max_tokens"] = 16 * (work.call_tokens * 3 // 32 + 1), why
    elif work.thinks or config.reward.use in ("gsm8k", "math"):
        limit = 512 if config.reward.use == "gsm8k" and not work.thinks else 1024
        chosen["sampling.max_tokens"] = limit, "Room to reason. --probe shows if it is enough."
    return chosen


def layouts(config: Config, hardware: Hardware) -> Iterator[Choices]:
    """Yield layouts from the best to the most frugal. The plan takes the first that fits."""
    lora: Choices = {"lora.rank": (16, "Training all the weights would not fit in memory.")}
    if hardware.count == 1:
        why = "Nor would the whole base. It needs the `quant` extra."
        yield from ({}, lora, lora | {"lora.bits": (4, why)})
        return
    nodes: Choices = {}
    if hardware.nodes > 1:
        why = "Several nodes are joined by Ray."
        nodes["cluster.nodes"] = hardware.nodes, why
        nodes["cluster.gpus_per_node"] = hardware.per_node, why
    for adapter, samplers in product(({}, lora), _samplers(config, hardware)):
        learners = hardware.count - samplers.get("sampler.gpus", (0,))[0]
        yield from (nodes | mesh | samplers | adapter for mesh in _meshes(learners, hardware))


def _meshes(ranks: int, hardware: Hardware) -> Iterator[Choices]:
    each = hardware.per_node
    if ranks > each and ranks % each == 0:
        why = "Shards stay within a node, and only gradients cross the slower links."
        yield {"mesh.shard": (each, why), "mesh.replicate": (ranks // each, why)}
    why = "FSDP divides weights, gradients and optimiser among the GPUs, as ZeRO-3 does."
    yield {"mesh.shard": (ranks, why)}
    too_long = "One episode is too long for a GPU."
    for size in (2, 4, 8):
        if ranks % size == 0:
            yield {"mesh.shard": (ranks // size, why), "mesh.context": (size, too_long)}


def _samplers(config: Config, hardware: Hardware) -> Iterator[Choices]:
    if config.offline:
        yield {}
        yield {"eval.every": (0, "A sampler, which only evaluation needs, would not fit.")}
        return
    is_installed = not hardware.is_here or config.sampler.python or find_spec("vllm")
    by_size: dict[int, Choices] = {1: {}}
    if is_installed and config.given().get("sampler", {}).get("engine") != "builtin":
        by_size[1] = {"sampler.engine": ("vllm", "It samples fastest. See sampler.python.")}
        why = "The model is too large for a sampler on one GPU."
        for size in (2, 4, 8):
            if hardware.per_node % size == 0:
                by_size[size] = by_size[1] | {"sampler.tensor": (size, why)}
    yield from by_size.values()
    why = "The learner leaves no room for a sampler, so those have their own GPUs, and work ahead."
    for size, sampler in by_size.items():
        if (gpus := max(size, hardware.count // 4 // size * size)) < hardware.count:
            yield sampler | {"sampler.gpus": (gpus, why), "staleness": (1, why)}
