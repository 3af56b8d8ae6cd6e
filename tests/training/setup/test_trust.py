"""Opening someone else's run or model runs no code."""

import json
import shutil
import tomllib
from functools import partial
from pathlib import Path

import pytest
import support
import tomli_w

import callgrove as cg
from callgrove.models.loading import ModelSpec, load_model
from callgrove.models.memory.budgets import count_parameters
from callgrove.models.metadata import REMOTE_CODE, load_architecture
from callgrove.runs.folder import RunFolder
from callgrove.training.setup.components import components_of
from callgrove.training.setup.reopening import reopened
from callgrove.training.setup.resolving import storable

CODE = """
import pathlib, transformers
from callgrove.chat.parsing import auto as parser

pathlib.Path(__file__).with_name("ran").touch()

def reward(task, episode, bonus=0, cap=1):
    return bonus if cap is None else 0

def load_model(name, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(name, **options)
"""


@pytest.fixture
def run(settings):
    return cg.train(settings, reward="truncated", steps=1).out


@pytest.fixture
def code(tmp_path):
    (file := tmp_path / "theirs.py").write_text(CODE)
    return file


def edit(run, **changes):
    file = run / "config.toml"
    file.write_text(tomli_w.dumps(tomllib.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("command", "role"),
    [
        ("eval RUN", "reward"),
        ("play RUN/model", "reward"),
        ("compare RUN@0 RUN seed=1", "reward"),
        ("train --resume RUN", "reward"),
        ("train --resume --dry-run RUN", "reward"),
        ("chat RUN", "parser"),
        ("serve RUN", "parser"),
        ("export RUN --out RUN-export", "load_model"),
    ],
)
def test_no_command_loads_what_only_the_run_names(run, code, command, role):
    edit(run, **{role: {"use": f"{code}:{role}"}})
    words = command.replace("RUN", str(run)).split()
    refused = support.callgrove(*words)
    assert (refused.exit_code, code.with_name("ran").exists()) == (2, False)
    assert f"{role}={code}:{role}" in refused.stderr
    if words[0] != "serve":  # It would not return.
        assert support.callgrove(*words, "--trust").exit_code == 0
        assert code.with_name("ran").exists()


def test_ones_own_run_needs_no_trust_until_its_code_changes(settings, code, tmp_path):
    (helper := tmp_path / "helper_of_theirs.py").write_text("")
    code.write_text(CODE + "import helper_of_theirs")
    run = cg.train(settings, reward=f"{code}:reward", steps=1).out
    moved = shutil.copytree(run, tmp_path / "moved")
    assert cg.train(out=moved, resume=True, steps=2).steps == 2
    assert [support.callgrove("eval", one).exit_code for one in (run, moved)] == [0, 0]
    helper.write_text("EDITED = True")
    assert "have changed since you made it" in support.callgrove("eval", moved).stderr
    cg.train(out=moved, resume=True, steps=3, trust=True)
    assert support.callgrove("eval", moved).exit_code == 0


def test_anothers_run_stays_anothers(settings, code, tmp_path, monkeypatch):
    run = cg.train(settings, reward=f"{code}:reward", steps=1).out
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    assert "--trust" in support.callgrove("eval", run).stderr
    cg.train(out=run, resume=True, steps=2, trust=True)
    assert "--trust" in support.callgrove("eval", run).stderr


def test_resuming_does_not_vouch_for_a_rollout_put_into_run_json(run, code):
    history = RunFolder(run).info()["functions"]
    history["rollout"].append(history["rollout"][0] | {"name": f"{code}:reward"})
    RunFolder(run).note(functions=history)
    cg.train(out=run, resume=True, steps=2)
    assert f"rollout={code}:reward" in support.callgrove("eval", run).stderr


def test_the_rollout_that_run_json_names_is_checked_too(run, code):
    RunFolder(run).note(functions={"rollout": [{"name": f"{code}:reward"}]})
    assert f"rollout={code}:reward" in support.callgrove("eval", run).stderr
    assert not code.with_name("ran").exists()


@pytest.mark.parametrize(
    "stored",
    [
        {"rollout": "program", "rollout.run": "sh theirs.sh"},
        {"rollout": "tools", "rollout.mcp": ["theirs"]},
        {"rollout": "agent", "rollout.function": "os:system"},
        {"rollout": "coding", "rollout.sandbox": "unsafe"},
        {"rollout": ["sudoku", {"use": "gym", "env": "theirs:Env"}]},
        {"reward": "judge", "reward.url": "http://theirs.invalid"},
        {"reward": "http://theirs.invalid"},
        {"reward": ["calls", "theirs.py:reward"]},
        {"optimizer": "theirs:make"},
        {"log.to": "wandb"},
        {"sampler.python": "theirs"},
        {"sampler.args": "--trust-remote-code"},
        {"cluster.address": "theirs.invalid:1"},
    ],
    ids=str,
)
def test_commands_and_addresses_count_as_code(stored):
    folder, config = RunFolder("theirs"), cg.Config(**stored)
    with pytest.raises(cg.InputError, match="--trust"):
        reopened(folder, config, {"steps": 5})
    for opened in (reopened(folder, config, stored), reopened(folder, config, {}, trust=True)):
        assert storable(opened) == storable(config)


def test_naming_a_built_in_again_does_not_vouch_for_its_stored_command():
    for use in ("program", "callgrove.envs:program"):
        stored = cg.Config(rollout={"use": use, "run": "sh theirs.sh"})
        with pytest.raises(cg.InputError, match=r"rollout\.run"):
            reopened(RunFolder("theirs"), stored, {"rollout": use})


def test_built_in_functions_need_nothing():
    stored = cg.Config(
        rollout=[{"use": "frozen_lake", "view": "map"}, {"use": "coding", "sandbox": "auto"}],
        reward={"use": "regex", "pattern": "a+"},
        loss={"use": "clipped", "aggregation": "constant"},
    )
    assert reopened(RunFolder("theirs"), stored, {}) == stored


def test_a_function_that_is_named_again_keeps_its_parameters(settings, code, monkeypatch):
    monkeypatch.chdir(code.parent)
    reward = {"use": "theirs.py:reward", "bonus": 2, "cap": None}
    run = cg.train(settings, reward=reward, steps=1).out
    assert support.document("eval", run, "reward=theirs.py:reward")["reward"] == 2
    assert cg.train(out=run, resume=True, steps=2, reward="theirs.py:reward").steps == 2


def test_weights_stay_with_their_own_terms():
    stored = cg.Config(**{"reward": ["calls", "format"], "reward.weights": [1, 0.2]})
    for terms, weights in ((["calls", "format"], [1, 0.2]), (["exact", "format"], None)):
        config = reopened(RunFolder("theirs"), stored, {"reward": terms})
        assert config.reward.model_extra.get("weights") == weights


def test_resuming_follows_no_link_out_of_the_run(run, tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "thesis.txt").touch()
    (run / "checkpoints/step-000000").symlink_to(home)
    with pytest.raises(cg.InputError, match="link out of the run"):
        cg.train(out=run, resume=True, steps=2, checkpoint={"keep_weights": 1})
    assert (home / "thesis.txt").exists()
    (run / "images").symlink_to(home)
    (home / "private.png").touch()
    with pytest.raises(cg.InputError, match="has no image"):
        RunFolder(run).image("images/private.png")


def changed_model(tiny, folder, **changes):
    file = Path(shutil.copytree(tiny, folder), "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return str(folder)


def test_a_models_own_code_runs_only_when_allowed(tiny, tmp_path, monkeypatch):
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Network"}
    model = changed_model(tiny, tmp_path / "model", model_type="own", auto_map=classes)
    Path(model, "own.py").write_text(
        "import transformers\n"
        "class Config(transformers.LlamaConfig): model_type = 'own'\n"
        "class Network(transformers.LlamaForCausalLM): config_class = Config\n"
    )
    spec = ModelSpec(cg.Config(model=model, device="cpu", precision="fp32"))
    with pytest.raises(cg.InputError, match=REMOTE_CODE):
        load_model(spec, trainable=False)
    monkeypatch.setenv(REMOTE_CODE, "1")
    network = load_model(spec, trainable=False).network
    assert type(network).__name__ == "Network"
    assert count_parameters(load_architecture(model)) == network.num_parameters()


def test_a_config_cannot_name_a_kernel_to_fetch(tiny, tmp_path):
    model = changed_model(tiny, tmp_path / "model", attn_implementation="someone/kernel")
    with pytest.raises(cg.InputError, match="someone/kernel"):
        load_architecture(model)


def test_a_built_in_rollouts_functions_are_stored_by_their_whole_path(code, monkeypatch):
    monkeypatch.chdir(code.parent)
    config = cg.Config(rollout={"use": "tools", "functions": ["theirs.py:reward"]})
    assert storable(config)["rollout"]["functions"] == [f"{code}:reward"]


@pytest.mark.parametrize(
    ("role", "stored", "named", "key"),
    [
        ("load_model", {"use": "a.py:f", "trust_remote_code": True}, "a.py:f", "trust_remote_code"),
        ("rollout", {"use": "<python> tools", "functions": "a:f"}, partial(cg.envs.tools), "func"),
        ("reward", [{"use": "a.py:f", "file": "theirs"}, "calls"], ["a.py:f", "calls"], "file"),
    ],
)
def test_naming_your_function_does_not_vouch_for_its_stored_text(role, stored, named, key):
    with pytest.raises(cg.InputError, match=rf"{role}\.{key}"):
        reopened(RunFolder("theirs"), cg.Config(**{role: stored}), {role: named})


@pytest.mark.parametrize(
    ("named", "scale"),
    [
        ("moved/my.py:even_ids", 7),
        ("my.py", 7),
        (support.even_ids, 7),
        ("other.py:even_ids", None),
        ("my.py:other", None),
        ("exact", None),
    ],
)
def test_parameters_follow_a_function_and_no_other(named, scale):
    term, folder = {"use": "/gone/my.py:even_ids", "scale": 7}, RunFolder("mine")
    alone = reopened(folder, cg.Config(reward=term), {"reward": named}).reward
    assert alone.model_extra.get("scale") == scale
    summed = reopened(folder, cg.Config(reward=[term, "calls"]), {"reward": [named, "calls"]})
    assert components_of("reward", summed.reward)[0].model_extra.get("scale") == scale


def test_a_moved_project_resumes_and_an_object_must_be_given_again(settings, code, tmp_path):
    reward = {"use": f"{code}:reward", "bonus": 2, "cap": {"no", "toml"}}
    run = cg.train(settings, reward=[reward, "truncated"], steps=1).out
    (tmp_path / "moved").mkdir()
    again = f"{shutil.move(code, tmp_path / 'moved')}:reward"
    with pytest.raises(cg.InputError, match=r"reward\.cap was a Python object"):
        cg.train(out=run, resume=True, reward=[again, "truncated"])
    terms = [{"use": again, "cap": reward["cap"]}, "truncated"]
    assert cg.train(out=run, resume=True, steps=2, reward=terms).steps == 2
    assert RunFolder(run).settings()["reward"]["of"][0]["bonus"] == 2
    with pytest.raises(cg.InputError, match="cannot be resumed"):
        cg.train(out=run, resume=True, reward=[terms[0] | {"bonus": 3}, "truncated"])


def test_a_script_that_is_named_for_its_function_does_not_train(run, tmp_path):
    (script := tmp_path / "script.py").write_text("import callgrove\ncallgrove.train(model='./no')")
    assert "__main__" in support.callgrove("eval", run, f"reward={script}:reward").stderr


def test_an_export_takes_the_loader_again(run, code, tmp_path):
    edit(run, load_model={"use": f"{code}:load_model"})
    words = ["export", run, "--out", tmp_path / "out"]
    assert "no use for `steps`" in support.callgrove(*words, "steps=1").stderr
    assert support.callgrove(*words, f"load_model={code}:load_model").exit_code == 0


def test_one_option_changes_and_the_others_stay_to_be_vetted():
    stored = cg.Config(rollout={"use": "textarena", "options": {"a": "theirs", "b": 1}})
    given = {"rollout.options.b": 2}
    with pytest.raises(cg.InputError, match="theirs'"):
        reopened(RunFolder("run"), stored, given)
    config = reopened(RunFolder("run"), stored, given, trust=True)
    assert config.rollout.options == {"a": "theirs", "b": 2}
