import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import support
import transformers
import trl

import callgrove as cg
from callgrove.config.files import read_settings
from callgrove.tools.advisor import doctor, packages
from callgrove.tools.advisor.hardware import described
from callgrove.tools.advisor.timing import seconds_for
from callgrove.tools.advisor.workload import Workload

QWEN = {"vocab_size": 152064, "num_key_value_heads": 4, "max_position_embeddings": 32768}
SHAPES = {
    "7b": {
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
    },
    "72b": {
        "hidden_size": 8192,
        "intermediate_size": 29568,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
    },
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def words(settings):
    return f"model={settings['model']}", f"data.train={settings['data']}", "reward=support:even_ids"


def without_weights(size):
    transformers.Qwen2Config(**QWEN | SHAPES[size]).save_pretrained(size)
    support.tokenizer().save_pretrained(size)
    return f"model={size}"


def codes(document):
    return [finding["code"] for finding in document["findings"]]


@pytest.mark.parametrize(
    ("text", "nodes", "each", "gigabytes"),
    [
        ("8 x 80 GB", 1, 8, 80),
        ("8x80GB", 1, 8, 80),
        ("2 x 8 x H100", 2, 8, 80),
        ("4 nodes of 8xA100 40GB", 4, 8, 40),
        ("16 \N{MULTIPLICATION SIGN} 24 GiB", 2, 8, 24),
        ("RTX 4090", 1, 1, 24),
        ("24GB", 1, 1, 24),
        ("8 H100", 1, 8, 80),
        ("H100 SXM5 x 8", 1, 8, 80),
        ("RTX 4090 x 2", 1, 2, 24),
        ("RTX 4090 GPU", 1, 1, 24),
        ("4 x V100 32GB", 1, 4, 32),
        ("8 x H100, 2 nodes", 2, 8, 80),
        ("4 x A100 40GB, 64 cores", 1, 4, 40),
        ("1 x A100, 16 cpu, 128 GB RAM", 1, 1, 80),
    ],
)
def test_hardware_is_read_as_people_write_it(text, nodes, each, gigabytes):
    found = described(text)
    assert (found.nodes, found.per_node, found.memory) == (nodes, each, gigabytes * 2**30)


@pytest.mark.parametrize(
    ("size", "hardware", "chosen"),
    [
        ("7b", "8 x 80 GB", {"mesh.shard": 8, "sampler.engine": "vllm"}),
        ("7b", "24 GB", {"lora.rank": 16}),
        ("7b", "12 GB", {"lora.rank": 16, "lora.bits": 4}),
        ("72b", "8 x 80 GB", {"mesh.shard": 8, "lora.rank": 16, "sampler.tensor": 4}),
    ],
)
def test_the_best_layout_that_fits_is_chosen(words, size, hardware, chosen):
    plan = support.document("plan", *words, without_weights(size), "--hardware", hardware)
    written = cg.Config(**read_settings("plan.toml"))
    assert written == written.updated(chosen) == cg.Config(**plan["config"])
    assert (written.lora.rank, written.lora.bits) == (
        chosen.get("lora.rank", 0),
        chosen.get("lora.bits", 0),
    )
    assert plan["memory"]["fits"]
    assert "measured only on single GPUs" in plan["memory"]["basis"]
    assert all(key in plan["reasons"] for key in (*chosen, "algorithm"))


@pytest.mark.parametrize("text", ["16 GB RAM", "MacBook 16GB", "M2 16 GB", "8 x A40"])
def test_hardware_is_not_guessed(text):
    with pytest.raises(cg.InputError, match="Write it as"):
        described(text)


def test_memory_is_sixteen_bytes_a_parameter_over_the_shards(words):
    words = *words, without_weights("7b"), "sampler.gpus=4", "mesh.shard=4"
    parts = support.document("plan", *words, "--hardware", "8 x 80 GB")["memory"]["parts_gb"]
    assert sum(parts[key] for key in ("weights", "gradients", "optimizer")) == pytest.approx(
        7.616 * 16 / 4, rel=0.01
    )


def test_the_ranks_that_a_given_axis_leaves_are_sharded(words):
    words = *words, without_weights("7b"), "mesh.tensor=2", "--hardware", "8 x 80 GB"
    assert support.document("plan", *words)["config"]["mesh"] == {"tensor": 2, "shard": 4}


def test_what_is_not_sampled_or_evaluated_takes_no_time(tiny):
    def seconds(**settings):
        config = cg.Config(model=tiny, precision="fp32", **settings)
        return seconds_for(config, work, described("24 GB"), cg.losses.clipped)

    work = Workload(tasks=100, held_out=10, longest=90, mean=80, shared=60)
    assert seconds()["evaluation"] > seconds(eval={"every": 0})["evaluation"] == 0
    assert seconds()["sampling"] > seconds(algorithm="sft")["sampling"] == 0


def test_a_model_that_thinks_gets_room_for_it(words):
    def limit(*more):
        plan = support.document("plan", *words, f"chat.template={file}", *more)
        return cg.Config(**plan["config"]).sampling.max_tokens

    file = Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja"
    assert limit() == 1024 > limit("chat.options.enable_thinking=false")


def test_what_cannot_fit_is_a_finding(words):
    plan = support.document("plan", *words, without_weights("72b"), "--hardware", "24 GB")
    assert codes(plan)[0] == "does_not_fit"


def test_the_kind_of_reward_picks_the_algorithm_and_settings_are_kept(words, given):
    def planned(*more):
        return cg.Config(**support.document("plan", *more)["config"])

    assert planned(words[0], f"data.train={given['data']['train']}").algorithm == "dpo"
    assert planned(*words, "--reward-kind", "steps").algorithm == "gigpo"
    learned = planned(*words, "--reward-kind", "reward model")
    assert (learned.algorithm, learned.shaping.kl > 0) == ("rloo", True)
    own = planned(*words, "algorithm=ppo", "tasks_per_step=3", "optim.lr=0.5")
    assert (own.algorithm, own.tasks_per_step, own.optim.lr) == ("ppo", 3, 0.5)
    assert sorted(file.name for file in Path().glob("plan*")) == [
        "plan-2.toml",
        "plan-3.toml",
        "plan-4.toml",
        "plan.toml",
    ]
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "wrong", [["model=./absent"], ["data.train=absent.jsonl"], ["--hardware", "big"]]
)
def test_what_does_not_exist_is_refused_and_nothing_is_written(words, wrong):
    result = support.callgrove("plan", *words, *wrong)
    assert result.exit_code == 2
    assert wrong[-1].rpartition("=")[2] in result.stderr
    assert not Path("plan.toml").exists()


def test_the_probe_finds_equal_rewards_and_cut_replies(words):
    Path("flat.py").write_text("def reward(task, episode):\n    return 1.0\n")
    short = "sampling.max_tokens=4", "--probe"
    assert codes(support.document("plan", *words, *short))[1:] == ["truncation"]
    assert "no_signal" in codes(support.document("plan", *words, *short, "reward=flat.py"))


def at_a_terminal(typed, *words):
    ours, theirs = pty.openpty()
    os.write(ours, typed.encode())
    command = [sys.executable, "-m", "callgrove", "plan", *words]
    env = os.environ | {"PYTHONPATH": str(support.ROOT / "tests")}
    done = subprocess.run(
        command, stdin=theirs, capture_output=True, text=True, env=env, timeout=180
    )
    os.close(ours), os.close(theirs)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_a_terminal_is_asked_once_and_only_a_yes_launches(settings, words):
    small = words[2], "steps=1", "sampling.max_tokens=4"
    first = at_a_terminal(f"{settings['model']}\n{settings['data']}\n\n", *small)
    assert "The model [" in first
    assert "kind of reward" not in first
    assert not Path("runs").exists()
    assert "The model [" not in at_a_terminal("y\n", *small)
    (run,) = Path("runs").iterdir()
    assert json.loads((run / "run.json").read_text())["status"] == "finished"


def test_a_new_project_trains_and_is_never_written_over(tiny, monkeypatch):
    assert len(support.document("init", "mine")["files"]) == 4
    assert support.callgrove("init", "mine").exit_code == 2
    monkeypatch.chdir("mine")
    small = f"model={tiny}", "steps=1", "tasks_per_step=1", "data.held_out=2"
    assert support.document("train", "callgrove.toml", *small)["eval_after"] == 0


def test_the_doctor_takes_a_real_step():
    found = support.document("doctor", "sampler.engine=sglang")
    assert found["step"]["logprob_gap"] < 0.1
    assert found["extras"]["server"]
    assert [code for code in codes(found) if not code.startswith("low_")] == ["sampler_missing"]


def test_the_doctor_explains_a_broken_installation(monkeypatch):
    crash = "import sys; sys.exit('ImportError: _C.so: undefined symbol: _ZN3c10')"
    installed = packages.installed
    monkeypatch.setattr(doctor, "_TRIAL", (sys.executable, "-c", crash))
    monkeypatch.setattr(
        packages, "installed", lambda name: "4.40.0" if name == "transformers" else installed(name)
    )
    result = support.callgrove("doctor", "--json")
    found = json.loads(result.stdout)
    assert result.exit_code == 1
    assert codes(found)[-2:] == ["version_mismatch", "step_failed"]
    assert "pip install 'transformers>=5" in found["findings"][0]["fix"]
