"""An algorithm is two plain functions: who gets credit, and what is minimised."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

import callgrove as cg


def leave_one_out(groups: Sequence[cg.Group]) -> list[cg.Example]:
    """Each reward against the mean of the others in its group."""

    def advantages(group: cg.Group) -> list[float]:
        size = len(group.rewards)
        return [gap * size / max(size - 1, 1) for gap in cg.advantages.centred(group.rewards)]

    return cg.advantages.per_episode(groups, advantages)


# Without this declaration the loss still works, but a reference model is loaded and run for it.
@cg.losses.declare(cg.losses.Needs(reference=False))
def reinforce(inputs: cg.LossInputs, bonus: float = 0.0) -> Tensor:
    """One value per token. The learner masks padding and averages over the whole step."""
    return -inputs.advantages * inputs.logprobs - bonus * inputs.entropy


def main(**settings: Any) -> None:
    cg.train(advantage=leave_one_out, loss={"use": reinforce, "bonus": 0.001}, **settings)


if __name__ == "__main__":
    main()
