"""Refuse settings that contradict each other, or that would be ignored in silence."""

import logging
from collections.abc import Iterable, Iterator

from callgrove.advantages.names import compares_episodes
from callgrove.config import Config, long_form
from callgrove.config.overrides import flatten
from callgrove.config.presets import PRESETS, WITH_TEACHER
from callgrove.errors import InputError
from callgrove.runs.withholding import check_none_withheld
from callgrove.training.setup.functions import BUILT_IN, POLICY_LOSSES, name_of
from callgrove.training.setup.resolving import storable
from callgrove.training.setup.unused_settings import DEFAULTS, changed, unused, unused_by_a_service

_LOSSES = {"sft": ("nll",), "dpo": ("dpo", "ipo"), "reward_model": ("bradley_terry",)}
_LOSSES["retriever"] = ("contrastive",)
_RL_LOSSES = (*POLICY_LOSSES, "nll")
_SCALE_FREE = ("grpo", "reinforce++", "reinforce++_baseline")
_CLIPS = {"clip_low", "clip_high", "dual_clip", "cap"}
_log = logging.getLogger(__name__)


def check_combination(config: Config, *, own_loop: bool) -> None:
    check_none_withheld(storable(config))
    problems = [
        *unused(config, own_loop),
        *_of_the_loss(config),
        *_of_memory(config),
    ]
    if not (config.eval.every or own_loop):
        ranking = (key for key in ("patience", "metric") if getattr(config.eval, key))
        problems += (
            f"eval.{key} needs evaluations during the run. Set eval.every too." for key in ranking
        )
    if not config.offline:
        problems += [*_of_the_batch(config), *_of_the_teacher(config, own_loop)]
        if not own_loop:  # The user's own loop need not use the configured advantage.
            problems += _of_the_advantage(config)
    _refuse(problems)


def check_service(config: Config, *, trains: bool, collects: bool) -> None:
    """Its clients bring the tasks, and say when an update is due."""
    _refuse(unused_by_a_service(config, trains=trains, collects=collects))


def check_advantage(config: Config) -> None:
    _refuse(_of_the_advantage(config))


def warn_of_idle_settings(config: Config, *, own_loop: bool) -> None:
    """Warn of settings that may be intended, but more often are a mistake."""
    one_step = not own_loop and config.epochs * config.minibatches == 1
    clips = _CLIPS & (config.loss.model_extra or {}).keys()
    if one_step and clips and name_of("loss", config.loss.use) in _RL_LOSSES:
        _log.warning(
            "loss.%s never acts, since with one optimiser step for a batch every ratio is 1. "
            "Raise minibatches or epochs.",
            min(clips),
        )
    # As when one run's stored config is used again with another `algorithm`.
    present = changed(config)
    is_adjustable = config.algorithm in (DEFAULTS["algorithm"], "retriever", *WITH_TEACHER)
    preset = {} if is_adjustable else PRESETS[config.algorithm]
    for key, value in flatten(long_form(preset)).items():
        if key not in present and value != DEFAULTS.get(key):
            _log.warning(
                "algorithm=%s stands for %s=%s, which your settings undo.",
                *(config.algorithm, key.removesuffix(".use"), value),
            )


def _refuse(problems: Iterable[str]) -> None:
    if text := "\n".join(problems):
        raise InputError(text)


def _of_the_loss(config: Config) -> Iterator[str]:
    loss, given = name_of("loss", config.loss.use), config.loss.model_extra or {}
    fitting = _LOSSES.get(config.algorithm, _RL_LOSSES)
    if loss not in BUILT_IN["loss"]:
        return
    if loss not in fitting:
        yield f"loss={loss} does not fit algorithm={config.algorithm}. Use {' or '.join(fitting)}."
    if given.get("kl_estimator") == "k1":
        yield "As a loss, k1 has no gradient on average. Use k2 or k3, or put it in shaping.kl."
    elif "kl_estimator" in given and not given.get("kl"):
        yield "loss.kl_estimator does nothing without loss.kl. Set that too, or remove it."
    if "divisor" in given and given.get("aggregation") != "constant":
        yield "loss.divisor is for loss.aggregation=constant. Set that too, or remove it."
    if given.get("importance") == "off" and "importance_cap" in given:
        yield "loss.importance_cap does nothing with loss.importance=off. Remove one."
    if given.get("importance") == "off" and config.staleness:
        yield "staleness samples from older weights, which loss.importance=off would ignore."


def _of_memory(config: Config) -> Iterator[str]:
    if config.offload_activations and not config.recompute:
        yield "offload_activations moves what recompute keeps. Remove it, or recompute=false."
    for key, quantised in (("lora.bits", config.lora.bits), ("optim.bits", config.optim.bits == 8)):
        if quantised and config.mesh.in_use:
            yield f"{key} is for one device, since its blocks cannot be sharded. Remove it or mesh."
    if config.lora.bits and (config.sampler.engine != "builtin" or config.reference.gpus):
        yield (
            "With lora.bits, a server or a reference on its own GPUs would hold other weights than "
            "the learner. Remove it, or sampler.engine and reference.gpus."
        )


def _of_the_batch(config: Config) -> Iterator[str]:
    episodes = config.tasks_per_step * config.group_size
    if config.minibatches > episodes:
        yield f"minibatches={config.minibatches} is more than a step's {episodes} episodes."
    if (config.filter.no_signal or config.filter.keep < 1) and config.group_size < 2:
        yield "The filter goes by how a group's rewards differ. Set group_size to 2 or more."
    if config.critic.model and len(config.trained) > 1:
        yield (
            f"A critic values one policy, but policies.{config.trained[1]} is trained too. Use an "
            "algorithm without a critic, or freeze that with trainable=false."
        )
    for name, policy in config.policies.items():
        if policy.lr and not policy.trainable:
            yield f"policies.{name}.lr does nothing with trainable=false. Remove one."
    if config.critic.warmup >= config.steps and not config.data.passes:
        yield f"critic.warmup={config.critic.warmup} leaves the policy no step. Raise steps."
    if config.shaping.kl_target and episodes >= 5 * config.shaping.kl_horizon:
        yield "One step could take the KL coefficient below 0. Raise shaping.kl_horizon."


def _of_the_teacher(config: Config, own_loop: bool) -> Iterator[str]:
    loss, given = name_of("loss", config.loss.use), config.loss.model_extra or {}
    options = [key for key in given if key.startswith("distill") and loss in POLICY_LOSSES]
    if not config.teacher.in_use:
        if config.algorithm in WITH_TEACHER or options:
            what = f"loss.{options[0]}" if options else f"algorithm={config.algorithm}"
            yield f"{what} needs a teacher. Set teacher.model, or use algorithm=self_distill."
        return
    if loss in BUILT_IN["loss"] and not given.get("distill") and not own_loop:
        yield f"loss={loss} with no loss.distill makes no use of the teacher. Remove one."
    if given.get("distill_top_k") == 0 and given.get("distill_divergence", "reverse") != "reverse":
        yield "With loss.distill_top_k=0 the divergence is the reverse KL. Remove one of the two."
    if len(config.trained) > 1:
        yield f"A teacher teaches one policy. Set policies.{config.trained[1]}.trainable=false."


def _of_the_advantage(config: Config) -> Iterator[str]:
    advantage, shaping = name_of("advantage", config.advantage.use), config.shaping
    if advantage not in BUILT_IN["advantage"]:
        return
    if advantage == "none" and not config.teacher.in_use and config.algorithm not in WITH_TEACHER:
        yield "advantage=none leaves nothing to learn from without a teacher. Remove it."
    if advantage == "grpo" and PRESETS[config.algorithm].get("advantage") not in (None, "none"):
        yield f"advantage=grpo undoes algorithm={config.algorithm}. Remove one of the two."
    if advantage == "siblings" and (config.filter.no_signal or config.filter.keep < 1):
        yield "The filter compares episodes, and advantage=siblings does not. Remove the filter."
    if compares_episodes(config) and config.group_size < 2:
        yield (
            "group_size=1 leaves no other sample to compare with, so nothing would be learned. "
            "Set group_size to 2 or more, or use remax, reinforce++ or ppo."
        )
    for users, algorithm, key, present in (
        (("remax",), "remax", "sampling.baseline", config.sampling.baseline),
        (("gae", "step_gae"), "ppo", "critic.model", config.critic.model),
    ):
        if advantage in users and not present:
            yield f"advantage={advantage} needs {key}. Use algorithm={algorithm}, which sets it."
        if advantage not in users and present:
            yield f"advantage={advantage} makes no use of {key}, which algorithm={algorithm} sets."
    if shaping.normalise and advantage in _SCALE_FREE and not (shaping.kl or shaping.overlong):
        yield f"advantage={advantage} already undoes what shaping.normalise does. Remove that."
