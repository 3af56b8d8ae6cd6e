"""What a user's own code sees of a run, and how it chooses the best step."""

import time

import pytest
import support

import callgrove as cg
from callgrove.runs.checkpoints import Checkpoints, locate_model
from callgrove.runs.folder import RunFolder
from callgrove.training import progress

HTML = "<img src=x onerror=alert(1)>"


def scheduled(settings, **series):
    """A reward whose value and parts, in evaluation, are these for each step."""

    def reward(task, episode):
        if episode.turns[0].temperature:
            return support.even_ids(task, episode)
        now = {key: values[support.last_step(settings["out"])] for key, values in series.items()}
        return cg.Reward(now.pop("value"), None, now)

    return reward


def best(out):
    return int(locate_model(f"{out}@best").split("step-")[-1].split("/")[0])


@pytest.mark.parametrize(
    ("chosen", "step", "steps"),
    [
        ({}, 1, 3),
        ({"metric": "reward/tidy"}, 3, 5),
        ({"metric": "eval/reward/tidy", "goal": "min"}, 2, 4),
    ],
)
def test_the_metric_chooses_the_best_and_when_to_stop(settings, chosen, step, steps):
    reward = scheduled(settings, value=[0, 9, 1, 1, 1, 1, 1], tidy=[0, 2, 1, 5, 3, 3, 3])
    chosen |= {"every": 1, "patience": 2}
    result = cg.train(settings, steps=6, reward=reward, eval=chosen, checkpoint={"keep": 1})
    assert (best(result.out), result.steps) == (step, steps)


def test_a_misspelt_metric_is_refused_before_training_and_can_be_mended(settings):
    for resume in (False, True):
        with pytest.raises(cg.InputError, match="Did you mean 'reward'"):
            cg.train(settings, eval={"metric": "rewrd", "every": 3}, resume=resume)
    assert not support.training_lines(settings["out"])
    assert best(cg.train(settings, eval={"metric": "reward"}, resume=True).out) == 3
    with pytest.raises(cg.InputError, match="cannot be resumed"):
        cg.train(settings, eval={"metric": "reward", "goal": "min"}, resume=True)


def test_the_training_batch_ranks_nothing(settings):
    with (
        pytest.raises(cg.InputError, match="figure of the training batch"),
        cg.Run(settings, eval={"metric": "reward/mean"}) as run,
    ):
        run.train_step()


def test_a_loops_own_number_can_be_the_metric(settings):
    chosen = {"metric": "my_loss", "patience": 2}
    with cg.Run(settings, steps=9, eval=chosen, checkpoint={"keep": 1}) as run:
        for step in run.steps():
            run.train_step()
            run.log({"my_loss": abs(step - 2)})
    assert (best(settings["out"]), run.step) == (2, 4)


def test_on_step_sees_each_step_once_with_its_evaluation_and_can_stop(settings, tmp_path):
    seen = []
    cg.train(settings, eval={"every": 2}, on_step=lambda line: seen.append(line) or True)
    assert [(line["step"], "loss" in line, "eval/reward" in line) for line in seen] == [
        (1, True, False),
        (2, True, True),
        (3, True, True),
    ]
    assert seen[-1]["eval/reward"] == support.evaluation_lines(settings["out"])[-1]["eval/reward"]
    result = cg.train(settings, out=tmp_path / "short", on_step=lambda line: cg.STOP)
    assert (result.steps, RunFolder(result.out).status()) == (1, "finished")
    assert result.eval_after is not None


@pytest.mark.parametrize("before_the_update", [False, True])
def test_an_evaluation_that_is_asked_for_is_recorded_at_its_weights(settings, before_the_update):
    asked = {}
    with cg.Run(
        settings, steps=4, eval={"every": 0}, data={"train": settings["data"], "held_out": 6}
    ) as run:
        for step in run.steps():
            if before_the_update:
                asked[step - 1] = run.evaluate().reward
            run.train_step()
            if not before_the_update:
                asked[step] = run.evaluate().reward
            run.evaluate(tasks=run.tasks[:1])
    folder = RunFolder(settings["out"])
    assert {step: one.reward for step, one in folder.evaluations().items()} == asked
    assert best(folder.path) == folder.best_step()
    assert cg.evaluate(f"{folder.path}@best").reward == asked[folder.best_step()]


def test_an_evaluation_of_other_weights_or_another_rollout_is_not_recorded(settings):
    async def other(task, ctx):
        await ctx.chat(task.messages)
        return 7.0

    with cg.Run(settings) as run:
        for groups in run.rollouts():
            run.update(examples := run.advantages(groups))
            run.evaluate()
            run.update(examples)
            if run.step:
                run.evaluate(other)
    assert {s: e.reward < 7 for s, e in RunFolder(run.result.out).evaluations().items()} == {
        0: True,
        3: True,
    }


def test_a_named_checkpoint_is_kept(settings):
    with cg.Run(settings, steps=4, checkpoint={"every": 1, "keep": 1}) as run:
        for step in run.steps():
            if step == 3:
                run.save("before")
            run.train_step()
            if step == 2:
                run.save("warm")
        with pytest.raises(cg.InputError, match="cannot be named"):
            run.save("best")
    assert Checkpoints(RunFolder(settings["out"])).steps() == [2, 4]
    for name in ("warm", "before"):
        assert locate_model(f"{settings['out']}@{name}").endswith("step-000002/model")


def test_tasks_are_loaded_and_evaluated_with_no_run(tiny, tmp_path):
    tools = [support.tool("f", city="string")]
    answer = [{"name": "f", "arguments": {"city": HTML}}]
    rows = [
        {"id": f"t{n}", "prompt": f"{HTML} {n}", "tools": tools, "answer": answer} for n in range(4)
    ]
    tasks = cg.load_tasks(support.write_lines(tmp_path / "tasks.jsonl", rows))
    assert tasks == cg.load_tasks(tasks) == cg.load_tasks(rows)
    found = cg.evaluate(tiny, tasks[:3], sampling={"max_tokens": 2}, device="cpu")
    assert (found.accuracy, [group.task for group in found.groups]) == (0, tasks[:3])
    errors = found.table().errors()
    assert [(row["task"], row["error"]) for row in errors] == [
        (f"t{n}", "cut off") for n in range(3)
    ]
    for shown in (errors, errors[:1], found.groups[0], found.groups[0].episodes[0]):
        assert ("&lt;img" in shown._repr_html_(), "<img" in shown._repr_html_()) == (True, False)
    assert "0.0%" in found._repr_html_()


def test_only_a_notebook_trains_beside_a_run_that_is_there(settings, monkeypatch):
    first = cg.train(settings, steps=1)
    with pytest.raises(cg.InputError, match="already holds a run"):
        cg.train(settings, steps=1)
    monkeypatch.setattr("builtins.__IPYTHON__", True, raising=False)
    assert cg.train(settings, steps=2).out.name == "run-2"
    assert len(support.training_lines(first.out)) == 1


def test_long_work_reports_the_time_left(capsys, monkeypatch):
    assert progress.describe_progress(10, 40, 30) == "10/40 in 0:30, about 1:30 left"
    assert progress.describe_progress(0, 40, 4000) == "0/40 in 1 h 6 min"
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.01)
    with progress.progress("Working", 4) as advance:
        advance(1)
        while "Working: 1/4" not in capsys.readouterr().err:
            time.sleep(0.01)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("learning_rate", "optim.lr"),
        ("critic.learning_rate", "critic.lr"),
        ("optim.beta", "optim.betas"),
        ("num_generations", "group_size"),
        ("actor_rollout_ref.actor.optim.lr", "optim.lr"),
        ("actor_rollout_ref.rollout.n", "group_size"),
        ("data.max_response_length", "sampling.max_tokens"),
        ("algorithm.adv_estimator", "algorithm"),
    ],
)
def test_another_trainers_name_gets_ours_as_the_suggestion(theirs, ours):
    said = support.callgrove("train", f"{theirs}=1").stderr
    assert f"Unknown setting '{theirs}'. Did you mean '{ours}'?" in said


def test_every_suggested_name_is_a_setting():
    from callgrove.config import foreign_names, keys

    assert {key for key in foreign_names._THEIRS if not key.startswith("loss.")} <= set(keys())
