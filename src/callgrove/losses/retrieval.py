"""The loss that trains a retriever. B is requests, and T is each one's candidate tools."""

from callgrove.config import Positive
from callgrove.losses.options import Output, declare
from callgrove.protocols import Needs, ValueInputs


@declare(Needs(reference=False, entropy_gradient=False))
def contrastive(inputs: ValueInputs, *, temperature: Positive = 0.05) -> Output:
    """InfoNCE. A value is a tool's similarity, and its advantage is 1 if it is needed, or else -1.

    Each needed tool is set against the negatives alone, so two needed tools never compete.
    """
    logits_BT = inputs.values / temperature
    needed_BT, negative_BT = inputs.advantages > 0, inputs.advantages < 0
    # Not -inf, whose gradient would be NaN for a request that has no negative.
    negatives_BT = logits_BT.where(negative_BT, -1e9)
    loss_BT = logits_BT.logaddexp(negatives_BT.logsumexp(-1, keepdim=True)) - logits_BT
    loss_B = loss_BT.where(needed_BT, 0.0).sum(-1) / needed_BT.sum(-1)
    all_ahead_B = logits_BT.where(needed_BT, 1e9).amin(-1) > negatives_BT.amax(-1)
    return loss_B, {"accuracy": all_ahead_B.float()}
