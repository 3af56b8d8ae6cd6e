"""One forward pass on the token tree: from turns to the log-probability of each sampled id.

E: entries (one per sampled id), N: nodes of the tree, R: rows of logits, D: width.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from callgrove.engine.learning import mesh
from callgrove.engine.learning.logits import Entries, SlicedLogprobs
from callgrove.engine.learning.masks import Masks
from callgrove.engine.learning.shared_prefix import SharedPrefix
from callgrove.engine.learning.top_k import sliced_with_top
from callgrove.models.memory.heap import heap
from callgrove.models.model import Model
from callgrove.models.tree.attention import tree_layout
from callgrove.models.tree.routing import replayed
from callgrove.models.tree.trie import Ids, tree_of
from callgrove.records import Turn


@dataclass(frozen=True)
class Outputs:
    """What the model gives for every sampled id of some turns, one turn after another."""

    outputs_E: Tensor
    """Log-probabilities, a scalar head's values, or the rows that `top_k.py` describes."""
    entropy_E: Tensor
    computed: int
    """How many tokens went through the model."""

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(
            torch.cat([part.outputs_E for part in parts]),
            torch.cat([part.entropy_E for part in parts]),
            sum(part.computed for part in parts),
        )

    def rows_by_turn(self, turns: Sequence[Turn]) -> list[np.ndarray]:
        rows = self.outputs_E.detach().cpu().view(len(self.outputs_E), -1)
        return [part.numpy() for part in rows.split([len(turn.sampled_ids) for turn in turns])]


@dataclass(frozen=True)
class Pass:
    """The turns of one forward pass, and what is done with their outputs."""

    turns: Sequence[Turn]
    take: Callable[[Outputs], Tensor | None]
    """In training it returns what to backpropagate. Only a pipeline's last stage calls it."""


class TreeRow:
    """Some turns as one row of tree nodes, less any shared prefix that is computed elsewhere."""

    def __init__(
        self, model: Model, turns: Sequence[Turn], prefix: SharedPrefix | None = None
    ) -> None:
        self._model, self._turns, self._tree = model, turns, tree_of(turns)
        self.nodes = range(prefix.length if prefix else 0, len(self._tree.tokens))
        self._computed = len(self.nodes)
        self._store = prefix.prepend if prefix else None
        self._states = prefix.states if prefix else None
        self._peers = model.ranks.context if model.ranks and model.ranks.shape.context > 1 else None
        if self._peers:  # Context-parallel ranks each compute a run of the nodes.
            self._tree, self.nodes = mesh.split_tree(self._peers, self._tree)
            self._store = partial(mesh.gather_keys_and_values, self._peers)

    def outputs(self, entropy_gradient: bool) -> Outputs:
        model, turns, nodes = self._model, self._turns, self.nodes
        # Each sampled id is predicted by the node before it.
        pairs = zip(self._tree.paths, turns, strict=True)
        nodes_E = np.concatenate([path[-len(turn.sampled_ids) :] for path, turn in pairs])
        own_E = (nodes_E >= nodes.start) & (nodes_E < nodes.stop)
        # Other ranks' entries all take this rank's first node, and are then left out.
        nodes_E = np.where(own_E, nodes_E - nodes.start, 0)
        outputs_E, entropy_E = model.with_root_weights(
            lambda: apply_head(model, self.hidden(), nodes_E, turns, entropy_gradient)
        )
        if self._peers:
            outputs_E = mesh.gather_entries(self._peers, outputs_E, model.tensor(own_E))
            entropy_E = mesh.gather_entries(self._peers, entropy_E, model.tensor(own_E))
        return Outputs(outputs_E, entropy_E, self._computed)

    def hidden(self) -> Tensor:
        tree, images = self._tree, self._model.images
        positions = tree.positions
        if images and images.has_grid_positions:
            positions = np.zeros((3, len(tree.tokens)), np.int64)
            for path in tree.longest(tree.paths):
                positions[:, path] = images.grid_positions(tree.tokens[path])
        layout = tree_layout(tree, self._model.device, self.nodes, self._states)
        layout.store = self._store
        if self._model.replays:
            layout.route = replayed(tree, self._turns, self.nodes, self._model.device)
        own = slice(self.nodes.start, self.nodes.stop)
        return self._model.tree_hidden(tree.tokens[own], positions[..., own], layout)


def apply_head(
    model: Model, hidden_ND: Tensor, nodes_E: Ids, turns: Sequence[Turn], entropy_gradient: bool
) -> tuple[Tensor, Tensor]:
    """Each sampled id's log-probability or value, and its entropy, from the node before it."""
    if model.scalar:
        values_E = model.network.score(hidden_ND[model.tensor(nodes_E)].float())[:, 0]
        return values_E, torch.zeros_like(values_E)
    temperatures_E, targets_E = temperatures_and_targets(turns)
    masks = Masks(model, turns) if any(turn.constraint for turn in turns) else None
    # Entries with one node, temperature and mask share a row of logits.
    keys = np.stack([nodes_E, temperatures_E, masks.which_E if masks else 0 * nodes_E])
    _, first_R, rows_E = np.unique(keys, axis=1, return_index=True, return_inverse=True)
    temperatures_R = temperatures_E[first_R].astype(np.float32)
    head = model.network.get_output_embeddings()
    weights, peers, first_id = (head.weight, head.bias), None, 0
    if model.ranks:
        weights, peers, first_id = mesh.local_head(head)
    arrays = model.tensor(rows_E), model.tensor(targets_E - first_id), model.tensor(temperatures_R)
    masked = masks.of_rows(first_R, first_id) if masks else None
    entries = Entries(*arrays, model.adjusted, model.dtype, peers, masked)
    hidden_RD = hidden_ND[model.tensor(nodes_E[first_R])]
    heap.trim_if_grown()
    if turns[0].top:
        logprobs_E, entropy_R = sliced_with_top(hidden_RD, weights, entries, turns, first_id)
    else:
        logprobs_E, entropy_R = SlicedLogprobs.apply(hidden_RD, *weights, entries)  # type: ignore[no-untyped-call]
    return logprobs_E, (entropy_R if entropy_gradient else entropy_R.detach())[entries.rows_E]


def temperatures_and_targets(turns: Sequence[Turn]) -> tuple[np.ndarray, Ids]:
    counts = [len(turn.sampled_ids) for turn in turns]
    targets_E = np.array([token for turn in turns for token in turn.sampled_ids], np.int64)
    return np.repeat([turn.temperature for turn in turns], counts), targets_E


def first_column(rows_by_turn: Sequence[np.ndarray]) -> list[tuple[float, ...]]:
    """Each sampled id's log-probability or value."""
    return [tuple(rows[:, 0].tolist()) for rows in rows_by_turn]


def input_ids(turn: Turn) -> Ids:
    """What the model reads of a turn. The last sampled id predicts nothing."""
    return np.array(turn.prompt_ids + turn.sampled_ids[:-1], np.int64)
