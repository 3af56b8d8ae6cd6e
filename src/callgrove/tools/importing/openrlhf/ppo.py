"""OpenRLHF's PPO trainer: its algorithm, reward, batches and hardware."""

import fnmatch

from callgrove.tools.importing import common as shared
from callgrove.tools.importing.openrlhf import common
from callgrove.tools.importing.sources import Launch
from callgrove.tools.importing.translation import Translation

_ALGORITHMS = {
    "gae": "ppo",
    "reinforce": "reinforce++",
    "reinforce_baseline": "reinforce++_baseline",
    "group_norm": "grpo",
    "dr_grpo": "grpo",  # Its estimator alone, and not the preset's aggregation.
    "rloo": "rloo",
}
_WITHOUT_STD = {
    "ppo": "advantage.whiten=false does not, but it does not subtract the step's mean either.",
    "reinforce++": "To subtract the step's mean alone, write an `advantage`.",
    "reinforce++_baseline": "advantage=dr_grpo does not, but it subtracts only the group's mean.",
}
"""The only algorithms whose advantages OpenRLHF whitens, with advice for no_std_norm."""
_OPTIMISER_DEFAULTS = {
    "optim": "adam",
    "adam.betas": (0.9, 0.95),
    "adam.eps": 1e-8,
    "adam.weight_decay": 0.0,
    "lr_scheduler": "cosine_with_min_lr",
    "lr_warmup_ratio": 0.03,
    "min_lr_ratio": 0.1,
    "max_norm": 1.0,
}
_NEVER = 1e9
"""A dual clip so large that no ratio reaches it."""
_GPUS_PER_NODE = 8


def translate(t: Translation, launch: Launch) -> None:
    common.model(t, "actor")
    common.data(t, "data.prompt_dataset", "data.prompt_split", "data.prompt_probs")
    t.copy("data.input_key", "data.columns.prompt", "input")
    t.copy("data.label_key", "data.columns.answer")
    if t.count("data.max_images_per_prompt", 0) and not t.flag("actor.freeze_visual_encoder"):
        t.refuse(shared.FROZEN_ENCODER, "actor.freeze_visual_encoder")
    t.copy_column("data.image_key", "images", "images")
    _advantage(t)
    _loss(t)
    _kl(t)
    _correction(t)
    _reward(t)
    _batches(t)
    _sampling(t)
    common.optimiser(t, "actor.", 1e-6)
    common.records(t)
    _hardware(t)


def _advantage(t: Translation) -> None:
    name, gamma, lam = (f"algo.advantage.{key}" for key in ("estimator", "gamma", "lambd"))
    if not (algorithm := _ALGORITHMS.get(t.text(name, "gae"))):
        t.put({"algorithm": "grpo"}, name)
        return t.refuse("This estimator is not known, and grpo stands in.", name)
    advantage = {"advantage.use": "dr_grpo"} if t.text(name) == "dr_grpo" else {}
    t.put({"algorithm": algorithm, **advantage}, name)
    if algorithm in ("ppo", "reinforce++"):
        t.copy(gamma, "advantage.gamma", 1.0)
    if algorithm == "ppo":
        t.copy(lam, "advantage.lam", 1.0)
        _critic(t)
    if algorithm in _WITHOUT_STD and t.flag(no_std := "algo.advantage.no_std_norm"):
        t.refuse(f"Whitening always divides by the deviation. {_WITHOUT_STD[algorithm]}", no_std)
    t.ignore(f"It changes nothing of {algorithm}.", gamma, lam, "algo.advantage.no_std_norm")
    if algorithm != "ppo":
        unused = (key for key in t.given if key.startswith("critic.") and "num_" not in key)
        t.ignore("There is no critic.", *unused)


def _critic(t: Translation) -> None:
    name, reward_models = "critic.model_name_or_path", t.text("reward.model_name_or_path")
    reward_model = "" if t.value("reward.remote_url") else reward_models.split(",")[0]
    if model := t.text(name, reward_model):
        note = "It starts as the reward model." if model == reward_model else ""
        t.put({"critic.model": model}, name, note=note)
    t.copy("critic.adam.lr", "critic.lr", 9e-6)
    t.copy("critic.value_clip", "critic.clip", 0.5)
    t.put({"critic.warmup": max(0, t.count("critic.freezing_steps", 0))}, "critic.freezing_steps")
    for key, default in _OPTIMISER_DEFAULTS.items():
        t.require_same(f"critic.{key}", f"actor.{key}", default, "The critic has the policy's.")


def _loss(t: Translation) -> None:
    is_gspo = t.text("actor.policy_loss_type") == "gspo"
    t.put({"loss.use": "gspo" if is_gspo else "clipped"}, "actor.policy_loss_type")
    clips = "actor.eps_clip_low_high", "actor.eps_clip"
    both = t.number(clips[1], 0.2)
    low, high = t.numbers(clips[0], (both, both))
    if is_gspo or {low, high} != {0.2}:
        t.put({"loss.clip_low": low, "loss.clip_high": high}, *clips)
    t.ignore("The clip is 0.2 on each side, as here.", *clips)
    episodes = t.size("rollout.batch_size", 1024) * t.size("rollout.n_samples_per_prompt", 1)
    # With one update for a batch, no clip ever acts.
    several = episodes >= 2 * t.size("train.batch_size", 128) or t.size("train.max_epochs", 1) > 1
    if several and not is_gspo:
        t.copy("actor.dual_clip", "loss.dual_clip", _NEVER, note="OpenRLHF has none unless asked.")
    t.ignore("It would never act.", "actor.dual_clip")
    t.copy("actor.entropy_coef", "loss.entropy", 0.0)


def _kl(t: Translation) -> None:
    start, kind, in_loss = (f"algo.kl.{key}" for key in ("init_coef", "estimator", "use_loss"))
    coefficient = t.number(start, 0.01)
    estimator = "k3" if t.flag("use_kl_estimator_k3") else t.text(kind, "k1")
    if coefficient and t.flag(in_loss):
        t.put({"loss.kl": coefficient}, start, in_loss)
        if estimator == "k1":
            t.refuse("As a loss, k1 has no gradient on average. k3 stands in.", kind)
        else:
            t.put({"loss.kl_estimator": estimator}, kind, "use_kl_estimator_k3")
        if t.value("algo.kl.target"):
            t.refuse("Only shaping.kl adapts.", "algo.kl.target")
    elif coefficient:
        note = "Here it is charged before groups are compared."
        t.put({"shaping.kl": coefficient}, start, note=note)
        t.put({"shaping.kl_estimator": estimator}, kind, "use_kl_estimator_k3")
        if target := t.number("algo.kl.target", 0):
            t.put({"shaping.kl_target": target}, "algo.kl.target")
            t.copy("algo.kl.horizon", "shaping.kl_horizon", 10000)
    t.ignore("It changes nothing here.", "use_kl_estimator_k3", "algo.kl.*")


def _correction(t: Translation) -> None:
    names = [f"algo.advantage.is_correction_{key}" for key in ("enable", "type", "threshold")]
    if t.flag(names[0]):
        kind = {"tis": "token", "icepop": "token_mask"}.get(t.text(names[1], "tis"))
        _, cap = t.numbers(names[2], (0.5, 5))
        settings = {"loss.importance": kind or "token", "loss.importance_cap": cap}
        t.put(settings, *names, note="Only the upper bound is kept.")
        if not kind:
            t.refuse("No mask goes by a geometric mean. Each token's weight is capped.", names[1])
    elif t.flag("train.async_enable") and not t.here:
        note = "Asynchronous training always corrects for the sampler."
        t.put({"loss.importance": "token"}, *names, note=note)
    else:
        note = "OpenRLHF does not correct for the sampler unless asked."
        t.put({"loss.importance": "off"}, *names, note=note)


def _reward(t: Translation) -> None:
    function, model = "reward.remote_url", "reward.model_name_or_path"
    scale = "reward.normalize_enable"
    source = function if t.value(function) else model
    if len(rewards := [name for name in t.text(source).split(",") if name]) > 1:
        t.put({"reward.use": "sum", "reward.of": rewards}, source)
        if source == model and t.flag(scale):
            t.refuse("Give each component of reward.of its own normalise=true.", scale)
    elif rewards:
        t.put({"reward.use": rewards[0]}, source)
        if source == model and t.flag(scale):
            t.put({"reward.normalise": True}, scale)
    t.ignore("It is for a single reward model, as the reward.", scale, model)
    for name in fnmatch.filter(t.given, "*stop_properly_penalty_coef"):  # Here 0 is not off.
        t.require(name, 1, "Scale or replace the reward of a cut-off reply in your own `reward`.")
    note = "Write the agent's reset and step as an environment for cg.use_env, and set `rollout`."
    if t.value("train.agent_func_path"):
        t.refuse(note, "train.agent_func_path")


def _batches(t: Translation) -> None:
    prompts = t.copy_size("rollout.batch_size", "tasks_per_step", 1024)
    samples = t.copy_size("rollout.n_samples_per_prompt", "group_size", 1)
    each = t.size("train.batch_size", 128)
    note = f"OpenRLHF counts it in episodes: {prompts} x {samples} / {each}."
    t.put({"minibatches": max(1, prompts * samples // each)}, "train.batch_size", note=note)
    if each > prompts * samples:
        t.refuse("An update cannot span several batches. Raise tasks_per_step.", "train.batch_size")
    t.copy("train.max_epochs", "epochs", 1)
    t.copy("train.num_episodes", "data.passes", 1)
    if t.flag(switch := "train.dynamic_batch_enable"):
        t.copy_size("train.max_tokens_per_gpu", "micro_batch_tokens", 16192, switch)
    switch, bounds = "algo.dynamic_filtering_enable", "algo.dynamic_filtering_range"
    if t.flag(switch):
        note = "It keeps the groups whose rewards differ, which for rewards of 0 or 1 is the same."
        t.put({"filter.no_signal": True}, switch, bounds, note=note)
        if t.numbers(bounds, (0, 1)) != (0, 1):
            t.refuse("Groups are kept when their rewards differ, whatever their mean.", bounds)
    t.ignore("No group is filtered.", bounds)


def _sampling(t: Translation) -> None:
    whole, reply, prompt = "data.max_len", "rollout.max_new_tokens", "prompt_max_len"
    note = shared.LONG_PROMPTS
    if t.value(prompt):  # Older versions limit the prompt and the reply separately.
        limit = t.size(reply, 1024)
        t.copy_size(prompt, "sampling.max_prompt_tokens", 1024, whole, note=note)
    elif (limit := t.count(reply, 0)) and limit < t.size(whole, 2048):
        t.put({"sampling.max_prompt_tokens": t.size(whole, 2048) - limit}, whole, note=note)
    if limit:
        t.put({"sampling.max_tokens": limit}, reply)
        t.ignore("It leaves no room for a prompt.", whole)
    else:
        note = "OpenRLHF counts the prompt in it, and callgrove the reply alone."
        limit = t.copy_size(whole, "sampling.max_tokens", 2048, note=note)
    t.copy("rollout.temperature", "sampling.temperature", 1.0)
    t.require("rollout.top_p", 1, shared.NO_TOP_P)
    penalty, samples = "reward.overlong_penalty_factor", "eval.n_samples_per_prompt"
    if buffer := t.number("reward.overlong_buffer_len", 0):
        t.put({"shaping.overlong": min(1, buffer / limit)}, "reward.overlong_buffer_len")
        t.copy(penalty, "shaping.overlong_penalty", 1.0)
    if t.value("eval.dataset"):
        t.copy("eval.temperature", "eval.temperature", 0.6)
        if t.number("eval.temperature", 0.6):
            t.copy(samples, "eval.samples", 4)
    t.ignore("It would change nothing.", penalty, "eval.temperature", samples)


def _hardware(t: Translation) -> None:
    roles = "actor", "ref", "critic", "reward"
    names = {role: (f"{role}.num_gpus_per_node", f"{role}.num_nodes") for role in roles}
    gpus = {role: t.size(each, 8) * t.size(nodes, 1) for role, (each, nodes) in names.items()}
    common.mesh(t, total := gpus["actor"], *names["actor"])
    together = t.flag("train.colocate_all")
    if not together and shared.uses_reference(t) and not t.flag("train.colocate_actor_ref"):
        t.put({"reference.gpus": gpus["ref"]}, *names["ref"])
        total += gpus["ref"]
    if not together and t.settings.get("algorithm") == "ppo":
        t.put({"critic.gpus": gpus["critic"]}, *names["critic"])
        total += gpus["critic"]
    with_critic = "critic.gpus" in t.settings and t.flag("train.colocate_critic_reward")
    is_shared = together or with_critic
    if t.value("reward.model_name_or_path") and not (is_shared or t.value("reward.remote_url")):
        workers = {"cluster.rollout_workers": gpus["reward"], "cluster.rollout_gpus": True}
        t.put(workers, *names["reward"])
        total += gpus["reward"]
    others = [name for role in roles[1:] for name in names[role]]
    t.ignore("That model has no GPUs of its own, or is not needed.", *others)
    total += _samplers(t, gpus["actor"], together)
    each = t.size(names["actor"][0], 8) if t.size(names["actor"][1], 1) > 1 else _GPUS_PER_NODE
    note = f"All roles take {total} GPUs."
    shared.cluster(t, -(-total // each), each, *names["actor"], note=note)


def _samplers(t: Translation, learners: int, together: bool) -> int:
    """Translate vLLM's settings, and return how many GPUs the samplers have to themselves."""
    engines, tensor = t.count("vllm.num_engines", 0), t.size("vllm.tensor_parallel_size", 1)
    if is_async := t.flag("train.async_enable"):
        staleness = t.size("train.async_queue_size", 1)
        t.put({"staleness": staleness}, "train.async_enable", "train.async_queue_size")
    t.ignore("Training is not asynchronous.", "train.async_queue_size")
    if not engines:
        t.ignore("With no engine, the built-in sampler is used.", "vllm.*")
        return 0
    own = 0 if together and not is_async and engines * tensor <= learners else engines * tensor
    place = {"sampler.gpus": own} if own else {"sampler.replicas": engines}
    t.put({"sampler.engine": "vllm", **place}, "vllm.num_engines", "train.colocate_all")
    t.copy("vllm.tensor_parallel_size", "sampler.tensor", 1)
    t.copy("vllm.gpu_memory_utilization", "sampler.memory_fraction", 0.95 if own else 0.5)
    return own
