"""Refuse settings that mean nothing together, and would otherwise be ignored in silence."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any

from callgrove.advantages.names import compares_episodes
from callgrove.cluster.placement import needs_workers
from callgrove.config import COMBINED, Config, long_form
from callgrove.config import keys as setting_names
from callgrove.config.files import RECIPES, read_settings
from callgrove.config.overrides import flatten
from callgrove.config.presets import PRESETS, WITH_TEACHER
from callgrove.config.retrieval import KEYWORDS
from callgrove.data.derivations import DERIVATIONS
from callgrove.envs import assistant
from callgrove.errors import InputError
from callgrove.runs.folder import RunFolder
from callgrove.runs.withholding import check_none_withheld
from callgrove.training.setup.environments import has_the_built_in_task
from callgrove.training.setup.functions import BUILT_IN, POLICY_LOSSES, name_of
from callgrove.training.setup.resolving import storable

Rule = tuple[tuple[str, ...], str]
"""Keys or whole sections, and the end of the sentence that refuses one."""

_DEFAULTS = flatten(storable(Config()))
_FOR_RL = (
    *("group_size", "minibatches", "staleness", "sampling.baseline", "data.passes"),
    *("advantage", "filter", "shaping", "critic", "teacher", "policies", "limits.logprob_gap"),
    "partial_rollouts",
)
_FOR_THE_ENDPOINT = ("limits.requests", "limits.request_bytes")
_FOR_SAMPLING = (
    *("rollout", "reward", "sampling", "sampler", "eval.samples", "eval.temperature"),
    *("cluster.rollout_workers", "cluster.rollout_gpus", *_FOR_THE_ENDPOINT),
    *("limits.rollout_seconds", "limits.reward_seconds", "limits.turns", "limits.unscored"),
    "limits.concurrent_episodes",
)
_FOR_A_RETRIEVER = (
    *("model", "algorithm", "loss", "optimizer", "parser", "steps", "tasks_per_step", "epochs"),
    *("seed", "date", "out", "device", "precision", "recompute", "eval.every", "eval.patience"),
    *("data.train", "data.weights", "data.eval", "data.held_out", "data.tools", "data.columns"),
    *("data.abstentions", "data.encoding", "data.skip_broken", "data.built_in"),
    *("retriever", "optim", "checkpoint", "log"),
)
"""All that `algorithm=retriever` uses."""
_FOR_OFFLINE = ("data.max_tokens", "data.truncate")
_DERIVING = tuple(f"data.{kind}" for kind in DERIVATIONS)
_FOR_CALLS = ("data.abstentions", "data.clarifications", *_DERIVING)
_FOR_FILES = ("data.columns", "data.encoding", "data.weights", *_FOR_CALLS)
_NOT_FOR_A_SERVICE = (
    *("sampling.baseline", "filter.rounds", "limits.unscored", "limits.unwinnable"),
    *("cluster.rollout_workers", "cluster.rollout_gpus"),
    *("partial_rollouts", "limits.concurrent_episodes", "guidance", "filter.solved"),
)
_FOR_TRAINING = (
    *(
        "epochs",
        "minibatches",
        "staleness",
        "filter",
        "shaping",
        "teacher",
        "log",
        "limits.logprob_gap",
    ),
    *("optimizer", "parallelize", "mesh", "reference", "sampler.transfer", "cluster.restarts"),
    *("recompute", "kept_tokens", "offload_activations", "micro_batch_tokens"),
)
_FOR_EPISODES = (
    *("rollout", "reward", "group_size", "seed", "retriever"),
    *("limits.rollout_seconds", "limits.reward_seconds", "limits.turns"),
)
_DEPENDS_ON = {
    **{f"critic.{key}": "critic.model" for key in ("lr", "warmup", "clip", "gpus")},
    **{f"lora.{key}": "lora.rank" for key in ("alpha", "targets", "bits")},
    "optim.floor": "optim.schedule",
    "filter.rounds": "filter.no_signal",
    "shaping.overlong_penalty": "shaping.overlong",
    "shaping.kl_estimator": "shaping.kl",
    "shaping.kl_target": "shaping.kl",
    "shaping.kl_horizon": "shaping.kl_target",
}
_FILLED_IN = ("kept_tokens", "sampling.cache_tokens", "data.held_out", "reward.use")
"""A run works these out, so its config.toml has them though nobody asked for them."""
_LOSSES = {"sft": ("nll",), "dpo": ("dpo", "ipo"), "reward_model": ("bradley_terry",)}
_LOSSES["retriever"] = ("contrastive",)
_RL_LOSSES = (*POLICY_LOSSES, "nll")
_SCALE_FREE = ("grpo", "reinforce++", "reinforce++_baseline")
_CLIPS = {"clip_low", "clip_high", "dual_clip", "cap"}
_log = logging.getLogger(__name__)


def check_combination(config: Config, *, own_loop: bool) -> None:
    check_none_withheld(storable(config))
    problems = [
        *_refusals(config, list(_rules(config, own_loop))),
        *_of_the_loss(config),
        *_of_memory(config),
    ]
    if config.eval.patience and not config.eval.every:
        problems.append("eval.patience counts evaluations during the run. Set eval.every too.")
    if not config.offline:
        problems += [*_of_the_batch(config), *_of_the_teacher(config, own_loop)]
        if not own_loop:  # The user's own loop need not use the configured advantage.
            problems += _of_the_advantage(config)
    _refuse(problems)


def check_service(config: Config, *, trains: bool, collects: bool) -> None:
    """Its clients bring the tasks, and say when an update is due."""
    rules: list[Rule] = [(_NOT_FOR_A_SERVICE, "means nothing to a server. Remove it.")]
    if config.optim.warmup < 1:
        rules.append((("optim.warmup",), "is a share, and a service has no last step. Give steps."))
    if not trains:
        rules.append((_FOR_TRAINING, "is for training. Add --train, or remove it."))
        rules += _of_the_hardware(config, own_loop=True)
    if not (trains or collects):
        rules.append((_FOR_EPISODES, "is for episodes. Add --train or --collect, or remove it."))
    _refuse(_refusals(config, rules))


def check_advantage(config: Config) -> None:
    _refuse(_of_the_advantage(config))


def check_vocabularies(config: Config) -> None:
    for role, model in (("critic", config.critic.model), ("teacher", config.teacher.model)):
        if not model:
            continue
        from callgrove.models.pretrained import load_tokenizer  # Imports torch.

        ours, theirs = (load_tokenizer(name).get_vocab() for name in (config.model, model))
        if not ours.items() <= theirs.items():
            raise InputError(
                f"The {role} reads the policy's ids, and {model} has another vocabulary than "
                f"{config.model}. Set {role}.model to a model with the policy's tokenizer."
            )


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
    present = _changed(config)
    is_adjustable = config.algorithm in (_DEFAULTS["algorithm"], *WITH_TEACHER)
    preset = {} if is_adjustable else PRESETS[config.algorithm]
    for key, value in flatten(long_form(preset)).items():
        if key not in present and value != _DEFAULTS.get(key):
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


def _changed(config: Config) -> dict[str, Any]:
    """The settings that differ from their defaults, by dotted name."""
    return {k: v for k, v in flatten(storable(config)).items() if v != _DEFAULTS.get(k)}


def _refusals(config: Config, rules: list[Rule]) -> Iterator[str]:
    for key, value in _asked_for(config).items():
        for names, reason in rules:
            if key in names or key.partition(".")[0] in names:
                yield f"{key.removesuffix('.use')}={value} {reason}"
                break


def _asked_for(config: Config) -> dict[str, Any]:
    """What the user wants to have an effect. A run that is resumed keeps whatever it has."""
    asked = _changed(config)
    if config.lora.model_fields_set & {"alpha", "rank"} == {"alpha"}:
        asked["lora.alpha"] = config.lora.alpha  # Even its default says that LoRA was meant.
    inherited: list[Mapping[str, Any]] = []
    if config.algorithm == _DEFAULTS["algorithm"]:
        inherited.append(flatten(PRESETS[config.algorithm]))
    if has_the_built_in_task(config):
        inherited.append(flatten(long_form(assistant.SETTINGS)))
    if config.out and (folder := RunFolder(config.out)).exists:
        inherited.append(flatten(folder.settings()))
    if _is_stored(config):
        inherited.append({key: asked.get(key) for key in _FILLED_IN})
        inherited.append({"retriever.model": KEYWORDS})  # Resuming an early run writes it.
    elif "to" in config.log.model_fields_set and not config.log.to:
        asked.pop("log.project", None)  # `log.to=[]` turns a config's logging off for one run.
    return {k: v for k, v in asked.items() if all(one.get(k) != v for one in inherited)}


def _rules(config: Config, own_loop: bool) -> Iterator[Rule]:
    yield from _of_the_retriever(config, own_loop)
    yield from _of_the_algorithm(config, own_loop)
    yield from _of_the_data(config)
    yield from _of_the_hardware(config, own_loop)
    present = _changed(config)
    for key, needed in _DEPENDS_ON.items():
        if needed not in present:
            yield (key,), _without(needed)
    if config.optim.lr:
        yield (
            ("optim.lr_factor",),
            "multiplies the default rate, which optim.lr replaces. Remove one.",
        )
    if "wandb" not in config.log.to:
        yield ("log.project",), _without("log.to=wandb")
    if "optimizer.use" in present:
        reason = "is for the built-in optimiser. Give yours its parameters as optimizer.NAME=VALUE."
        yield ("optim.bits", "optim.betas", "optim.weight_decay"), reason


def _of_the_algorithm(config: Config, own_loop: bool) -> Iterator[Rule]:
    to_it = f"means nothing to algorithm={config.algorithm}"
    yield (_FOR_RL if config.offline else _FOR_OFFLINE), f"{to_it}. Remove it."
    if config.algorithm == "reward_model":
        yield ("parser",), f"{to_it}, which writes no reply. Remove it."
    if config.on_pairs:
        yield (*_FOR_SAMPLING, *_FOR_CALLS, "guidance"), f"{to_it}. Remove it."
    elif config.offline and config.plays:
        yield _FOR_OFFLINE, f"{to_it} with a rollout, where sampling.max_tokens is the limit."
    elif config.offline:
        yield ("rollout",), f"{to_it} with guidance=false, which plays no rollout. Remove one."
        if not own_loop:
            yield ("limits.rollout_seconds",), f"{to_it}, which has no rollout. Remove it."
        if not config.samples:
            # The run keeps its reward and lengths for `callgrove eval`.
            unused = tuple(key for key in _FOR_SAMPLING if key not in ("reward", "sampling"))
            yield unused, f"{to_it} with eval.every=0, which samples nothing. Remove one."
    # A service has neither data nor evaluations, and its clients play as they like.
    plays_all = not own_loop and (config.data.train or config.eval.every != 0)
    if plays_all and name_of("rollout", config.rollout.use) == "single_turn":
        only = "does nothing with rollout=single_turn, which only asks the run's own model once."
        keys = ("limits.turns", *_FOR_THE_ENDPOINT)
        yield keys, f"{only} Name a rollout that uses it, or remove it."


def _of_the_retriever(config: Config, own_loop: bool) -> Iterator[Rule]:
    if config.trains_retriever:
        unused = [
            key
            for key in setting_names()
            if {key, key.partition(".")[0]}.isdisjoint(_FOR_A_RETRIEVER)
        ]
        yield tuple(unused), "means nothing to algorithm=retriever. Remove it."
        if config.retriever.model == KEYWORDS:
            yield ("retriever.model",), "has nothing to train. Name an embedding model."
        elif config.retriever.model != config.model:
            yield (
                ("retriever.model",),
                f"is not model={config.model}, which is trained. Remove one.",
            )
        return
    reason = "is for algorithm=retriever. The length of a rollout's list is rollout.k."
    yield ("retriever.k", "retriever.negatives"), reason
    rollout = name_of("rollout", config.rollout.use)
    may_shortlist = rollout in ("shortlist", "agent") or rollout not in BUILT_IN["rollout"]
    may_shortlist |= rollout == "tools" and bool(dict(config.rollout).get("k"))
    if not (may_shortlist or own_loop):
        yield ("retriever.model",), _without("a rollout that shortlists, such as rollout=shortlist")


def _of_the_data(config: Config) -> Iterator[Rule]:
    data = config.data
    if config.rollout.use == COMBINED["rollout"]:
        yield _DERIVING, "is not for a mix of rollouts. Derive the tasks with `data convert` first."
    if data.train:
        yield ("data.built_in",), "is for the built-in task, which data.train replaces. Remove one."
    if data.eval:
        yield ("data.held_out",), "does nothing, since data.eval names those tasks. Remove one."
    elif has_the_built_in_task(config):
        keys = (*_FOR_FILES, "data.system", "data.skip_broken", "limits.unwinnable")
        yield keys, _without("data.train")
    elif not data.train and config.rollout.use != COMBINED["rollout"]:
        yield _FOR_FILES, _without("data.train")


def _of_the_hardware(config: Config, own_loop: bool) -> Iterator[Rule]:
    if not config.cluster.on_ray:
        yield ("cluster.wait_seconds",), _without("cluster.address or cluster.nodes")
    if not config.mesh.in_use:
        yield ("parallelize",), _without("a mesh, such as mesh.shard=2")
    if not config.staleness:
        reason = (
            "lets episodes go on while the learner works. A sampler that sleeps on the learner's "
            "GPUs cannot do that, nor one that shares its weights in one process. Set staleness=2, "
            "which bounds how long a group is carried, and on GPUs set sampler.gpus too."
        )
        yield ("partial_rollouts",), reason
    if not needs_workers(config):
        reason = "is for workers, and this run is one process. Remove it."
        yield ("sampler.transfer",), reason
        if not _is_a_recipes(config, "limits.worker_seconds"):
            yield ("limits.worker_seconds",), reason
    if config.sampler.engine != "builtin" and not _is_a_recipes(config, "sampling.cache_tokens"):
        reason = "is for the built-in sampler. Remove it; a server has sampler.memory_fraction."
        yield ("sampling.cache_tokens",), reason
    keeps = config.tree and config.recompute and not config.offload_activations
    if config.kept_tokens and (config.mesh.in_use or not keeps):
        others = "a mesh, offload_activations, recompute=false or tree=false"
        yield ("kept_tokens",), f"does nothing with {others}. Remove it."
    loss = name_of("loss", config.loss.use)
    may_refer = own_loop or loss not in BUILT_IN["loss"] or config.algorithm == "dpo"
    may_refer = may_refer or config.teacher.in_use
    if not (may_refer or config.shaping.kl or (config.loss.model_extra or {}).get("kl")):
        yield ("reference.gpus",), _without("loss.kl, shaping.kl or a teacher")


def _is_stored(config: Config) -> bool:
    """A run's config.toml spells out every section, as no person does."""
    return {"mesh", "sampler", "reference", "cluster", "limits", "log"} <= config.model_fields_set


def _is_a_recipes(config: Config, key: str) -> bool:
    """A recipe sizes this for its own hardware, and must still run on other hardware."""
    recipes = (Config(**read_settings(name)) for name in RECIPES)
    value_in = attrgetter("rollout.use", key)
    return value_in(config) in map(value_in, recipes)


def _without(needed: str) -> str:
    return f"does nothing without {needed}. Set that too, or remove it."
