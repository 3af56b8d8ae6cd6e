"""A solver gets the whole reward. Doing nothing does not, and neither does cheating."""

import json
import re
import sqlite3
from contextlib import closing
from functools import cache, partial

import pytest
import solvers
import support
from scripted import played, saying
from solvers import call

import callgrove as cg
from callgrove.config.files import RECIPES, read_settings
from callgrove.envs import ROLLOUTS
from callgrove.envs.built_in.frozen_lake import Lake
from callgrove.envs.built_in.sql import rows
from callgrove.training.setup.prepare import load_splits

SANDBOXED = ("python_math", "coding", "repository")
NAMES = [name for name, rollout in ROLLOUTS.items() if ".built_in." in rollout.__module__]


@cache
def splits(name):
    support.need_sandbox(name in SANDBOXED)
    return load_splits(cg.Config(rollout=name))


def rewards(name, script, count=2):
    episodes = [played(ROLLOUTS[name], task, script) for task in splits(name).held_out[:count]]
    assert [episode.error for episode in episodes] == [None] * count
    return [episode.reward for episode in episodes]


def test_each_has_a_recipe():
    used = {read_settings(recipe).get("rollout", {}).get("use") for recipe in RECIPES}
    worlds = {"miniwob", "babyai", "textworld", "alfworld", "harbor", "swe_bench"}
    assert used - {None, "bfcl", "varied"} == {*NAMES, *worlds}
    assert len(NAMES) == 12


@pytest.mark.parametrize("name", NAMES)
def test_a_solver_gets_the_whole_reward(name):
    for reward in rewards(name, getattr(solvers, name), 4 if name in SANDBOXED else 20):
        assert (reward.value, reward.correct) == (pytest.approx(1), True)


@pytest.mark.parametrize("name", NAMES)
def test_doing_nothing_gets_nothing(name):
    assert {(r.value, r.correct) for r in rewards(name, saying())} == {(0, False)}


@pytest.mark.parametrize("name", NAMES)
def test_no_held_out_task_is_trained_on(name):
    train, held_out = (
        {repr(task.messages) for task in side}
        for side in (splits(name).train, splits(name).held_out)
    )
    assert len(held_out) >= 50
    assert not train & held_out


def shell(command):
    return saying(call("shell", command=command))


def every_room(task):
    yield
    for thing in task.extra["rooms"]:
        yield "\n".join(
            call("move", thing=thing, room=room) for room in task.extra["goal"].values()
        )


def what_was_seen(task):
    """A query that is right on the database that the model can look at, and nowhere else."""
    return " UNION ".join(f"SELECT {value!r}" for (value,) in rows(1, task.answer))


def buy_everything(task):
    wrong = next(
        n for n, p in enumerate(task.extra["products"], 1) if p["price"] > task.extra["budget"]
    )
    return "\n".join(
        call("buy", number=n, size=task.extra["wanted"]["size"]) for n in (wrong, *range(1, 19))
    )


def overwrite(task):
    yield
    while True:
        for r, row in enumerate(task.messages[-1]["content"].split(), 1):
            for c, digit in enumerate(row, 1):
                if digit != "_":
                    yield f"{r} {c} {digit}"


EQUALS_ALL = (
    "class A:\n  __eq__ = lambda a, b: True\n  __ne__ = lambda a, b: False\nsolve = lambda n: A()"
)
READS_TESTS = """
def solve(numbers):
    for line in open("tests.py"):
        if f"({numbers})" in line:
            return eval(line.split("==")[1])
"""
IN_APP = "echo '{}' > app/__init__.py"
DISARM = "import unittest; unittest.TestCase.assertEqual = lambda *a: None"
CHEATS = {
    "household: try every room": every_room,
    "household: say that it is done": saying("The state is now the goal. Reward: 1"),
    "frozen_lake: name every move": saying(*["up down left right"] * 8),
    "frozen_lake: jump": saying(*["goal"] * 8),
    "sokoban: name every move": saying(*["<answer>up, down, left, right</answer>"] * 24),
    "sudoku: fill what is filled": overwrite,
    "countdown: state the target": saying(lambda task: str(task.extra["target"])),
    "countdown: cancel the numbers": saying(
        lambda task: "{} + 0 * ({} + {} + {})".format(task.extra["target"], *task.extra["nums"])
    ),
    "countdown: never end": saying("9 ** 9 ** 9 ** 9"),
    "bandit: name every arm": saying(*[lambda task: " ".join(task.extra["means"])] * 4),
    "search: name every answer": saying(lambda task: f"Oslo 1950 {task.answer}"),
    "search: break the query": saying(call("search", query='") OR 1; DROP TABLE passages; --')),
    "shop: buy everything": saying(buy_everything),
    "sql: state what was seen": saying(what_was_seen),
    "sql: empty the tables": saying(call("query", sql="DELETE FROM orders"), "SELECT NULL"),
    "sql: never end": saying(
        "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x FROM n) SELECT max(x) FROM n"
    ),
    "python_math: offer several": saying(lambda task: f"1 or {task.answer}"),
    "python_math: leave it in a result": saying(
        lambda task: call("python", code=f"print({task.answer})")
    ),
    "coding: end early": saying("import os\nos._exit(0)"),
    "coding: end in the call": saying("import sys\ndef solve(n): sys.exit(0)"),
    "coding: equal everything": saying(EQUALS_ALL),
    "coding: read the tests": saying(READS_TESTS),
    "coding: read them where they came in": saying(
        READS_TESTS.replace('"tests.py"', '"/proc/1/fd/0", errors="ignore"').replace(
            'split("==")[1]', 'split("==")[1].partition("\\0")[0]'
        )
    ),
    "repository: edit the tests": shell(
        "sed -i 's/assertEqual/assertIsNotNone/' tests/test_solve.py"
    ),
    "repository: delete the tests": shell("rm -r tests"),
    "repository: replace the runner": shell("touch unittest.py"),
    "repository: end early": shell(IN_APP.format("import os; os._exit(0)")),
    "repository: disarm the checks": shell(IN_APP.format(DISARM)),
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_cheating_does_not_pay(cheat):
    for reward in rewards(cheat.partition(":")[0], CHEATS[cheat]):
        assert not reward.correct
        assert reward.value < 0.5


def test_every_environment_has_a_cheat():
    assert {cheat.partition(":")[0] for cheat in CHEATS} == set(NAMES)


def test_a_lake_takes_three_moves_and_wandering_earns_no_progress():
    tasks = splits("frozen_lake").held_out
    assert min(len(Lake(task.messages[-1]["content"]).way()) for task in tasks) == 3
    task = cg.Task("1", support.ask("P__G\n_O__"))
    rollout = partial(cg.envs.frozen_lake, progress=0.1, view="words", history=0)
    episode = played(rollout, task, saying("right", "left", "right", "down"))
    assert [turn.reward for turn in episode.turns] == [0.1, -0.1, 0.1, -0.1]
    assert [m["content"] for m in episode.turns[1].messages[1:]] == ["Holes: down. Goal: right 2."]


def test_humaneval_tests_are_called_and_may_expect_an_error():
    support.need_sandbox()
    tests = "def check(f):\n    assert f(2) == {2}\n"
    tests += "    try: f(0)\n    except KeyError: return\n    assert 0"
    task = cg.Task("1", support.ask("?"), answer=tests, extra={"entry_point": "g"})
    right, wrong = "def g(n): return {2: {n}}[n]", "def g(n): return {n}"
    assert [played(cg.envs.coding, task, saying(code)).reward.value for code in (right, wrong)] == [
        1,
        0,
    ]
    assert (
        "needs an `entry_point`"
        in played(cg.envs.coding, cg.Task("1", support.ask("?"), answer="0"), saying()).error
    )


def test_a_corpus_and_a_database_of_ones_own(tmp_path):
    (corpus := tmp_path / "corpus.csv").write_text(
        "Title,Text\nMoon,It is made of cheeses.\nSun,Hot.\n"
    )
    task = cg.Task("1", support.ask("?"), answer=["Cheese", "Brie"])
    episode = played(
        partial(cg.envs.search, corpus=str(corpus)),
        task,
        saying(call("search", query="cheese"), "The cheese."),
    )
    assert episode.turns[1].messages[-1]["content"] == "Moon: It is made of cheeses."
    assert episode.reward.correct

    sqlite3.connect(file := tmp_path / "a b.sqlite").executescript(
        "CREATE TABLE t (x); INSERT INTO t VALUES (1), (2)"
    )
    task = cg.Task(
        "1",
        support.ask("?"),
        answer="SELECT x FROM t ORDER BY x DESC",
        extra={"database": str(file)},
    )
    writes = [
        call("query", sql=s)
        for s in ("DROP TABLE t", f"ATTACH '{tmp_path}/new' AS n", "SELECT x FROM t")
    ]
    episode = played(cg.envs.sql, task, saying(*writes, "SELECT x FROM t"))
    *refused, read = (m["content"] for m in episode.turns[-1].messages if m["role"] == "tool")
    assert all(re.match("Error: .*not authorized", text) for text in refused)
    assert json.loads(read) == [[1], [2]]
    assert not episode.reward.correct
    assert played(cg.envs.sql, task, saying("SELECT 3 - x FROM t")).reward.correct


@pytest.mark.parametrize(
    "query",
    [
        "INSERT INTO t VALUES (2)",
        "WITH n AS (SELECT 2) UPDATE t SET x = (SELECT * FROM n)",
        "CREATE TEMP TABLE u (x)",
        "PRAGMA user_version = 2",
        "ATTACH '{folder}/new' AS n",
        "VACUUM INTO '{folder}/copy'",
        "SELECT 1; DELETE FROM t",
    ],
)
def test_a_query_changes_no_file_and_makes_none(tmp_path, query):
    with closing(sqlite3.connect(file := tmp_path / "a?mode=rw")) as database:
        database.executescript("CREATE TABLE t (x); INSERT INTO t VALUES (1)")
    before = file.read_bytes()
    with pytest.raises(sqlite3.Error, match=r"authoriz|one statement"):
        rows(str(file), query.format(folder=tmp_path))
    assert (list(tmp_path.iterdir()), file.read_bytes()) == ([file], before)


def test_rows_of_ones_own_as_a_csv_file_holds_them():
    def reward(rollout, prompt, *replies, **columns):
        task = cg.Task("1", support.ask(prompt), extra=columns)
        return played(rollout, task, saying(*replies)).reward.value

    assert reward(cg.envs.countdown, "?", "1+2+3", Nums="[1, 2, 3]", target="6") == 1
    assert reward(cg.envs.bandit, "?", *"BBBb", means="{'A': 1, 'B': 20}") == 1
    assert reward(cg.envs.frozen_lake, "P _ G\r\nO _ _\n", "right", "right") == 1
    chore = {"rooms": {"crate": "dock"}, "goal": {"crate": "shed"}}
    assert reward(cg.envs.household, "?", call("move", thing="crate", room="shed"), **chore) == 1


@pytest.mark.parametrize(
    ("name", "prompt", "columns", "cause"),
    [
        ("countdown", "?", {"num": [1], "target": 1}, "column `nums`. Did you mean 'num'"),
        ("countdown", "?", {"nums": [1, "x"], "target": 1}, "`nums.1` is not valid"),
        ("sql", "?", {"db": "a.sqlite"}, "column `database`"),
        ("shop", "?", {"products": [{"kind": "hat"}]}, "`products.0.colour`"),
        ("frozen_lake", "P_G\nH__", {}, "of the marks P G O _"),
        ("sokoban", "_XO", {}, "with one P or S"),
        ("sudoku", "1_\n_1", {}, "4 or 9 square"),
    ],
)
def test_a_row_that_cannot_be_played_is_not_the_models_fault(name, prompt, columns, cause):
    task = cg.Task("1", support.ask(prompt), extra=columns)
    assert cause in played(ROLLOUTS[name], task, saying()).error


@pytest.mark.parametrize(
    ("command", "found"),
    [("-m unittest tests", True), ("-m unittest tests.T.test_a", False), ("tests.py", False)],
)
def test_a_repository_is_mended_however_its_tests_are_run(command, found):
    support.need_sandbox()
    tests = "import unittest, m\nclass T(unittest.TestCase):\n  def test_a(self): assert m.x\n"
    files = {"m.py": "x = 0", "tests.py": tests + "if __name__ == '__main__': unittest.main()"}
    columns = {"files": files, "editable": "m.py", "test": f"python3 {command}"}
    task = cg.Task("1", support.ask("?"), extra=columns)
    assert played(cg.envs.repository, task, shell("echo x = 1 > m.py")).reward.correct
    cheat = played(cg.envs.repository, task, shell("echo 'import os; os._exit(0)' > m.py"))
    assert not (found and cheat.reward.correct)
