"""What TRL and verl call our settings, so that a name from habit gets the right suggestion."""

import re

# verl's long keys are listed by their endings, such as `rollout.n`.
_THEIRS = {
    "model": "model_name_or_path model.path",
    "out": "output_dir trainer.default_local_dir",
    "steps": "max_steps trainer.total_training_steps",
    "data.passes": "num_train_epochs trainer.total_epochs",
    "data.train": "train_dataset dataset_name train_files",
    "data.eval": "eval_dataset val_files",
    "reward": "reward_funcs custom_reward_function.path",
    "algorithm": "adv_estimator",
    "group_size": "num_generations rollout.n",
    "tasks_per_step": "generation_batch_size per_device_train_batch_size train_batch_size",
    "epochs": "num_iterations ppo_epochs",
    "minibatches": "steps_per_generation ppo_mini_batch_size",
    "micro_batch_tokens": "gradient_accumulation_steps ppo_max_token_len_per_gpu",
    "precision": "bf16 fp16",
    "recompute": "gradient_checkpointing enable_gradient_checkpointing",
    "optim.lr": "learning_rate optim.learning_rate actor.optim.lr",
    "optim.schedule": "lr_scheduler_type",
    "optim.warmup": "warmup_steps warmup_ratio lr_warmup_steps lr_warmup_steps_ratio",
    "optim.max_grad_norm": "grad_clip",
    "critic.lr": "critic.optim.lr critic.learning_rate",
    "loss": "loss_type loss_mode",
    "loss.kl": "beta kl_loss_coef",
    "loss.clip_low": "epsilon clip_ratio clip_ratio_low",
    "loss.clip_high": "epsilon_high clip_ratio_high",
    "loss.entropy": "entropy_coeff",
    "loss.aggregation": "loss_agg_mode",
    "shaping.kl": "kl_coef",
    "filter.truncated": "mask_truncated_completions",
    "sampling.max_tokens": "max_completion_length max_new_tokens max_response_length",
    "sampling.max_prompt_tokens": "max_prompt_length",
    "sampling.temperature": "temperature",
    "chat.options": "chat_template_kwargs apply_chat_template_kwargs",
    "lora.rank": "lora_r lora_rank peft_config",
    "lora.alpha": "lora_alpha",
    "lora.targets": "lora_target_modules target_modules",
    "checkpoint.every": "save_steps save_freq",
    "checkpoint.keep": "save_total_limit max_actor_ckpt_to_keep",
    "eval.every": "eval_steps test_freq",
    "eval.metric": "metric_for_best_model",
    "eval.goal": "greater_is_better",
    "eval.patience": "early_stopping_patience",
    "log.to": "report_to trainer.logger",
    "log.project": "project_name",
    "sampler.engine": "use_vllm rollout.name",
    "sampler.tensor": "vllm_tensor_parallel_size rollout.tensor_model_parallel_size",
    "sampler.memory_fraction": "vllm_gpu_memory_utilization gpu_memory_utilization",
    "cluster.nodes": "nnodes",
    "cluster.gpus_per_node": "n_gpus_per_node",
}


_OF_VERLS_POLICY = re.compile(r"(actor_rollout_ref|algorithm|data|trainer)\.(?!.*val_kwargs)")


def ours_for(key: str) -> str | None:
    parts = key.split(".")
    endings = {".".join(parts[at:]) for at in range(len(parts))}
    spellings = endings if _OF_VERLS_POLICY.match(key) else {key}
    return next((ours for ours, names in _THEIRS.items() if spellings & set(names.split())), None)
