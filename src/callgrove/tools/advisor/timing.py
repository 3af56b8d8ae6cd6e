"""Estimate a run's time from the sizes of its model, its tokens and its hardware."""

import math
from functools import cache

from callgrove.config import Config
from callgrove.engine.sampling.sampler import MAX_RUNNING
from callgrove.models.memory.budgets import Dimensions, count_parameters, dtype_of
from callgrove.models.metadata import load_architecture
from callgrove.protocols import Loss
from callgrove.tools.advisor.hardware import Hardware
from callgrove.tools.advisor.workload import StepShape, Workload
from callgrove.training.updater import uses_reference


@cache
def sizes_of(model: str) -> tuple[int, Dimensions]:
    architecture = load_architecture(model)
    return count_parameters(architecture), Dimensions.of(architecture)


def seconds_for(config: Config, work: Workload, hardware: Hardware, loss: Loss) -> dict[str, float]:
    """Estimate the seconds of a step's `sampling` and `update`, and of one `evaluation`."""
    (parameters, sizes), shape = sizes_of(config.model), StepShape.of(config)
    # About a twentieth of an MoE model's weights lie outside its experts.
    share = 0.05 + 0.95 * sizes.active_experts / sizes.experts
    token = 2 * parameters * share / hardware.flops  # The seconds of one token's forward pass.
    # Work is counted in forward passes. A backward pass costs two, or one with frozen weights.
    backward = 1 if config.lora.rank else 2
    training = shape.epochs * (backward + (2 if config.recompute else 1))
    passes: float = training + shape.old_logprob_passes
    if config.shaping.kl or uses_reference(config, loss):
        passes += 1
    if config.teacher.in_use:
        passes += sizes_of(config.teacher.model or config.model)[0] / parameters
    if config.critic.model:  # It computes its values once, and is trained like the policy.
        passes += 1 + training
    ranks = config.mesh.size if hardware.device == "cuda" else 1
    samplers = (config.sampler.gpus or ranks) if hardware.device == "cuda" else 1
    reading = parameters * dtype_of(config).itemsize / hardware.bandwidth / config.sampler.tensor
    overhead = sizes.layers * (1e-4 if config.sampler.engine != "builtin" else 2e-3)

    def sampling(tasks: int, episodes: int) -> float:
        waves = math.ceil(episodes / MAX_RUNNING / samplers)
        computed = work.prompt_tokens(config, tasks) + episodes * work.reply(config)
        return computed * token / samplers + waves * work.reply(config) * (reading + overhead)

    held_out = work.evaluated_tasks(config)
    evaluation = shape.held_out_passes * work.prompt_tokens(config, held_out) * token / ranks
    if config.samples:
        evaluation += sampling(held_out, held_out * config.eval.samples)
    return {
        "sampling": sampling(shape.sampled_tasks, shape.episodes),
        "update": work.batch_tokens(config, config.tasks_per_step) * token * passes / ranks,
        "evaluation": evaluation,
    }
