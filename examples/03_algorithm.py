"""An algorithm is two plain functions: who gets credit, and what is minimised."""

from collections.abc import Sequence
from statistics import median
from typing import Any

from torch import Tensor

import callgrove as cg


def against_the_median(groups: Sequence[cg.Group]) -> list[cg.Example]:
    """Each reward minus its group's median, which one outlier cannot move."""
    return cg.advantages.per_episode(
        groups, lambda group: [reward - median(group.rewards) for reward in group.rewards]
    )


@cg.losses.policy_loss  # Adds loss.kl, loss.entropy, importance weights and the aggregations.
@cg.losses.declare(cg.losses.Needs(reference=False))  # Or else a reference is loaded and run.
def soft_clipped(inputs: cg.LossInputs, sharpness: float = 1.0) -> Tensor:
    """A smooth gate in place of the clip. One value per token: the learner takes the mean."""
    ratio = (inputs.logprobs - inputs.old_logprobs).exp()
    return -(sharpness * (ratio - 1)).sigmoid() * 4 / sharpness * inputs.advantages


def main(**settings: Any) -> None:
    loss = {"use": soft_clipped, "sharpness": 2.0, "entropy": 0.001}
    cg.train(advantage=against_the_median, loss=loss, minibatches=2, **settings)


if __name__ == "__main__":
    main()
