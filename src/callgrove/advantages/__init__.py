"""Advantage functions, which turn a step's groups of scored episodes into training examples."""

from callgrove.advantages.by_episode import dr_grpo, grpo, none, opo, reinforce_pp_baseline, rloo
from callgrove.advantages.by_token import gae, reinforce_pp, remax, returns, token_rewards
from callgrove.advantages.by_turn import gigpo, siblings, step_gae
from callgrove.advantages.parts import centred, per_episode, whitened, with_guides

__all__ = [
    "centred",
    "dr_grpo",
    "gae",
    "gigpo",
    "grpo",
    "none",
    "opo",
    "per_episode",
    "reinforce_pp",
    "reinforce_pp_baseline",
    "remax",
    "returns",
    "rloo",
    "siblings",
    "step_gae",
    "token_rewards",
    "whitened",
    "with_guides",
]
