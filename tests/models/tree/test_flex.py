import numpy as np
import pytest
import support
import torch
import unusual_models

from callgrove.engine.learning.passes import forward
from callgrove.models.tree import attention, scoring
from callgrove.models.tree.flex import BLOCK, FlexMasks
from callgrove.models.tree.trie import build_tree


def turns(seed):
    rng = np.random.default_rng(seed)

    def ids(most):
        return rng.integers(support.VOCABULARY, size=rng.integers(1, most)).tolist()

    system = ids(20) * 20
    prompts = [system + ids(200), system + ids(200), ids(100)]
    return [support.turn(prompt, ids(60)) for prompt in prompts for _ in range(3)]


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("seed", range(4))
def test_the_kernel_would_see_exactly_each_nodes_path(seed, window):
    """It skips unlisted blocks, and does not ask about full ones."""
    tree = build_tree([np.array(turn.prompt_ids + turn.sampled_ids) for turn in turns(seed)])
    size = len(tree.tokens)
    nodes = range(seed * size // 5, size - seed)
    expected = torch.zeros(size, size, dtype=torch.bool)
    for path in tree.paths:
        for depth, node in enumerate(path):
            expected[node, path[max(0, depth + 1 - (window or size)) : depth + 1]] = True

    mask = FlexMasks(tree, nodes, torch.device("cpu")).mask(window)
    rows, columns = (BLOCK * count for count in mask.kv_indices.shape[2:])
    asked = mask.mask_mod(0, 0, torch.arange(rows)[:, None], torch.arange(columns))
    seen = torch.zeros_like(asked)
    for counts, indices, values in (
        (mask.kv_num_blocks, mask.kv_indices, asked),
        (mask.full_kv_num_blocks, mask.full_kv_indices, torch.ones_like(asked)),
    ):
        for row, count in enumerate(counts[0, 0].tolist()):
            for column in indices[0, 0, row, :count].tolist():
                block = tuple(slice(n * BLOCK, (n + 1) * BLOCK) for n in (row, column))
                seen[block] = values[block]
    assert torch.equal(seen[: len(nodes), :size], expected[nodes.start : nodes.stop])


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("kind", ["qwen3-mixed", "gemma2", "gpt_oss"])
@torch.no_grad()
def test_its_forward_pass_equals_the_flat_one(monkeypatch, kind):
    options = unusual_models.ON_TREE.get(kind, {}) | {"head_dim": 16}
    expected = forward(support.model(kind, tree=False, **options), turns(0))
    monkeypatch.setattr(attention, "FLEX_DEVICES", ("cpu",))
    model = support.model(kind, **options)
    monkeypatch.delattr(scoring.Scoring, "attend")
    actual = forward(model, turns(0))
    torch.testing.assert_close(actual.outputs_E, expected.outputs_E, atol=1e-4, rtol=0)
