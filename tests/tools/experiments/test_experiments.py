import json
import statistics
from pathlib import Path

import pytest
import support

import callgrove as cg
from callgrove.config.overrides import flatten
from callgrove.runs.episodes import rows_of
from callgrove.tools.experiments import sweep
from callgrove.tools.experiments.compare import paired
from callgrove.util.storage import to_json

TOOLS = [support.tool(name, city="string") for name in ("weather", "time")]
RIGHT = 'weather(city="Oslo")'


def words(settings):
    return [f"{key}={value}" for key, value in flatten(settings).items()]


def rows(*replies):
    def group(number, text):
        task = cg.Task(str(number), (), TOOLS, [cg.ToolCall("weather", {"city": "Oslo"})])
        if text is None:
            return cg.Group(task, (), (cg.Episode("e", (), error="It failed."),))
        reward = cg.Reward(float(text == RIGHT), text == RIGHT)
        return cg.Group(task, (cg.Episode("e", support.episode(text, TOOLS).turns, reward),))

    return [
        json.loads(to_json(row)) for row in rows_of([group(*one) for one in enumerate(replies)])
    ]


def test_tasks_are_paired_and_errors_are_told_apart():
    before = rows(*["Hm."] * 10, *['time(city="Oslo")'] * 10, *[RIGHT] * 20, None)
    after = rows(*[RIGHT] * 38, *['weather(city="Rome")'] * 2, RIGHT)
    found = paired(before, after[::-1])
    assert (found["tasks"], found["unpaired"], len(found["fixed"])) == (40, 1, 20)
    assert [one["task"] for one in found["broken"]] == ["38", "39"]
    # Gains of 1 on 20 tasks, 0 on 18 and -1 on 2 have a standard error of 0.0944.
    assert found["accuracy"]["interval"] == pytest.approx((0.265, 0.635), abs=1e-3)
    errors = {"a": {"no call": 10, "wrong tool": 10}, "b": {"wrong arguments": 2}}
    assert found["by_tool"] == {"weather": {"tasks": 40, **errors}}


def test_stored_and_fresh_comparisons_agree(settings, tmp_path):
    rows = [{"messages": support.ask(f"hello {n}")} for n in range(50)]
    data = {"train": support.write_lines(tmp_path / "more.jsonl", rows), "held_out": 32}
    result = cg.train(settings, data=data, steps=6)
    stored = support.callgrove("compare", f"{result.out}@0", result.out, "--json")
    fresh = support.callgrove("compare", settings["model"], result.out, "--trust", "--json")
    assert "no model is loaded" in stored.stderr
    assert "no model is loaded" not in fresh.stderr
    assert json.loads(stored.stdout) == (found := json.loads(fresh.stdout))
    assert (found["accuracy"]["a"], found["accuracy"]["b"]) == (
        result.eval_before,
        result.eval_after,
    )
    assert found["reward"]["difference"] != 0
    # With no other run to go by, the tasks are still this one's.
    start = support.document("compare", settings["model"], f"{result.out}@0", "--trust")
    assert (start["tasks"], start["accuracy"]["b"]) == (32, result.eval_before)
    assert "paired 95%" in support.callgrove("compare", f"{result.out}@0", result.out).stdout


def test_a_sweep_resumes_grows_and_gives_mean_and_spread(settings, monkeypatch):
    command = "sweep", *words(settings | {"steps": 2}), "--over", "optim.lr=0.001,0.02"
    started = []

    def train(config, *, resume):
        def stop(line):
            if len(started) == 2:
                raise KeyboardInterrupt

        started.append(resume)
        cg.train(config, resume=resume, on_step=stop)

    monkeypatch.setattr(sweep, "train", train)
    assert support.callgrove(*command).exit_code == 1
    found = support.document(*command, "--seeds", 2)
    assert started == [False, False, True, False, False]
    assert [row["settings"] for row in found["rows"]] == [
        {"optim.lr": "0.001"},
        {"optim.lr": "0.02"},
    ]
    for row in found["rows"]:
        values = [support.evaluation_lines(run)[-1]["eval/accuracy"] for run in row["runs"]]
        assert (row["mean"], row["std"]) == (statistics.fmean(values), statistics.stdev(values))
        assert len({support.weights(run) for run in row["runs"]}) == 2
        assert support.training_lines(row["runs"][0])[-1]["lr"] == float(
            row["settings"]["optim.lr"]
        )
    assert "has steps=2, and not 5" in support.callgrove(*command, "steps=5").stderr


def test_a_sweep_is_checked_before_any_run_and_outlasts_one_that_fails(settings, tmp_path):
    wrong = support.callgrove("sweep", *words(settings), "--over", "group_size=4,1")
    assert wrong.exit_code == 2
    assert "With group_size=1:" in wrong.stderr
    assert not settings["out"].exists()
    (tmp_path / "bad.py").write_text("def reward(task, episode):\n    return 1 / 0\n")
    rewards = f"reward={tmp_path / 'bad.py'},support:even_ids"
    result = support.callgrove("sweep", *words(settings), "--over", rewards, "--json")
    assert result.exit_code == 1
    assert [len(row["values"]) for row in json.loads(result.stdout)["rows"]] == [0, 1]


def test_a_sweep_does_not_mix_results_of_an_edited_reward(settings, tmp_path):
    file = tmp_path / "swept.py"
    command = "sweep", *words(settings | {"steps": 1, "reward": f"{file}:reward"}), "--over"
    file.write_text("def reward(task, episode):\n    return episode.tokens > 1\n")
    support.document(*command, "optim.lr=0.001")
    file.write_text("def reward(task, episode):\n    return episode.tokens > 100\n")
    assert "the reward has changed" in support.callgrove(*command, "optim.lr=0.001,0.002").stderr


def test_an_edited_reward_is_not_credited_to_the_model(settings, tmp_path):
    file = tmp_path / "edited.py"
    for value, steps in ((0, 1), (1, 2)):
        file.write_text(f"def reward(task, episode): return {value}")
        out = cg.train(settings, reward=file, steps=steps, resume=steps > 1).out
    assert support.document("compare", f"{out}@0", out, "--trust")["reward"]["difference"] == 0


def test_runs_that_join_a_sweep_of_the_first_release_are_like_its_own(settings):
    command = "sweep", *words(settings | {"steps": 1}), "--over", "optim.lr=0.01"
    support.document(*command)
    record = json.loads((file := settings["out"] / "sweep.json").read_text())
    del record["defaults"]  # That release did not write them.
    file.write_text(json.dumps(record))
    for seeds in (2, 3):
        (row,) = support.document(*command, "--seeds", seeds)["rows"]
        assert 'algorithm = "grpo"' in Path(row["runs"][-1], "config.toml").read_text()
