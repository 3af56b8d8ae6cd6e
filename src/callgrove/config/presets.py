"""The settings that each `algorithm` stands for. The user's own settings override them."""

from typing import Any

# With one optimiser step for a batch, every ratio is 1 and no clip ever acts.
_SEVERAL_STEPS = {"minibatches": 2}
# Every token has a signal of its own, so more prompts teach more than more samples do.
_DISTILLING = {"advantage": "none", "group_size": 2}

WITH_TEACHER = ("distill", "self_distill")
"""These algorithms learn from a teacher alone, and need no reward."""
WITH_CRITIC = ("ppo", "step_ppo")
"""These algorithms' critic starts from the policy's model, unless `critic.model` is set."""
PRESETS: dict[str, dict[str, Any]] = {
    "guided_grpo": {"guidance": True, "filter": {"solved": 0.25}},
    "grpo": {},
    "dr_grpo": {"advantage": "dr_grpo", "loss": {"use": "clipped", "aggregation": "constant"}},
    "rloo": {"advantage": "rloo"},
    "remax": {"advantage": "remax", "sampling": {"baseline": True}},
    "opo": {"advantage": "opo"},
    "reinforce++": {"advantage": "reinforce++"},
    "reinforce++_baseline": {"advantage": "reinforce++_baseline"},
    "dapo": {
        "loss": {"use": "clipped", "clip_high": 0.28},
        "filter": {"no_signal": True},
        "shaping": {"overlong": 0.2},
        **_SEVERAL_STEPS,
    },
    "gspo": {"loss": "gspo", **_SEVERAL_STEPS},
    "cispo": {"loss": "cispo", **_SEVERAL_STEPS},
    "ppo": {"advantage": "gae", **_SEVERAL_STEPS},
    "gigpo": {"advantage": "gigpo"},
    "step_ppo": {"advantage": {"use": "step_gae", "gamma": 0.95}, **_SEVERAL_STEPS},
    "starpo": {
        "loss": {"use": "clipped", "clip_high": 0.28, "entropy": 0.001},
        "filter": {"keep": 0.25},
        **_SEVERAL_STEPS,
    },
    "distill": _DISTILLING,
    "self_distill": {**_DISTILLING, "teacher": {"hint": True}},
    "sft": {"loss": "nll"},
    "dpo": {"loss": "dpo"},
    "reward_model": {"loss": "bradley_terry"},
    "retriever": {"loss": "contrastive", "tasks_per_step": 16, "optim": {"lr": 5e-5}},
}
