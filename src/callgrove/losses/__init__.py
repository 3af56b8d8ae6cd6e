"""The built-in losses. In the names of tensors, B is examples and T is sampled tokens."""

from callgrove.losses.critic import value
from callgrove.losses.offline import bradley_terry, dpo, ipo, nll
from callgrove.losses.options import declare, policy_loss
from callgrove.losses.policy import clipped
from callgrove.losses.policy_variants import cispo, gspo
from callgrove.losses.retrieval import contrastive
from callgrove.protocols import Needs

__all__ = [
    "Needs",
    "bradley_terry",
    "cispo",
    "clipped",
    "contrastive",
    "declare",
    "dpo",
    "gspo",
    "ipo",
    "nll",
    "policy_loss",
    "value",
]
