"""Cutting a batch for the ranks, and planning an episode without spelling out each prompt."""

import copy
import pickle
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import support
from hypothesis import given
from hypothesis import strategies as st

import callgrove as cg
from callgrove.engine.learning import packing
from callgrove.engine.learning.logprobs import input_ids
from callgrove.engine.learning.shares import share_examples, share_turns
from callgrove.models.tree import trie
from callgrove.models.tree.trie import build_tree
from callgrove.protocols import Needs


def episode(number, count, prompt=(1,) * 20):
    """Its turns are copies whose parents are the originals, as they are after scoring."""
    turns = [support.turn(prompt, [number, 3])]
    for index in range(1, count):
        turns.append(support.turn([4, 5, 6], [7, 8], parent=turns[-1], index=index))
    return cg.Example(tuple(map(replace, turns)), (1.0,) * 2 * count)


@st.composite
def forests(draw):
    """Turns in any order, of which some are missing, or are cut to their first sampled id."""
    ids, turns = st.lists(st.integers(1, 2), min_size=1, max_size=3), []
    for _ in range(draw(st.integers(1, 9))):
        parent = draw(st.sampled_from([None, *turns]))
        added = draw(ids if parent is None else ids | st.just([]))
        turns.append(support.turn(added, draw(ids), parent=parent))
    turns += [replace(turn, sampled_ids=turn.sampled_ids[:1]) for turn in turns]
    return draw(st.lists(st.sampled_from(turns), min_size=1, max_size=12))


@given(forests())
def test_the_tree_of_chains_is_that_of_the_whole_prompts(turns):
    actual, expected = trie.tree_of(turns), build_tree(list(map(input_ids, turns)))
    np.testing.assert_equal(vars(actual), vars(expected))
    some = turns[::2]
    assert actual.size(actual.paths[::2]) == len(build_tree(list(map(input_ids, some))).tokens)


@given(forests(), st.integers(1, 12))
def test_each_piece_of_a_large_example_is_as_long_as_the_budget_allows(turns, budget):
    def fits(run):
        sequences = list(map(input_ids, run))
        room = max(budget, max(map(len, sequences)) + budget // 4)
        return len(build_tree(sequences).tokens) <= room

    pieces = packing.cut(turns, budget)
    assert [turn for piece in pieces for turn in piece] == turns
    assert all(map(fits, pieces))
    assert not any(fits([*one, after[0]]) for one, after in pairwise(pieces))


@pytest.mark.parametrize("tree", [True, False])
def test_an_episode_is_spelled_out_as_one_sequence_and_computed_once(tree, monkeypatch):
    learner, spelled = support.learner(support.model(tree=tree), budget=30), set()
    monkeypatch.delattr(cg.Turn, "prompt_ids")
    monkeypatch.setattr(
        trie, "build_tree", lambda rows: spelled.update(map(len, rows)) or build_tree(rows)
    )
    examples = [episode(n, 30) for n in range(2)]
    share_examples(examples, 2, on_tree=tree)
    learner.compute_logprobs([turn for example in examples for turn in example.turns])
    by_turn = [cg.Example((turn,), (1.0, 1.0)) for example in examples for turn in example.turns]
    for batch in (examples, by_turn):
        metrics = learner.accumulate(batch, cg.losses.nll, Needs(reference=False))
        assert metrics["tokens/computed"] == 2 * 166
    assert spelled == {166}


def test_a_rank_is_sent_its_own_ids_and_nothing_that_it_does_not_read():
    def sent(turns):
        wordy = {"reply": cg.Reply("secret"), "added_messages": tuple(support.ask("secret"))}
        examples = [episode(0, turns, prompt=(100 + n,) * 20) for n in range(8)]
        examples = [replace(e, turns=tuple(replace(t, **wordy) for t in e.turns)) for e in examples]
        return [pickle.dumps(share) for share in share_examples(examples, 4, on_tree=True)]

    assert [len(pickle.loads(payload)) for payload in sent(10)] == [2] * 4
    assert b"secret" not in b"".join(sent(10))
    assert len(sent(100)[0]) < 11 * len(sent(10)[0])


@pytest.mark.parametrize("tree", [True, False])
def test_an_episodes_turns_are_scored_on_one_rank(tree):
    turns = [turn for n in range(4) for turn in episode(n, 10).turns]
    places, _ = share_turns(turns, 4, on_tree=tree)
    assert sorted(places) == [list(range(start, start + 10)) for start in (0, 10, 20, 30)]


def test_one_prompts_episodes_are_spread_only_if_that_shortens_the_wait():
    def sizes(turns, prompt):
        examples = [episode(n, turns, prompt=(1,) * prompt) for n in range(8)]
        return list(map(len, share_examples(examples, 4, on_tree=True)))

    assert sizes(turns=30, prompt=20) == [2, 2, 2, 2]
    assert sizes(turns=1, prompt=200) == [8, 0, 0, 0]


@pytest.mark.parametrize("numbered", [lambda n: n, lambda n: 2 * n + 1, lambda n: 0])
def test_the_end_of_a_very_long_chain_can_be_pickled_and_copied(numbered):
    turn = None
    for number in range(1200):
        turn = support.turn([number], [1], parent=turn, index=numbered(number))
    for again in (pickle.loads(pickle.dumps(turn)), copy.deepcopy(turn)):
        assert (again, again.prompt_ids) == (turn, turn.prompt_ids)
