"""What is minimised. In the names of tensors, B is examples and T is sampled tokens."""

from callgrove.algorithms.losses.critic import value
from callgrove.algorithms.losses.needs import declare
from callgrove.algorithms.losses.offline import bradley_terry, dpo, ipo, nll
from callgrove.algorithms.losses.options import policy_loss
from callgrove.algorithms.losses.policy import cispo, clipped, gspo
from callgrove.protocols import Needs

__all__ = [
    "Needs",
    "bradley_terry",
    "cispo",
    "clipped",
    "declare",
    "dpo",
    "gspo",
    "ipo",
    "nll",
    "policy_loss",
    "value",
]
