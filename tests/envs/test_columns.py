"""Every rollout and reward reads a column alike: in any case, and as a CSV file holds it."""

import asyncio
from functools import partial

import pytest
import support
from scripted import played, saying

import callgrove as cg
from callgrove.data.task_columns import column, files_of
from callgrove.rewards.peers import adapted


def task(answer=None, **columns):
    return cg.Task("1", support.ask("?"), answer=answer, extra=columns)


def test_only_an_empty_cell_gives_the_default():
    cells = (0, "0", 0.0, "", None)
    assert [column(task(Seed=cell), "seed", int, 9) for cell in cells] == [0, 0, 0, 9, 9]
    assert column(task(header="[1]"), "header", str) == "[1]"
    assert files_of(task(files={"a": "", "b": None})) == {"a": ""}
    with pytest.raises(cg.InputError, match="`seed` is not valid"):
        column(task(seed="x"), "seed", int, 9)


def test_a_checkers_columns():
    support.need_sandbox()
    row = task(Header="from four import FOUR\nx = ", FOOTER="assert x == FOUR")
    row.extra["Files"] = "{'four.py': 'FOUR = 4', 'other.py': None}"
    check = partial(cg.rewards.command, row, run="python3 main.py", file="main.py")
    assert [asyncio.run(check(support.episode(text))) for text in "45"] == [True, False]


def test_codings_entry_point():
    support.need_sandbox()
    row = task("assert f() == 1", **{"Entry Point": "f"})
    assert played(cg.envs.coding, row, saying("def f(): return 1")).reward.correct


@pytest.mark.parametrize(("schema", "values"), [("{'type': 'integer'}", [1, 0]), ("{}", [1, 1])])
def test_a_schema(schema, values):
    replies = map(support.episode, ("1", "[]"))
    assert [cg.rewards.schema(task(Schema=schema), one).value for one in replies] == values


def test_what_verls_rewards_are_given():
    def compute_score(data_source, solution_str, ground_truth, extra_info):
        return (data_source, ground_truth, extra_info) == ("mine", "7", {"level": 2})

    row = task(Data_Source="mine", Reward_Model="{'ground_truth': '7'}", Extra_Info="{'level': 2}")
    assert adapted(compute_score)(row, support.episode("7"))


def test_what_an_agent_is_given():
    seen = []

    def agent(base_url, api_key, user_id):
        seen.append(user_id)

    played(partial(cg.envs.agent, function=agent), task(**{"User ID": 3}), saying())
    assert seen == [3]
