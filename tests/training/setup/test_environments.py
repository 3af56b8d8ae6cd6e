"""Rollouts that bring their tasks, mixes of them, and `callgrove play`."""

import pytest
import support
from support import callgrove, document
from typer.testing import CliRunner

import callgrove as cg
from callgrove.runs.collapse import prompt_dependence, repeats
from callgrove.tools.cli import app
from callgrove.training.evaluation import evaluation_of

SOURCE = """
import callgrove as cg

def sums(count: int = 30):
    return [{"prompt": f"{n % 20} + 1", "answer": n % 20 + 1} for n in range(count)]

@cg.with_tasks(sums)
async def rollout(task, ctx, *, worth: float = 1.0):
    await ctx.chat(task.messages)
    return cg.Reward(worth, True)
"""


@pytest.fixture
def own(tmp_path):
    (file := tmp_path / "sums.py").write_text(SOURCE)
    return f"{file}:rollout"


def test_only_a_reward_that_was_named_is_said_to_be_unused(settings, own, caplog):
    del settings["data"], settings["reward"]
    out = cg.train(settings, rollout=own, steps=1).out
    cg.train(out=out, steps=2, resume=True, rollout=own)
    assert "is not used" not in caplog.text
    cg.train(settings, rollout=own, reward="truncated", steps=2, out=out.with_name("named"))
    assert caplog.text.count("`reward` setting is not used") == 1


def test_a_rollouts_tasks_are_distinct_and_its_parameters_are_set_together(settings, own):
    del settings["data"]
    with cg.Run(settings, rollout=own) as run:
        assert len(run.tasks) == 18
    settings |= {"out": settings["out"].with_name("fewer"), "rollout.count": 10, "rollout.worth": 3}
    out = cg.train(settings, rollout=own).out
    evaluation = document("eval", out, f"rollout={own}", "reward=support:even_ids")
    assert (evaluation["tasks"], evaluation["reward"]) == (1, 3)
    with pytest.raises(cg.InputError, match="Did you mean 'count'"):
        cg.train(settings, rollout={"use": own, "cuont": 3}, out=out.with_name("typo"))


def test_an_own_loop_cannot_play_an_environment_on_the_wrong_tasks(tiny, tmp_path):
    run = cg.Run(model=tiny, out=tmp_path / "run")
    with pytest.raises(cg.InputError, match="has tasks of its own"), run:
        next(run.rollouts(cg.envs.bandit))


def test_a_mix_draws_by_weight_and_reports_each(settings, own):
    mix = {
        "rollout": [own, "single_turn", {"use": "bandit", "count": 40}],
        "rollout.weights": [3, 2, 1],
    }
    out = cg.train(settings, tasks_per_step=6, steps=2, **mix).out
    for line in support.training_lines(out):
        counts = [
            line[f"envs/{name}/episodes/scored"] for name in ("rollout", "single_turn", "bandit")
        ]
        assert counts == [12, 8, 4]
        assert (line["envs/rollout/reward/mean"], line["envs/bandit/episodes/turns"]) == (1, 4)
    assert document("train", "--resume", out, "steps=3", "--trust")["steps"] == 3
    categories = document("eval", out, "--trust")["categories"]
    assert {name: one["tasks"] for name, one in categories.items()} == {
        "bandit": 4,
        "rollout": 2,
        "single_turn": 2,
    }


def test_an_environment_that_gives_no_verdict_has_no_accuracy():
    def group(name, reward):
        task = cg.Task(f"{name}/1", [], environment=name)
        return cg.Group(task, (cg.Episode("", (), reward),))

    whole = evaluation_of([group("a", cg.Reward(1, True)), group("b", cg.Reward(0.5))])
    assert [one.accuracy for one in (whole, *whole.categories.values())] == [None, 1, None]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("rollout=[bandit,shop] rollout.weights=[1]", "list of 2 numbers"),
        ("rollout=[bandit,shop] rollout.weights=[1,0]", "more than 0"),
        ("rollout=[bandit,single_turn]", "single_turn has no tasks"),
        ("rollout=[bandit,shop] rollout.turns=3", "Write a mix as"),
        ("rollout=[bandit,shop] data.train=a.jsonl", "none would play data.train"),
        ("rollout=bandit algorithm=sft guidance=false", "plays no rollout"),
        ("rollout=sudoku rollout.box=7", "rollout.box=7 is not valid"),
        ("rollout=gym", "missing a required argument: 'env'"),
        ("rollout=tools rollout.functions=nowhere.py:f", "does not exist"),
        ("policies.Critic.lr=1", "a word in lower case"),
        ("policies.critic=x", "Write policies.NAME.KEY=VALUE"),
        ("policies.critic.rate=1", "Write policies.NAME.KEY=VALUE"),
        ("policies.critic.lr=1 policies.critic.trainable=false", "does nothing"),
        ("policies.critic.lr=1 algorithm=ppo", "A critic values one policy"),
        ("rollout=debate rollout.agents=[policy,rival]", "no policy 'rival'"),
    ],
)
def test_settings_that_cannot_work_are_refused(tiny, words, cause):
    result = callgrove("train", f"model={tiny}", "--dry-run", *words.split())
    assert result.exit_code == 2
    assert cause in result.stderr


def test_a_run_with_tools_resumes_exactly(settings, tmp_path):
    async def rollout(task, ctx):
        await cg.envs.household(task, ctx)
        await cg.envs.frozen_lake(cg.Task("", support.ask("P_G")), ctx, turns=2, slip=0.5)
        return support.even_ids(task, cg.Episode("", ctx.turns))

    tasks = [
        cg.Task(str(n), support.ask(f"{n}"), extra={"rooms": {}, "goal": {}}) for n in range(4)
    ]
    settings |= {"data": tasks, "rollout": rollout, "algorithm": "gigpo", "eval.every": 0}
    whole = cg.train(settings, out=tmp_path / "whole")
    cg.train(settings, steps=1)
    assert support.weights(cg.train(settings, resume=True).out) == support.weights(whole.out)


def test_play_by_hand_and_by_a_model(tiny, tmp_path):
    file = support.write_lines(tmp_path / "lakes.jsonl", [{"prompt": "P_G\nO__"}])
    words = ["play", "frozen_lake", f"model={tiny}", f"data.train={file}", "sampling.max_tokens=2"]
    shown = CliRunner().invoke(app, [*words, "--by-hand"], input="hm,\\\nright\nright\n").stdout
    assert shown.count("Walk to the goal") == 1
    assert shown.index("P _ G") < shown.index("> hm") < shown.index("_ P G")
    assert shown.endswith("Reward 1, right, in 2 turns.\nBy step: 0 1\n")
    cut = CliRunner().invoke(app, [*words, "--by-hand"], input="right\n")
    assert (cut.exit_code, "The input ended" in cut.stderr) == (2, True)
    assert document(*words) | {"reply": None} == {
        "reply": None,
        "error": "out of turns",
        "task": "0",
        "reward": 0,
        "correct": False,
        "turns": 4,
        "ended": "turns",
    }
    assert "There is no task '1'" in callgrove(*words, "--task", "1").stderr


def test_signs_of_collapse():
    def groups(*replies):
        return [
            cg.Group(
                cg.Task(str(n), []), tuple(cg.Episode("", (support.turn([n], ids),)) for ids in own)
            )
            for n, own in enumerate(replies)
        ]

    assert prompt_dependence(groups([[1, 9], [1, 9]], [[2, 9], [2, 9]])) == 1
    assert prompt_dependence(groups([[1, 9], [1, 9]], [[1, 9], [1, 9]])) == 0
    assert prompt_dependence(groups([[1, 9], [2, 9]], [[3, 9], [4, 9]])) == 0
    assert prompt_dependence(groups([[1], [2]])) is None
    steps = [("wall", 1), ("wall", 1), ("open", 1), ("wall", 2)]
    turns = (
        support.turn([0], [move], added_messages=tuple(support.ask(seen))) for seen, move in steps
    )
    assert list(repeats(cg.Episode("", tuple(turns)))) == [True, False, False]


def test_a_mix_does_not_go_on_without_one_of_its_environments(settings):
    with pytest.raises(cg.InputError, match="No held-out task of single_turn"):
        cg.train(settings, rollout=[{"use": "bandit", "count": 40}, "single_turn"], reward="calls")


def test_a_policy_that_never_speaks_is_reported(settings, caplog):
    cg.train(settings, policies={"idle": {}}, steps=1)
    assert "no recent turn was by the policy idle" in caplog.text
