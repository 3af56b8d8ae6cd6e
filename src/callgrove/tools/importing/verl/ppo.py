"""verl's PPO trainer: its algorithm, model, batches, reward and hardware."""

import fnmatch

from callgrove.tools.importing.common import FROZEN_ENCODER, LONG_PROMPTS, NO_TOP_P, uses_reference
from callgrove.tools.importing.sources import Launch
from callgrove.tools.importing.translation import Translation
from callgrove.tools.importing.verl import common
from callgrove.tools.importing.verl.hydra import CONFIG_NAME

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
_MODEL, _REFERENCE = "actor_rollout_ref.model", "actor_rollout_ref.ref"
_ALGORITHMS = {
    "gae": "ppo",
    "reinforce_plus_plus": "reinforce++",
    "reinforce_plus_plus_baseline": "reinforce++_baseline",
    **{name: name for name in ("grpo", "rloo", "remax", "opo")},
    **{f"{name}_vectorized": name for name in ("grpo", "rloo")},
}
_LOSSES = {"vanilla": "clipped", "gspo": "gspo", "cispo": "cispo"}
_AGGREGATIONS = {
    "token-mean": "token_mean",
    "seq-mean-token-mean": "sequence_mean",
    "seq-mean-token-sum": "sequence_sum",
    "seq-mean-token-sum-norm": "constant",
}
_ESTIMATORS = {"kl": "k1", "mse": "k2", "low_var_kl": "k3", "k1": "k1", "k2": "k2", "k3": "k3"}
_SHARED_WITH_THE_CRITIC = {
    "ppo_epochs": 1,
    "ppo_mini_batch_size": 256,
    "loss_agg_mode": "token-mean",
    "grad_clip": 1.0,
    "optim.clip_grad": 1.0,
    "optim.optimizer": "AdamW",
    "optim.betas": (0.9, 0.999),
    "optim.weight_decay": 0.01,
    "optim.lr_scheduler_type": "constant",
    "optim.lr_decay_style": "constant",
    "optim.warmup_style": "constant",
    "optim.min_lr_ratio": 0.0,
    "optim.min_lr": 0.0,
}
"""The settings in which the critic cannot differ from the actor, with the actor's defaults."""


def translate(t: Translation, launch: Launch) -> None:
    t.copy(model := f"{_MODEL}.path", "model")
    common.files(t)
    _advantage(t)
    _loss(t)
    _kl_in_loss(t)
    _kl_in_reward(t)
    _correction(t)
    _reward(t)
    _batches(t)
    _sampling(t)
    _turns(t)
    common.length(t, "data.passes", 30)
    common.optimiser(t, f"{ACTOR}.optim", 1e-6)
    clips = f"{ACTOR}.grad_clip", f"{ACTOR}.optim.clip_grad"
    t.put({"optim.max_grad_norm": t.number(clips[0], t.number(clips[1], 1))}, *clips)
    common.model(t, _MODEL)
    t.copy(f"{_MODEL}.custom_chat_template", "chat.template")
    t.copy("data.seed", "seed")
    if uses_reference(t):
        t.require_same(f"{_REFERENCE}.model.path", model, "", "The reference is `model`.")
    common.records(t)
    _hardware(t)


def _advantage(t: Translation) -> None:
    name, by_std = "algorithm.adv_estimator", "algorithm.norm_adv_by_std_in_grpo"
    if not (algorithm := _ALGORITHMS.get(t.text(name, "gae"))):
        note = "callgrove has no such estimator, and grpo stands in. Write it as an `advantage`."
        t.put({"algorithm": "grpo"}, name)
        return t.refuse(note, name)
    t.put({"algorithm": algorithm}, name)
    if algorithm == "grpo" and not t.flag(by_std, True):
        t.put({"advantage.use": "dr_grpo"}, by_std)
    for key in {"ppo": ("gamma", "lam"), "reinforce++": ("gamma",)}.get(algorithm, ()):
        t.copy(f"algorithm.{key}", f"advantage.{key}", 1.0)
    t.ignore(f"It changes nothing of {algorithm}.", by_std, "algorithm.gamma", "algorithm.lam")
    if algorithm == "ppo":
        _critic(t)
    else:
        t.ignore("There is no critic.", "trainer.critic_warmup", "critic.*")


def _critic(t: Translation) -> None:
    t.require("critic.enable", True, "GAE always has a critic.")
    t.copy("critic.model.path", "critic.model")
    t.copy("critic.optim.lr", "critic.lr", 1e-5)
    t.copy("critic.cliprange_value", "critic.clip", 0.5)
    t.copy("trainer.critic_warmup", "critic.warmup", 0)
    for key in ("lr_warmup_steps", "lr_warmup_steps_ratio"):
        own, policy = (max(0, t.number(f"{at}.optim.{key}", 0)) for at in ("critic", ACTOR))
        if own != policy:
            t.refuse("The critic has the policy's warm-up.", f"critic.optim.{key}")
    for key, default in _SHARED_WITH_THE_CRITIC.items():
        t.require_same(f"critic.{key}", f"{ACTOR}.{key}", default, "The critic has the policy's.")


def _loss(t: Translation) -> None:
    mode, both = f"{ACTOR}.policy_loss.loss_mode", f"{ACTOR}.clip_ratio"
    if not (loss := _LOSSES.get(t.text(mode, "vanilla"))):
        t.refuse("callgrove has no such loss, and PPO's stands in. Write it as a `loss`.", mode)
    t.put({"loss.use": loss or "clipped"}, mode)
    # verl's defaults for the two sides come before clip_ratio, which counts only if they are null.
    sides = f"{both}_low", f"{both}_high"
    low, high = (t.number(side, t.number(both, 0.2)) if side in t.given else 0.2 for side in sides)
    if loss == "cispo":
        t.put({"loss.cap": 1 + high}, *reversed(sides), note="There is no floor.")
    elif {low, high} != {0.2} or loss == "gspo":
        t.put({"loss.clip_low": low}, sides[0])
        t.put({"loss.clip_high": high}, sides[1])
    t.ignore("The clip is 0.2 on each side, as here.", *sides)
    t.ignore("verl reads clip_ratio_low and clip_ratio_high in its place.", both)
    if loss in ("clipped", None) and t.number(f"{both}_c", 3) != 3:
        t.copy(f"{both}_c", "loss.dual_clip", 3.0)
    t.ignore("It is callgrove's default, or this loss has no dual clip.", f"{both}_c")
    name = f"{ACTOR}.loss_agg_mode"
    if loss == "gspo":
        t.ignore("GSPO takes the mean of sequences, on both sides.", name)
    elif (aggregation := _AGGREGATIONS.get(t.text(name, "token-mean"))) == "constant":
        note = "callgrove also divides by the number of episodes."
        t.put({"loss.aggregation": aggregation}, name, note=note)
        t.copy(f"{ACTOR}.loss_scale_factor", "loss.divisor")
    elif aggregation:
        t.put({"loss.aggregation": aggregation}, name)
    t.copy(f"{ACTOR}.entropy_coeff", "loss.entropy", 0.0)


def _kl_in_loss(t: Translation) -> None:
    switch = f"{ACTOR}.use_kl_loss"
    coefficient, kind = f"{ACTOR}.kl_loss_coef", f"{ACTOR}.kl_loss_type"
    if not t.flag(switch) or not t.number(coefficient, 0.001):
        return t.ignore("There is no KL term in the loss.", switch, coefficient, kind)
    t.copy(coefficient, "loss.kl", 0.001, switch)
    if (estimator := _ESTIMATORS.get(t.text(kind, "low_var_kl"))) in ("k2", "k3"):
        t.put({"loss.kl_estimator": estimator}, kind)
    else:
        t.refuse("A KL loss is k2 or k3, since k1 has no gradient on average. k3 stands in.", kind)


def _kl_in_reward(t: Translation) -> None:
    switch, kind, at = "algorithm.use_kl_in_reward", "algorithm.kl_penalty", "algorithm.kl_ctrl"
    if t.flag(switch) and (coefficient := t.number(f"{at}.kl_coef", 0.001)):
        t.put({"shaping.kl": coefficient}, f"{at}.kl_coef", switch)
        estimator = _ESTIMATORS.get(t.text(kind, "kl"))
        note = "shaping.kl_estimator is k1, k2 or k3. k1 stands in."
        t.put_or_refuse("shaping.kl_estimator", estimator, kind, refusal=note)
        if t.text(f"{at}.type") == "adaptive":
            t.copy(f"{at}.target_kl", "shaping.kl_target", 0.1, f"{at}.type")
            t.copy(f"{at}.horizon", "shaping.kl_horizon", 10000)
        t.ignore("The coefficient is fixed.", f"{at}.type", f"{at}.target_kl", f"{at}.horizon")
    t.ignore("There is no KL term in the reward.", switch, kind, f"{at}*")


def _correction(t: Translation) -> None:
    level, cap = (f"algorithm.rollout_correction.rollout_is{end}" for end in ("", "_threshold"))
    if (kind := t.text(level)) in ("token", "sequence"):
        t.put({"loss.importance": kind, "loss.importance_cap": t.number(cap, 2)}, level, cap)
    else:
        note = "verl does not correct for the sampler unless asked."
        t.put({"loss.importance": "off"}, level, cap, note=note)


def _reward(t: Translation) -> None:
    path, name = "custom_reward_function.path", "custom_reward_function.name"
    if t.flag("reward_model.enable"):
        model = "reward_model.model.path"
        t.put({"reward.use": t.text(model)}, "reward_model.enable", model)
        t.ignore("The reward model is loaded whole.", "reward_model.*")
        if t.value(path):
            t.refuse("To add it to the reward model, write reward=[MODEL,FILE.py].", path, name)
    elif t.value(path):
        use = f"{t.text(path)}:{t.text(name, 'compute_score')}"
        t.put({"reward.use": use}, path, name, note="It runs unchanged.")
        t.copy_keywords("custom_reward_function.reward_kwargs", "reward")
    else:
        note = "GSM8K or MATH rows get their own reward. For others, or for a mix, set `reward`."
        t.put({}, path, name, note=note)
        t.hints.append(note)
    t.ignore("No reward model is used.", "reward_model.enable", "reward_model.model.*")
    switches = fnmatch.filter(t.given, "*overlong_buffer*.enable")
    buffer = switches[0].removesuffix(".enable") if switches else ""
    if buffer and t.flag(f"{buffer}.enable"):
        share = min(1, t.number(f"{buffer}.len", 0) / t.size("data.max_response_length", 512))
        t.put({"shaping.overlong": share}, f"{buffer}.len", f"{buffer}.enable")
        t.copy(f"{buffer}.penalty_factor", "shaping.overlong_penalty", 1.0)
    t.ignore("It is off, or only for logging.", "*overlong_buffer*")


def _batches(t: Translation) -> None:
    whole, part = "data.train_batch_size", f"{ACTOR}.ppo_mini_batch_size"
    prompts = t.copy_size(whole, "tasks_per_step", 1024)
    t.copy(f"{ROLLOUT}.n", "group_size", 1)
    each = t.size(part, 256)
    note = f"verl counts it in prompts: {prompts} / {each}."
    t.put({"minibatches": -(-prompts // each)}, part, note=note)
    t.copy(f"{ACTOR}.ppo_epochs", "epochs", 1)
    if t.flag(switch := f"{ACTOR}.use_dynamic_bsz"):
        t.copy_size(f"{ACTOR}.ppo_max_token_len_per_gpu", "micro_batch_tokens", 16384, switch)
    t.require("data.shuffle", True, "Tasks are always shuffled, by `seed`.")
    at = "algorithm.filter_groups"
    if t.flag(switch := f"{at}.enable"):
        t.put({"filter.no_signal": True}, switch, f"{at}.metric", note="It goes by the reward.")
        if (rounds := t.count(f"{at}.max_num_gen_batches", 0)) > 0:
            t.put({"filter.rounds": rounds}, f"{at}.max_num_gen_batches")
    t.ignore("Groups are sampled a batch at a time.", "data.gen_batch_size", "*filter_groups*")


def _sampling(t: Translation) -> None:
    lengths = "data.max_response_length", f"{ROLLOUT}.response_length"
    t.put({"sampling.max_tokens": t.size(lengths[1], t.size(lengths[0], 512))}, *lengths)
    t.require(f"{ROLLOUT}.do_sample", True, "Training always samples.")
    if not t.flag(name := f"{ACTOR}.freeze_vision_tower", True):
        t.refuse(FROZEN_ENCODER, name)
    limit, switch = "data.max_prompt_length", "data.filter_overlong_prompts"
    t.copy_size(limit, "sampling.max_prompt_tokens", 512, switch, note=LONG_PROMPTS)
    note = "A prompt is never cut. One that is too long is left out."
    t.require("data.truncation", "error", note)
    if (column := t.text("data.prompt_key", "prompt")) != "prompt":
        answer = "reward_model.ground_truth"
        t.put({"data.columns.prompt": column, "data.columns.answer": answer}, "data.prompt_key")
    t.copy(f"{ROLLOUT}.temperature", "sampling.temperature", 1.0)
    note = "Evaluation has no such setting. Pass it to ctx.chat in a rollout."
    for name, usual in (("top_p", 1), ("top_k", -1)):
        t.require(f"{ROLLOUT}.{name}", usual, NO_TOP_P)
        t.require(f"{ROLLOUT}.val_kwargs.{name}", usual, note)
    names = [f"{ROLLOUT}.val_kwargs.{key}" for key in ("temperature", "n", "do_sample")]
    if temperature := t.number(names[0], 0):
        t.put({"eval.temperature": temperature, "eval.samples": t.size(names[1], 1)}, *names)
    t.ignore("Evaluation is greedy.", *names)


def _turns(t: Translation) -> None:
    """An agent loop calls tools whether or not multi_turn is on."""
    turns, loop = f"{ROLLOUT}.multi_turn", f"{ROLLOUT}.agent.default_agent_loop"
    note = "verl's tool classes and agent loops do not run here. Write functions for rollout=tools."
    t.require(loop, "single_turn_agent", note)
    t.require(f"{turns}.enable", False, note)
    paths = [f"{turns}.{kind}_config_path" for kind in ("tool", "interaction")]
    if not any(map(t.value, paths)) and not t.flag(f"{turns}.enable"):
        t.ignore("Episodes have one turn.", f"{turns}*")


def _hardware(t: Translation) -> None:
    nodes, each = t.size("trainer.nnodes", 1), t.size("trainer.n_gpus_per_node", 8)
    fsdp, megatron = f"{ACTOR}.fsdp_config", f"{ACTOR}.megatron"
    configs = t.text(CONFIG_NAME) + t.text("defaults") + t.text("model_engine")
    if backend := t.text(f"{ACTOR}.strategy") or configs:
        is_megatron = "megatron" in backend
    else:
        is_megatron = any(name.startswith(f"{megatron}.") for name in t.given)
    ulysses = [f"{at}.ulysses_sequence_parallel_size" for at in (ACTOR, fsdp)]
    common.mesh(t, nodes, each, fsdp, megatron if is_megatron else None, ulysses)
    t.ignore("It is for the backend that is not in use.", f"{fsdp if is_megatron else megatron}.*")
    if not t.here and t.settings.get("algorithm") == "ppo":
        _same_mesh(t, "critic")
    if not t.here and uses_reference(t):
        _same_mesh(t, _REFERENCE)
    name, tensor = f"{ROLLOUT}.name", f"{ROLLOUT}.tensor_model_parallel_size"
    share = f"{ROLLOUT}.gpu_memory_utilization"
    if (engine := t.text(name, "vllm")) in ("vllm", "sglang"):
        t.put({"sampler.engine": engine}, name)
        t.copy(tensor, "sampler.tensor", min(2, each))
        t.copy(share, "sampler.memory_fraction", 0.5)
    else:
        t.put({"sampler.engine": "builtin"}, name)
        t.ignore("It is for a server.", tensor, share)


def _same_mesh(t: Translation, role: str) -> None:
    """The critic and the reference have the learner's mesh, so other sizes for them are lost."""
    for name in fnmatch.filter(t.given, f"{role}.*parallel_size"):
        actors = ACTOR + name.removeprefix(role).removeprefix(".model")
        t.require_same(name, actors, 1, "That model runs on the learner's mesh.")
