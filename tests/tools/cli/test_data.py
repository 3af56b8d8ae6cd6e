import json
import shutil
from dataclasses import replace

import pytest
import support
from pyarrow import parquet
from support import callgrove, document, tasks_in

import callgrove as cg
from callgrove.config.files import RECIPES, read_settings
from callgrove.data.splits import read_splits, read_tasks

PUBLISHED = {  # The layout, the rows and the tasks.
    "bfcl/BFCL_v4_simple_python.json": ("bfcl", 400, 400),
    "bfcl/BFCL_v4_multiple.json": ("bfcl", 200, 200),
    "bfcl/BFCL_v4_parallel.json": ("bfcl", 200, 200),
    "bfcl/BFCL_v4_live_simple.json": ("bfcl", 258, 258),
    "bfcl/BFCL_v4_irrelevance.json": ("bfcl", 240, 240),
    "gsm8k/train.jsonl": ("gsm8k", 7473, 7473),
    "gsm8k/test.jsonl": ("gsm8k", 1319, 1319),
    "gsm8k/model_solutions.jsonl": ("gsm8k", 300, 300),
    "llama-factory/glaive_toolcall_en_demo.json": ("sharegpt", 300, 211),
    "llama-factory/dpo_en_demo.json": ("preference", 300, 300),
    "seal-tools/dev.jsonl": ("seal-tools", 700, 672),
    "acebench/data_special_incomplete.json": ("acebench", 50, 50),
    "acebench/data_normal_multi_turn_user_adjust.json": ("acebench", 123, 123),
    "toolrl/test.parquet": ("toolrl", 80, 75),
}
EXAMPLES = support.ROOT / "examples" / "data"
TOOLS = f"data.tools={EXAMPLES / 'tools.json'}"


@support.needs_data
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * ("train" in n)) for n in PUBLISHED]
)
def test_published_data_checks_converts_and_trains(name, tiny, tmp_path):
    file = support.DATA / name
    report = document("data", "check", file, f"model={tiny}")
    assert (report["format"], report["rows"], report["tasks"]) == PUBLISHED[name]
    assert report["problems"] == []

    tasks = tasks_in(file)
    assert document("data", "convert", file, tmp_path / "ours.jsonl")["rows"] == len(tasks)
    converted, row_counts = read_tasks(str(tmp_path / "ours.jsonl"))
    assert (list(converted), row_counts.reward) == (tasks, "gsm8k" if "gsm8k" in name else None)
    document("data", "convert", file, tmp_path / "verl.parquet")
    if report["format"] != "preference":
        assert [replace(t, extra={}) for t in tasks_in(tmp_path / "verl.parquet")] == [
            replace(task, extra={}) for task in tasks
        ]

    if report["format"] in ("seal-tools", "acebench", "toolrl"):
        return  # The tiny model's context is too short for their tools.
    small = [
        "steps=1",
        "tasks_per_step=2",
        "group_size=2",
        "sampling.max_tokens=2",
        "data.held_out=4",
    ]
    reward = ["reward=exact"] * (report["format"] == "preference")
    run = document(
        "train", f"model={tiny}", f"data.train={file}", f"out={tmp_path / 'run'}", *small, *reward
    )
    assert run["eval_after"] == 0  # Two tokens are no answer, and decline nothing either.


def test_check_lists_problems_by_row_and_shows_the_prompt_and_its_tokens(tiny, tmp_path):
    (file := tmp_path / "tasks.jsonl").write_text(
        '{"prompt": "hello \\u001b[2J"}\n\n{cut\n{"prompt": "a"}\n'
    )
    overlap = support.write_lines(tmp_path / "eval.jsonl", [{"prompt": "A"}, {"prompt": "b"}])
    result = callgrove("data", "check", file, f"model={tiny}", f"data.eval={overlap}", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["rows"], report["tasks"], report["overlap"]) == (2, 3, 2, 1)
    counts = "format rows tasks broken left_out problems duplicates overlap unwinnable"
    assert set(report) == {*counts.split(), "tokens", "prompt", "answer", "other_columns", "notes"}
    (problem,) = report["problems"]
    assert problem["row"] == 1
    assert "tasks.jsonl, line 3: not valid JSON" in problem["message"]
    assert report["prompt"] == "<|im_start|>user\nhello \x1b[2J<|im_end|>\n<|im_start|>assistant\n"
    assert report["tokens"]["max"] == len(support.tokenizer().encode(report["prompt"]))
    assert "hello \\x1b[2J" in result.stderr


def test_verls_layout_has_the_columns_that_verl_reads(tmp_path):
    file = support.write_lines(tmp_path / "a.jsonl", [{"question": "Q", "answer": "So.\n#### 7"}])
    document("data", "convert", file, tmp_path / "a.parquet")
    (row,) = parquet.read_table(tmp_path / "a.parquet").to_pylist()
    assert (row["prompt"], row["data_source"]) == (support.ask("Q"), "openai/gsm8k")
    assert row["reward_model"] == {"style": "rule", "ground_truth": "7"}
    assert row["extra_info"] == {"index": 0, "solution": "So.\n#### 7"}


def test_split_writes_the_sides_that_training_uses_and_overwrites_nothing(tmp_path):
    source, sides = EXAMPLES / "calls.jsonl", [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    document("data", "split", source, *sides, TOOLS, "data.held_out=2")
    data = cg.Config(data={"train": source, "tools": EXAMPLES / "tools.json", "held_out": 2}).data
    splits = read_splits(data, evaluates=True)
    assert list(map(tasks_in, sides)) == [list(splits.train), list(splits.held_out)]
    before = sides[0].read_bytes()
    refused = callgrove("data", "convert", sides[1], sides[0])
    assert (refused.exit_code, sides[0].read_bytes()) == (2, before)


def test_a_broken_row_leaves_no_converted_file(tmp_path):
    (file := tmp_path / "a.jsonl").write_text('{"prompt": "a"}\n{cut\n')
    assert callgrove("data", "convert", file, tmp_path / "b.jsonl").exit_code == 2
    assert list(tmp_path.iterdir()) == [file]


def world_of(recipe, folder):
    """The settings that give a world one small task."""
    if recipe == "alfworld":
        pytest.skip("ALFWorld's games are a download")
    if recipe == "miniwob":
        if not shutil.which("chromium"):
            pytest.skip("Chromium is not on the PATH")
        return ["rollout.count=1", "data.held_out=0", "rollout.must_call=false"]
    support.need_sandbox(True)
    (task := folder / "tasks" / "one" / "tests").mkdir(parents=True)
    (task / "test.sh").write_text("echo 0 > /logs/verifier/reward.txt")
    if recipe == "harbor":
        (task.parent / "task.toml").touch()
        (task.parent / "instruction.md").write_text("Do it.")
        return [f"rollout.folder={task.parent}", "rollout.sandbox=bubblewrap"]
    row = {"instance_id": "one", "problem_statement": "Do it.", "PASS_TO_PASS": []}
    rows = support.write_lines(folder / "rows.jsonl", [row | {"FAIL_TO_PASS": ["a.py::test_a"]}])
    return [f"data.train={rows}", f"rollout.prepared={folder / 'tasks'}"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_trains_a_tiny_model(recipe, tiny, tmp_path):
    data = [f"data.train={EXAMPLES / 'calls.jsonl'}", TOOLS]
    if recipe in ("gsm8k", "math"):
        file = support.write_lines(tmp_path / "a.jsonl", [{"prompt": "Q", "answer": 7}])
        data = [f"data.train={file}"]
    elif recipe == "bfcl-turns":  # A whole conversation does not fit the tiny model.
        data = ["data.held_out=1", "rollout.categories=simple_python", "sampling.max_tokens=200"]
    elif recipe in ("harbor", "swe-bench", "alfworld", "miniwob"):
        data = ["eval.every=0", *world_of(recipe, tmp_path)]
    elif "rollout" in read_settings(recipe) and not recipe.endswith("-calls"):
        support.need_sandbox(recipe in ("python-math", "coding", "repository"))
        data = ["data.held_out=1", "minibatches=1"]
    else:
        assert "Add data.train=FILE" in callgrove("train", recipe).stderr
    (template := tmp_path / "chat.jinja").write_text("{{ enable_thinking }}" + support.CHATML)
    small = ["steps=1", "tasks_per_step=1", f"chat.template={template}"]
    small += [] if recipe == "bfcl-turns" else ["sampling.max_tokens=2"]
    small += ["device=cpu", "staleness=0", "sampler.engine=builtin", "sampler.gpus=0"]
    small += [f"mesh.{axis}=1" for axis in ("shard", "tensor", "expert")]
    small += ["sampler.tensor=1", "cluster.nodes=1", "cluster.gpus_per_node=null"]
    document("train", recipe, f"model={tiny}", f"out={tmp_path / 'run'}", *small, *data)
    line = support.training_lines(tmp_path / "run")[0]
    if recipe == "bfcl-turns":
        assert line["grad_norm"] > 0
    else:
        assert line["episodes/scored"] == read_settings(recipe).get("group_size", 8)
    template.unlink()  # The run holds its text.
    trust = ["--trust"] if recipe in ("harbor", "swe-bench") else []  # Their folders hold code.
    resumed = document("train", "--resume", f"out={tmp_path / 'run'}", "steps=2", *trust)
    assert resumed["steps"] == 2
    assert "enable_thinking" in (tmp_path / "run" / "model" / "chat_template.jinja").read_text()
