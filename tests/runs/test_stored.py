"""What a run stores is checked before it is used, and is not taken for the user's own choice."""

import datetime
import json
import os
import pty
import signal
import subprocess
import sys
import tomllib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import support
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.utils import chat_template_utils

import callgrove as cg
from callgrove.chat.template import ChatTemplate
from callgrove.config import Function
from callgrove.errors import Interrupted
from callgrove.runs.checkpoints import Checkpoints
from callgrove.runs.folder import RunFolder
from callgrove.runs.user_code import module_hashes
from callgrove.training.measuring import Measurement
from callgrove.training.setup import prepare


def flip_a_bit(file, at=-1):
    content = bytearray(file.read_bytes())
    content[at] ^= 1
    file.write_bytes(content)


def test_one_changed_bit_in_any_file_of_a_checkpoint_is_refused(settings):
    out = cg.train(settings, algorithm="ppo", steps=1).out
    checkpoints = Checkpoints(RunFolder(out))
    files = [file for file in checkpoints.path(1).rglob("*") if file.is_file()]
    files.sort(key=lambda file: file.suffix != ".safetensors")  # No parser would notice in these.
    assert len(files) > 15
    for file in files:
        is_progress = file.name == "progress.json"
        at = file.read_bytes().index(b'"tasks_taken": 2') + 15 if is_progress else -1
        flip_a_bit(file, at)
        with pytest.raises(cg.InputError, match=f"{file} has changed since it was saved"):
            cg.train(settings, algorithm="ppo", resume=True)
        flip_a_bit(file, at)
    assert cg.train(settings, algorithm="ppo", resume=True).steps == 3


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("label", ["", "/model", "@1"])
def test_changed_weights_are_refused_wherever_they_are_loaded(settings, tmp_path, rank, label):
    kept = {"every": 1, "keep": 1, "keep_weights": 2}
    out = cg.train(settings, checkpoint=kept, lora={"rank": rank}).out
    home = out / "checkpoints/step-000001" if label == "@1" else out
    assert not (home / "progress.json").exists()
    flip_a_bit(file := next(home.glob("model/*.safetensors")))
    for words in (
        ["eval", f"{out}{label}", "--trust"],
        ["chat", f"{out}{label}"],
        ["export", f"{out}{label}", "--out", tmp_path / "export"],
        ["train", f"model={out}{label}", f"out={tmp_path / 'next'}"],
    ):
        refused = support.callgrove(*words)
        assert (refused.exit_code, f"{file} is missing, or has changed" in refused.stderr) == (
            2,
            True,
        )


def test_a_changed_bit_in_an_earlier_stage_beneath_an_adapter_is_refused(settings, tmp_path):
    first = cg.train(settings, out=tmp_path / "first").out
    out = cg.train(settings, model=first, lora={"rank": 4}, steps=1).out
    flip_a_bit(first / "model/tokenizer.json")
    with pytest.raises(cg.InputError, match="has changed since it was saved"):
        cg.train(settings, model=first / "model", lora={"rank": 4}, resume=True)
    assert "has changed" in support.callgrove("export", out, "--out", tmp_path / "export").stderr


@pytest.mark.parametrize("key", ["model", "critic.model"])
def test_a_lora_run_is_not_resumed_on_a_base_that_was_trained_further(settings, tmp_path, key):
    base = cg.train(settings, steps=1, out=tmp_path / "base").out
    own = settings | {"algorithm": "ppo", "lora": {"rank": 2}, key: base}
    cg.train(own, steps=1)
    cg.train(settings, out=base, resume=True)
    with pytest.raises(cg.InputError, match="has since changed"):
        cg.train(own, resume=True)


IN_A_TERMINAL = """
import fcntl, json, os, signal, sys, termios
import callgrove as cg

if sys.argv[2] == "controlling":
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
steps = []

def loss(inputs):
    if len(steps) == 1 and "closed" not in os.environ:
        os.environ["closed"] = "1"
        print("close now", flush=True)
        try:
            os.read(0, 1)
        except OSError:
            pass
        if sys.argv[2] == "controlling":
            while not os.path.samestat(os.fstat(1), os.stat(os.devnull)):
                pass
            print("to nobody", flush=True)
    return cg.losses.clipped(inputs)

cg.train(json.loads(sys.argv[1]), loss=loss, on_step=steps.append)
"""


@pytest.mark.parametrize(
    "terminal", ["controlling", pytest.param("with no signal", marks=pytest.mark.slow)]
)
def test_closing_the_terminal_saves_the_step_in_hand(settings, terminal):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", IN_A_TERMINAL, json.dumps(settings, default=str), terminal]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen(
        command,
        cwd=support.ROOT / "tests",
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
        **streams,
    )
    try:
        os.close(theirs)
        with open(ours, "rb") as screen:
            assert any(b"close now" in line for line in screen)
        process.wait(timeout=120)
    finally:
        process.kill()
    assert Checkpoints(RunFolder(settings["out"])).latest().step == 2


@pytest.mark.parametrize(("before", "steps"), [(signal.SIG_DFL, 1), (signal.SIG_IGN, 3)])
def test_a_hangup_saves_and_stops_unless_under_nohup(settings, before, steps):
    def hang_up(line):
        assert signal.getsignal(signal.SIGHUP) != signal.SIG_DFL
        signal.raise_signal(signal.SIGHUP)

    original = signal.signal(signal.SIGHUP, before)
    try:
        with suppress(Interrupted):
            cg.train(settings, on_step=hang_up)
    finally:
        assert signal.signal(signal.SIGHUP, original) == before
    assert Checkpoints(RunFolder(settings["out"])).latest().step == steps


@pytest.mark.parametrize("algorithm", ["grpo", "dpo"])
def test_a_stop_during_an_evaluation_waits_for_one_layer(
    settings, given, tmp_path, monkeypatch, algorithm
):
    own = (given if algorithm == "dpo" else settings) | {"algorithm": algorithm, "eval.every": 1}
    whole, layers, forward = cg.train(own, out=tmp_path / "whole").out, [], LlamaMLP.forward

    def counted(module, hidden):
        if (own["out"] / "metrics.jsonl").exists() and support.last_step(own["out"]):
            layers.append(signal.raise_signal(signal.SIGTERM))
        return forward(module, hidden)

    with monkeypatch.context() as patch:
        patch.setattr(LlamaMLP, "forward", counted)
        with pytest.raises(KeyboardInterrupt, match="after step 1"):
            cg.train(own)
    assert len(layers) == 1
    out = cg.train(own, resume=True).out
    assert support.weights(out) == support.weights(whole)
    assert support.evaluation_lines(out) == support.evaluation_lines(whole)


DATED = (
    "{% if date_string is not defined %}{% set date_string = strftime_now('%d %b %Y') %}{% endif %}"
    "{{ date_string }} " + support.CHATML
)


def set_clock(monkeypatch, day):
    class Clock(datetime.datetime):
        now = today = classmethod(lambda cls: cls(2031, 3, day))

    class Calendar(datetime.date):
        today = classmethod(lambda cls: datetime.date(2031, 3, day))

    monkeypatch.setattr(chat_template_utils, "datetime", Clock)
    monkeypatch.setattr(prepare, "date", Calendar)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_templates_date_is_the_runs_first_day(settings, monkeypatch, workers):
    settings |= {"chat.template": DATED, "cluster.rollout_workers": workers}
    set_clock(monkeypatch, 4)
    out = cg.train(settings, steps=2, on_step=lambda line: set_clock(monkeypatch, 5)).out
    cg.train(settings, resume=True)
    files = list(out.glob("episodes/*.jsonl"))
    prompts = [row["turns"][0]["added_ids"] for file in files for row in support.read_lines(file)]
    assert {support.tokenizer().decode(ids)[:11] for ids in prompts} == {"04 Mar 2031"}
    assert "04 Mar 2031" in support.callgrove("play", out, "--trust").stdout
    after = support.evaluation_lines(out)[-1]["eval/reward"]
    assert support.document("eval", out, "--trust")["reward"] == after


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%A, %B %-d, %Y at %H:%M", "100%% %%d %e"])
def test_the_day_is_written_as_strftime_writes_it(form):
    tokenizer = support.tokenizer(f"\n{{{{ strftime_now({form!r}) }}}}|{support.CHATML}")
    template = ChatTemplate(tokenizer, day=(day := datetime.date(2031, 3, 4)))
    assert template.render(support.ask("hello"), []).text.startswith(f"\n{day.strftime(form)}|")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A reward with a helper that has a helper, and an agent whose import is inside it."""
    files = {
        "reward.py": "import scales\n\ndef reward(task, episode):\n    return scales.of(episode)\n",
        "scales.py": "from sizes import deep\n\ndef of(e):\n    return len(e.turns) * deep.K\n",
        "sizes/__init__.py": "",
        "sizes/deep.py": "from .deeper import K\n",
        "sizes/deeper.py": "K = 0.1\n",
        "agent.py": "def run(task):\n    import wording\n",
        "wording.py": "TEXT = 'hello'\n",
        "unused.py": "",
    }
    (folder := tmp_path / "project" / "sizes").mkdir(parents=True)
    for name, text in files.items():
        (folder.parent / name).write_text(text)
    monkeypatch.chdir(folder.parent)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield folder.parent
    for name in ("scales", "sizes", "sizes.deep", "sizes.deeper"):
        sys.modules.pop(name, None)


def edit(file):
    file.write_text(file.read_text() + "OTHER = 2\n")


@pytest.mark.parametrize(
    "setting",
    [
        {"use": "agent", "function": "agent.py:run"},
        {"use": "agent", "function": "agent:run"},
        {"use": "program", "command": "python agent.py --quick"},
        {"use": "program", "command": ["python", "agent.py"]},
        {"use": "program", "command": "python -m agent"},
        {"use": "mix", "of": ["single_turn", {"use": "tool_loop", "functions": ["agent.py"]}]},
    ],
)
def test_the_files_behind_a_parameter_are_found(project, setting):
    assert [Path(file).name for file in module_hashes(Function(**setting))] == [
        "agent.py",
        "wording.py",
    ]


def test_the_files_behind_a_notebooks_function_are_found(project):
    sys.path.append(str(project))
    exec("import scales\ndef reward(task, episode): return scales.of(episode)", cell := {})
    assert str(project / "sizes/deeper.py") in module_hashes(Function(use=cell["reward"]))


def test_a_resume_names_and_records_an_edited_helper(settings, project, caplog):
    out = cg.train(settings, reward="reward.py", steps=1).out
    edit(project / "unused.py")
    cg.train(settings, reward="reward.py", steps=2, resume=True)
    assert "began with" not in caplog.text
    edit(project / "sizes/deeper.py")
    cg.train(settings, reward="reward.py", resume=True)
    assert f"began with: {project / 'sizes/deeper.py'} changed" in caplog.text
    assert [one["first_step"] for one in RunFolder(out).info()["functions"]["reward"]] == [1, 3]


def test_a_sweep_refuses_a_helper_that_was_edited_since_or_during_it(settings, project):
    (project / "reward.py").write_text(
        (project / "reward.py").read_text()
        + "\ndef editing(task, episode):\n    open('scales.py', 'a').write('#')\n    return 1\n"
    )
    (project / "run.json").write_text(json.dumps(settings | {"steps": 1}, default=str))
    command = ["sweep", "run.json", "reward=reward.py", "--over"]
    support.document(*command, "optim.lr=0.01")
    edit(project / "sizes/deeper.py")
    refused = support.callgrove(*command, "optim.lr=0.01,0.02")
    assert (refused.exit_code, "deeper.py" in refused.stderr) == (2, True)
    refused = support.callgrove(*command, "seed=1,2", "reward=reward.py:editing", "out=other")
    assert "scales.py has been edited during the sweep" in refused.stderr


def test_a_sweep_stores_no_key_and_still_resumes(settings, project):
    (project / "paid.py").write_text("def reward(task, episode, api_key):\n    return 1\n")
    (project / "run.json").write_text(json.dumps(settings | {"steps": 1}, default=str))
    command = ["sweep", "run.json", "reward=paid.py", "reward.api_key=made-up-7f3a9c1e", "--over"]
    support.document(*command, "seed=1")
    assert "7f3a9c1e" not in (settings["out"] / "sweep.json").read_text()
    assert len(support.document(*command, "seed=1,2")["rows"][0]["values"]) == 2


def stored(out):
    return RunFolder(out).settings()


def test_a_stored_config_derives_its_values_afresh(given, wide, tmp_path):
    def pairs(count):
        rows = [{"prompt": f"hi {n}", "chosen": "city", "rejected": "room"} for n in range(count)]
        return support.write_lines(tmp_path / f"{count}.jsonl", rows)

    own = {key: given[key] for key in ("model", "device", "tasks_per_step")} | {"algorithm": "dpo"}
    first = cg.train(own, data=pairs(20), out=tmp_path / "first").out
    assert cg.train(out=first, resume=True).steps == 3
    changes = {"data.train": pairs(50), "algorithm": "sft", "lora.rank": 2, "model": wide}
    fresh = stored(cg.train(own, **changes, out=tmp_path / "fresh").out)
    assert (fresh["steps"], fresh["loss"]["use"]) == (6, "nll")
    assert fresh["optim"]["lr"] != stored(first)["optim"]["lr"]
    file = first / "config.toml"
    for number, source in enumerate([file, tomllib.loads(file.read_text())]):
        out = cg.train(source, **changes, out=tmp_path / str(number)).out
        assert stored(out) == fresh | {"out": str(out)}


def test_a_stored_config_splits_other_data_afresh(settings, tmp_path):
    first = cg.train(settings, steps=1).out
    other = support.write_lines(tmp_path / "more.jsonl", [{"prompt": f"{n}"} for n in range(70)])
    again = cg.train(first / "config.toml", data=other, out=tmp_path / "again").out
    assert [stored(out)["data"]["held_out"] for out in (first, again)] == [2, 7]
    assert stored(again)["steps"] == 1


def test_a_stored_config_keeps_what_was_given_or_edited(given, tmp_path):
    first = cg.train(given, algorithm="dpo").out
    (file := tmp_path / "mine.toml").write_text(
        (first / "config.toml").read_text().replace("\nsteps = 3\n", "\nsteps = 2\n", 1)
    )
    again = stored(cg.train(file, out=tmp_path / "again").out)
    assert (again["steps"], again["data"]["held_out"], again["optim"]["lr"]) == (2, 6, 0.02)


def test_resuming_until_an_earlier_step_is_refused(settings):
    out = cg.train(settings).out
    before = (out / "config.toml").read_text(), (out / "run.json").read_text()
    with pytest.raises(
        cg.InputError, match="finished 3 steps, and cannot be resumed until steps=2"
    ):
        cg.train(settings, steps=2, resume=True)
    assert ((out / "config.toml").read_text(), (out / "run.json").read_text()) == before


def test_an_adapter_samples_alike_in_bf16_on_a_worker_and_as_a_teammate(settings):
    settings |= {"precision": "bf16", "steps": 1}
    out = cg.train(settings, lora={"rank": 4}, optim={"lr": 1e-4}).out

    def logprobs(policy="policy", **more):
        async def rollout(task, ctx):
            await ctx.chat(task.messages, policy=policy, temperature=0)
            return 0.0

        measurement = Measurement.of(str(out), {"rollout": rollout, **more}, trust=True)
        groups = replace(measurement, tasks=measurement.tasks[:1]).take()[1]
        return groups[0].episodes[0].turns[0].logprobs

    team = {"mate": {"model": str(out / "model"), "trainable": False}}
    elsewhere = logprobs(sampler={"replicas": 1}), logprobs("mate", policies=team)
    assert elsewhere == (logprobs(),) * 2


def test_an_adapter_is_evaluated_in_bf16_as_it_was_in_training(settings):
    settings |= {"precision": "bf16", "lora": {"rank": 4}, "optim": {"lr": 1e-4}}
    heard = []

    def reward(task, episode):
        heard.append((task.id, episode.turns[0].logprobs))
        return support.even_ids(task, episode)

    out = cg.train(settings, reward=reward).out
    trained = sorted(heard[-2:])
    assert trained != sorted(heard[:2])
    measured = Measurement.of(str(out), {"reward": reward}).take()[1]
    assert sorted((g.task.id, g.episodes[0].turns[0].logprobs) for g in measured) == trained
