"""Find the settings that a run would make no use of, each with the reason."""

from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any

from callgrove.cluster.placement import needs_workers
from callgrove.config import COMBINED, Config, long_form
from callgrove.config import keys as setting_names
from callgrove.config.files import RECIPES, read_settings
from callgrove.config.overrides import flatten
from callgrove.config.presets import PRESETS
from callgrove.config.retrieval import KEYWORDS
from callgrove.data.derivations import DERIVATIONS
from callgrove.envs import assistant
from callgrove.runs.folder import RunFolder
from callgrove.training.setup.environments import has_the_built_in_task
from callgrove.training.setup.functions import BUILT_IN, name_of
from callgrove.training.setup.resolving import storable

Rule = tuple[tuple[str, ...], str]
"""Keys or whole sections, and the end of the sentence that refuses one."""

DEFAULTS = flatten(storable(Config()))
_FOR_RL = (
    *("group_size", "minibatches", "staleness", "sampling.baseline", "data.passes"),
    *("advantage", "filter", "shaping", "critic", "teacher", "policies", "limits.logprob_gap"),
    *("partial_rollouts", "warm_start", "replay_routing"),
)
_FOR_THE_ENDPOINT = ("limits.requests", "limits.request_bytes")
_FOR_SAMPLING = (
    *("rollout", "reward", "sampling", "sampler", "eval.samples", "eval.temperature"),
    *("cluster.rollout_workers", "cluster.rollout_gpus", *_FOR_THE_ENDPOINT),
    *("limits.rollout_seconds", "limits.reward_seconds", "limits.turns", "limits.unscored"),
    "limits.concurrent_episodes",
)
_SCREENING = ("data.grounded", "data.exclude")
_FOR_A_RETRIEVER = (
    *("model", "algorithm", "loss", "optimizer", "parser", "steps", "tasks_per_step", "epochs"),
    *("seed", "date", "out", "device", "precision", "recompute", "eval.every", "eval.patience"),
    *("eval.metric", "eval.goal"),
    *("data.train", "data.weights", "data.eval", "data.held_out", "data.tools", "data.columns"),
    *("data.abstentions", "data.encoding", "data.skip_broken", "data.built_in"),
    *_SCREENING,
    *("retriever", "optim", "checkpoint", "log"),
)
"""All that `algorithm=retriever` uses."""
_FOR_OFFLINE = ("data.max_tokens", "data.truncate")
_DERIVING = tuple(f"data.{kind}" for kind in DERIVATIONS)
_FOR_CALLS = ("data.abstentions", "data.clarifications", "data.unrelated", *_DERIVING)
_FOR_FILES = ("data.columns", "data.encoding", "data.weights", *_FOR_CALLS)
_NOT_FOR_A_SERVICE = (
    *("sampling.baseline", "filter.rounds", "limits.unscored", "limits.unwinnable"),
    *("cluster.rollout_workers", "cluster.rollout_gpus"),
    *("partial_rollouts", "limits.concurrent_episodes", "guidance", "filter.solved"),
    *("warm_start", "optim.weak_model_factor"),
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
_FILLED_IN = ("kept_tokens", "sampling.cache_tokens", "data.held_out", "reward.use", "warm_start")
"""A run works these out, so its config.toml has them though nobody asked for them."""


def unused(config: Config, own_loop: bool) -> Iterator[str]:
    return _refusals(config, list(_rules(config, own_loop)))


def allows_warm_start(config: Config) -> bool:
    """Batches that were sampled ahead would go stale, and the others learn from samples alone."""
    others = config.critic.model or config.teacher.in_use or len(config.trained) > 1
    return config.guidance and not (config.staleness or others)


def unused_by_a_service(config: Config, *, trains: bool, collects: bool) -> Iterator[str]:
    rules: list[Rule] = [(_NOT_FOR_A_SERVICE, "means nothing to a server. Remove it.")]
    if config.optim.warmup < 1:
        rules.append((("optim.warmup",), "is a share, and a service has no last step. Give steps."))
    if not trains:
        rules.append((_FOR_TRAINING, "is for training. Add --train, or remove it."))
        rules += _of_the_hardware(config, own_loop=True)
    if not (trains or collects):
        rules.append((_FOR_EPISODES, "is for episodes. Add --train or --collect, or remove it."))
    return _refusals(config, rules)


def changed(config: Config) -> dict[str, Any]:
    """The settings that differ from their defaults, by dotted name."""
    return {k: v for k, v in flatten(storable(config)).items() if v != DEFAULTS.get(k)}


def _refusals(config: Config, rules: list[Rule]) -> Iterator[str]:
    for key, value in _asked_for(config).items():
        for names, reason in rules:
            if key in names or key.partition(".")[0] in names:
                yield f"{key.removesuffix('.use')}={value} {reason}"
                break


def _asked_for(config: Config) -> dict[str, Any]:
    """What the user wants to have an effect. A run that is resumed keeps whatever it has."""
    asked = changed(config)
    if config.lora.model_fields_set & {"alpha", "rank"} == {"alpha"}:
        asked["lora.alpha"] = config.lora.alpha  # Even its default says that LoRA was meant.
    inherited: list[Mapping[str, Any]] = []
    if config.algorithm == DEFAULTS["algorithm"]:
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
    present = changed(config)
    for key, needed in _DEPENDS_ON.items():
        if needed not in present:
            yield (key,), _without(needed)
    if config.offline or not config.guidance:
        yield ("optim.weak_model_factor",), "needs an RL algorithm with guidance=true. Remove it."
    if "wandb" not in config.log.to:
        yield ("log.project",), _without("log.to=wandb")
    if "optimizer.use" in present:
        reason = "is for the built-in optimiser. Give yours its parameters as optimizer.NAME=VALUE."
        yield ("optim.bits", "optim.betas", "optim.weight_decay"), reason


def _of_the_algorithm(config: Config, own_loop: bool) -> Iterator[Rule]:
    to_it = f"means nothing to algorithm={config.algorithm}"
    yield (_FOR_RL if config.offline else _FOR_OFFLINE), f"{to_it}. Remove it."
    if not allows_warm_start(config):
        others = "staleness, a critic, a teacher or a second trained policy"
        yield ("warm_start",), f"needs guidance=true, and does not go with {others}. Remove it."
    if config.algorithm == "reward_model":
        yield ("parser", "eval.sets"), f"{to_it}, which writes no reply. Remove it."
    if config.on_pairs:
        idle = ("rollout",) if config.samples else _FOR_SAMPLING  # It samples for `eval.sets`.
        yield (*idle, *_FOR_CALLS, "guidance"), f"{to_it}. Remove it."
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
    has_tasks = config.data.train or config.eval.every != 0
    if has_tasks:
        yield ("checkpoint.keep_episodes",), "is for `callgrove serve --train`. Remove it."
    if has_tasks and not own_loop and name_of("rollout", config.rollout.use) == "single_turn":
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
    else:
        yield (*_SCREENING, "data.unrelated"), _without("data.train")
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
