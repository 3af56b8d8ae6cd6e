"""`algorithm=retriever`, and runs that shortlist with a model."""

import math
import re
import tomllib
from types import SimpleNamespace

import embedders
import pytest
import support
import tomli_w
import torch
from embedders import NOUNS, TOOLS, VERBS, names, row

import callgrove as cg
from callgrove.envs.shortlist import text_of
from callgrove.models.retrieval.encoder import Encoder

PAIRS = [(verb, noun) for verb in VERBS for noun in NOUNS]
HELD_OUT = list(zip(VERBS, NOUNS, strict=True))
TRAINED = [pair for pair in PAIRS if pair not in HELD_OUT]
SPARE = support.tool("please", "a tool that no task needs")


@pytest.fixture
def retriever(tmp_path):
    """No training task needs a held-out task's tool."""
    rows = [*map(row, TRAINED), row(*TRAINED[:2]), row() | {"messages": support.ask("please")}]
    return {
        "algorithm": "retriever",
        "model": embedders.save(tmp_path / "embedder"),
        "data.train": support.write_lines(tmp_path / "train.jsonl", rows),
        "data.eval": support.write_lines(tmp_path / "eval.jsonl", map(row, HELD_OUT)),
        "data.tools": support.write_lines(tmp_path / "tools.jsonl", [*TOOLS, SPARE]),
        "retriever.k": 3,
        "tasks_per_step": len(rows),
        "steps": 4,
        "optim.lr": 0.01,
        "device": support.DEVICE,
        "precision": "fp32",
        "out": tmp_path / "retriever",
    }


@pytest.fixture
def policy(settings, retriever):
    data = {key: value for key, value in retriever.items() if key.startswith("data.")}
    del settings["data"]
    rollout = {"rollout": "shortlist", "rollout.k": 3, "retriever.model": retriever["model"]}
    return settings | data | rollout | {"limits.unwinnable": 1}


def words(settings):
    flat = cg.config.overrides.flatten(settings)
    return [f"{key}={value}" for key, value in flat.items()]


def lists_in(out, kind="eval", step=0):
    episodes = support.read_lines(out / f"episodes/{kind}-{step:06d}.jsonl")
    return [names(episode["turns"][0]["tools"]) for episode in episodes]


def expected_lists(settings, model):
    tasks = support.tasks_in(settings["data.eval"], tools=settings["data.tools"])
    return [names(cg.shortlist(task, 3, model=model)) for task in tasks]


def test_it_learns_to_find_held_out_tools_and_then_serves_a_policy(retriever, policy):
    out = support.document("train", *words(retriever | {"steps": 40}))["out"]
    before, after = support.evaluation_lines(out)
    assert before["eval/recall"] <= 0.4
    assert after["eval/recall"] == 1 > after["eval/keyword_recall"]
    assert support.document("eval", out)["measured"]["recall"] == 1
    run = cg.train(policy | {"retriever.model": out, "steps": 1}).out
    assert lists_in(run) == expected_lists(policy, out)
    assert support.evaluation_lines(run)[0]["eval/recall"] == 1


def test_sentence_transformers_loads_what_was_trained(retriever):
    load = pytest.importorskip("sentence_transformers").SentenceTransformer
    with cg.Run(retriever) as run:
        for examples in run.batches():
            run.update(examples)
        encoder = run.engine.learners["policy"].encoder
    texts = list(map(text_of, TOOLS))
    ours = encoder.embed(encoder.tool_ids(texts)).numpy(force=True)
    assert load(str(run.result.out / "model")).encode(texts) == pytest.approx(ours, abs=1e-5)
    assert load(retriever["model"]).encode(texts) != pytest.approx(ours, abs=1e-2)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_it_resumes_exactly(retriever, tmp_path, precision):
    retriever |= {"tasks_per_step": 8, "precision": precision}
    whole = cg.train(retriever, out=tmp_path / "whole").out
    out = cg.train(retriever, steps=2).out
    cg.train(out=out, resume=True, steps=4)
    assert support.training_lines(out) == support.training_lines(whole)
    assert support.weights(out) == support.weights(whole)
    embedders.save(retriever["model"], seed=1)  # It would give other hard negatives.
    with pytest.raises(cg.InputError, match="has since changed"):
        cg.train(out=out, resume=True, steps=5)


def test_recomputing_changes_no_gradient(retriever, tmp_path):
    kept = cg.train(retriever, recompute=False, out=tmp_path / "kept").out
    assert support.weights(cg.train(retriever).out) == support.weights(kept)


def first_batch(settings):
    """By each request's ids: the names of its needed tools, and of its negatives."""
    encoder, tools = Encoder(settings["model"]), [*TOOLS, SPARE]
    by_ids = dict(zip(encoder.tool_ids(list(map(text_of, tools))), names(tools), strict=True))
    with cg.Run(settings) as run:
        examples, found = next(run.batches()), {}
    for example in examples:
        sides = found[example.turns[0].added_ids] = {1: set(), -1: set()}
        for turn, sign in zip(example.turns[1:], example.advantages, strict=True):
            sides[sign].add(by_ids[turn.added_ids + turn.sampled_ids])
    return found


def test_no_needed_tool_is_a_negative_and_no_held_out_tool_is_read(retriever):
    batch = first_batch(retriever | {"retriever.negatives": 99})
    assert sorted(len(sides[1]) for sides in batch.values()) == [1] * len(TRAINED) + [2]
    for sides in batch.values():
        assert sides[-1] == {f"{verb}_{noun}" for verb, noun in TRAINED} - sides[1]


def test_a_rows_own_tools_are_its_negatives_unless_they_are_held_out(retriever, tmp_path):
    rows = [row(TRAINED[0]) | {"tools": [*TOOLS[:3], SPARE]}, row(PAIRS[5]) | {"tools": TOOLS[5:6]}]
    data = {"data.train": rows, "data.eval": [row(PAIRS[0]) | {"tools": TOOLS}], "data.tools": None}
    batch = first_batch(retriever | data | {"tasks_per_step": 2})
    assert sorted(sorted(sides[-1]) for sides in batch.values()) == [[], ["open_desk", "please"]]


def test_hard_negatives_are_the_nearest_other_tools(retriever):
    ((ids, sides),) = first_batch(retriever | {"tasks_per_step": 1}).items()
    encoder = Encoder(retriever["model"])
    others = [TOOLS[PAIRS.index(pair)] for pair in TRAINED if "_".join(pair) not in sides[1]]
    scores = encoder.vectors(encoder.tool_ids([*map(text_of, others)])) @ encoder.vectors([ids])[0]
    assert sides[-1] == set(names(others[place] for place in scores.topk(2).indices))


def test_a_step_with_no_call_changes_nothing(retriever):
    lines = support.training_lines(cg.train(retriever, tasks_per_step=1, steps=22).out)
    assert sum(line["grad_norm"] == 0 for line in lines) == 1


def test_the_loss_sets_each_needed_tool_against_the_negatives_alone():
    values = torch.tensor([[0.9, 0.5, 0.6, 9.0], [0.3, 9.0, 9.0, 9.0]], requires_grad=True)
    signs = torch.tensor([[1.0, 1, -1, 0], [1, 0, 0, 0]])
    inputs = SimpleNamespace(values=values, advantages=signs)
    loss, metrics = cg.losses.contrastive(inputs, temperature=0.1)
    expected = (math.log1p(math.exp(6 - 9)) + math.log1p(math.exp(6 - 5))) / 2
    assert loss.tolist() == pytest.approx([expected, 0], abs=1e-6)
    assert metrics["accuracy"].tolist() == [0, 1]
    loss.sum().backward()
    assert values.grad.sign().tolist() == [[-1, -1, 1, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora.rank": 2}, "lora.rank=2 means nothing"),
        ({"mesh.shard": 2}, "mesh.shard=2 means nothing"),
        ({"rollout": "shortlist"}, "rollout=shortlist means nothing"),
        ({"chat.options.polite": True}, "chat.options=.* means nothing"),
        ({"loss": "nll"}, "Use contrastive"),
        ({"retriever.model": "keywords"}, "nothing to train"),
        ({"retriever.model": "other/model"}, "which is trained"),
        ({"data.tools": None}, "has no tools to choose from"),
        ({"data.train": [row(TRAINED[0])]}, "also offer another tool"),
    ],
)
def test_what_it_cannot_use_is_refused(retriever, changes, message):
    with pytest.raises(cg.InputError, match=message):
        cg.train(retriever | changes)
    assert not retriever["out"].exists()


def test_commands_for_language_models_refuse_its_run(retriever, tmp_path):
    out = cg.train(retriever, steps=1).out
    for command in (
        ["compare", f"{out}@0", out],
        ["export", out, "--out", tmp_path / "exported"],
        ["chat", out],
        ["train", f"model={out}", f"out={tmp_path / 'next'}"],
        ["plan", *words(retriever)],
        ["rehearse", *words(retriever)],
    ):
        result = support.callgrove(*command)
        assert result.exit_code == 2
        assert re.search("is a retriever|algorithm=retriever", result.stderr), result.stderr
    assert support.document("diagnose", out)["steps"] == 1
    assert support.callgrove("report", out).exit_code == 0


@pytest.mark.parametrize("trained", ["retriever", "policy"])
def test_a_dry_run_reports_the_recall_that_evaluation_finds(retriever, policy, trained):
    settings = retriever if trained == "retriever" else policy | {"rollout.needed": True}
    found = support.document("train", *words(settings), "--dry-run")["recall"]
    assert (found["tasks"], settings["out"].exists()) == (len(HELD_OUT), False)
    first = support.evaluation_lines(cg.train(settings, steps=1).out)[0]
    assert found["recall"] == first["eval/recall"] < 1


def test_rollout_workers_use_the_runs_model_and_show_needed_tools_in_training(policy):
    out = cg.train(policy | {"cluster.rollout_workers": 1, "rollout.needed": True, "steps": 1}).out
    assert lists_in(out) == expected_lists(policy, policy["retriever.model"])
    assert support.training_lines(out)[0]["tools/expected_not_shown"] == 0


def test_a_policy_on_a_large_catalogue_resumes_exactly_with_the_same_retriever(policy, tmp_path):
    more = [support.tool(f"sell_{number}") for number in range(300)]
    policy["data.tools"] = support.write_lines(tmp_path / "large.jsonl", TOOLS + more)
    whole = cg.train(policy, out=tmp_path / "whole", eval={"every": 0}).out
    out = cg.train(policy, steps=1, eval={"every": 0}).out
    cg.train(out=out, resume=True, steps=3, trust=True)
    assert support.weights(out) == support.weights(whole)
    embedders.save(policy["retriever.model"], seed=1)
    for command in (["train", "--resume", out, "steps=4"], ["eval", out]):
        assert "has since changed" in support.callgrove(*command, "--trust").stderr


def test_a_run_that_stored_no_retriever_keeps_keywords(policy):
    out = cg.train(policy | {"retriever.model": "keywords", "steps": 1}).out
    stored = tomllib.loads((out / "config.toml").read_text())
    del stored["retriever"]
    (out / "config.toml").write_text(tomli_w.dumps(stored))
    recall = support.evaluation_lines(out)[0]["eval/recall"]
    assert support.document("eval", out, "--trust")["measured"] == {"recall": recall}
    cg.train(out=out, resume=True, steps=2, trust=True)
    assert lists_in(out, step=2) == expected_lists(policy, "keywords")


def test_a_policy_holds_out_no_task_that_its_retriever_was_trained_on(retriever, policy):
    out = cg.train(retriever, steps=1).out
    both = [row(TRAINED[0]), row(HELD_OUT[0])]
    run = cg.train(policy | {"retriever.model": out, "data.eval": both, "steps": 1}).out
    assert support.evaluation_lines(run)[0]["eval/tasks"] == 1


def test_a_retriever_that_only_a_rollout_names_is_not_measured_on_its_own_tasks(retriever, policy):
    out = cg.train(retriever, steps=1).out

    async def rollout(task, ctx):
        await ctx.chat(task.messages, cg.shortlist(task, 3, model=out))

    policy = {key: value for key, value in policy.items() if key != "rollout.k"}
    policy |= {"rollout": rollout, "steps": 1}
    cg.train(policy)
    with pytest.raises(cg.InputError, match="was trained on this held-out task"):
        cg.train(policy | {"data.eval": [row(TRAINED[0])], "out": out.parent / "leaked"})


def test_a_hub_retriever_is_stored_by_its_commit(policy):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    result = support.callgrove("train", *words(policy | {"retriever.model": name}), "--dry-run")
    if "Cannot load the model" in result.stderr:
        pytest.skip(f"{name} cannot be downloaded")
    assert re.search(f'model = "{name}@[0-9a-f]{{40}}"', result.stderr)


def test_lists_that_would_hold_every_tool_are_refused(retriever):
    with pytest.raises(cg.InputError, match="any retriever would find them all"):
        cg.train(retriever | {"retriever.k": 500})
