"""SFT, DPO and reward models, and the chaining of stages."""

import math
import shutil
import time
from statistics import fmean, stdev

import pytest
import support
import torch
import transformers
from peft import AutoPeftModelForSequenceClassification

import callgrove as cg
from callgrove.data.recordings import tasks_in
from callgrove.engine.learning import learner
from callgrove.training.offline import OfflineSource
from callgrove.training.setup.prepare import BUILT_IN_LOOP, prepare

WEATHER = support.tool("weather", city="string")
CALL = {"role": "assistant", "tool_calls": [{"name": "weather", "arguments": {"city": "Oslo"}}]}


def said(text, **more):
    return {"role": "assistant", "content": text, **more}


def setup_of(settings, rows=None, **more):
    config = cg.Config(**settings).updated({"data": {"train": rows, "held_out": 0}} if rows else {})
    return prepare(config.updated(more), resume=False, loop=BUILT_IN_LOOP)


def trained_text(setup, row=0):
    turns = setup.examples.of(setup.splits.train[row]).turns
    return [setup.examples.maker.template.decode(turn.sampled_ids) for turn in turns]


def test_sft_falls_on_assistant_turns_alone_with_their_calls_and_end_token(given):
    result = {"role": "tool", "content": "rain"}
    messages = [*support.ask("hi"), said("skip", weight="0"), *support.ask("Oslo?"), CALL, result]
    row = {"messages": [*messages, said("Wet <|im_end|>.")], "tools": [WEATHER]}
    setup = setup_of(given, [row], algorithm="sft")
    assert trained_text(setup) == ['weather(city="Oslo")<|im_end|>', "Wet <|im_end|>.<|im_end|>"]
    last = setup.examples.of(setup.splits.train[0]).turns[-1]
    assert last.sampled_ids.count(0) == 1
    assert last.parent is not None
    with pytest.raises(cg.InputError, match=r"has the weight 0\.5"):
        setup_of(
            given, [{"messages": [*support.ask("hi"), said("so", weight=0.5)]}], algorithm="sft"
        )


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"instruction": "Add.", "output": "3"}, "3"),
        ({"question": "Add.", "answer": "1 + 2\n#### 3"}, "1 + 2\n#### 3"),
        ({"prompt": "Add.", "chosen": "3", "rejected": "4"}, "3"),
        ({"prompt": "?", "tools": [WEATHER], "answer": CALL["tool_calls"]}, 'weather(city="Oslo")'),
        (
            {"prompt": "?", "answer": [{"name": "f", "accepted": {"a": ["", 2], "b": [""]}}]},
            "f(a=2)",
        ),
    ],
)
def test_sft_takes_its_reply_from_any_layout(given, row, text):
    assert trained_text(setup_of(given, [row], algorithm="sft")) == [f"{text}<|im_end|>"]


def test_sfts_loss_is_transformers_own_with_shared_prefixes_computed_once(given):
    out = cg.train(given, algorithm="sft", steps=1, tasks_per_step=18).out
    setup = setup_of(given, algorithm="sft", out=out / "other")
    network, losses = transformers.AutoModelForCausalLM.from_pretrained(given["model"]), []
    for task in setup.splits.train:
        (turn,) = setup.examples.of(task).turns
        labels = torch.tensor([[-100] * len(turn.prompt_ids) + list(turn.sampled_ids)])
        losses.append(
            network(torch.tensor([turn.prompt_ids + turn.sampled_ids]), labels=labels).loss
        )
    (line,) = support.training_lines(out)
    assert line["loss"] == pytest.approx(torch.stack(losses).mean().item(), rel=1e-5)
    assert line["tokens/computed"] < 0.8 * line["tokens/flat"]


def test_sft_holds_out_what_rl_does_and_is_measured_on_calls(given):
    rows = [
        {
            "messages": [*support.ask(f"hello {n}"), CALL if n % 3 else said("no")],
            "tools": [WEATHER],
        }
        for n in range(60)
    ]
    given["data"] = {"train": rows}
    sft, rl = (setup_of(given, algorithm=name).splits for name in ("sft", "grpo"))
    assert [task for row in sft.held_out for task in tasks_in(row)] == list(rl.held_out)
    assert (len(rl.held_out), len(sft.held_out), len(sft.train)) == (4, 6, 54)
    result = cg.train(given, algorithm="sft", epochs=5, sampling={"max_tokens": 24})
    assert (result.steps, result.eval_before) == (34, 0)
    assert result.eval_after > 0.5


@pytest.mark.parametrize("algorithm", ["dpo", "reward_model"])
def test_bad_pairs_are_reported_by_row(given, tmp_path, algorithm):
    long = "hello " * 30
    rows = [
        {"prompt": "a", "chosen": "hello", "rejected": "there"},
        {"prompt": "b", "chosen": "same", "rejected": "same"},
        {"prompt": "c", "chosen": " ", "rejected": "there"},
        {"prompt": "d", "chosen": f"{long} city", "rejected": f"{long} room"},
        {"prompt": "e", "answer": "3"},
        {"prompt": "f", "chosen": f"city {long}", "rejected": "room", "margin": 1},
        {"prompt": "g", "chosen": "city", "rejected": "room", "margin": "big"},
    ]
    file = support.write_lines(tmp_path / "bad.jsonl", rows)
    cut = {"data": {"train": file, "held_out": 0, "max_tokens": 30, "truncate": True}}
    with pytest.raises(cg.InputError) as error:
        setup_of(given, algorithm=algorithm, **cut)
    lines = str(error.value).splitlines()
    expected = {
        2: "the same",
        3: "is empty",
        4: "same tokens once cut",
        5: "not a pref",
        7: "margin",
    }
    for line, (number, cause) in zip(lines, expected.items(), strict=False):
        assert f"line {number}:" in line
        assert cause in line
    setup = setup_of(given, algorithm=algorithm, **cut, **{"data.skip_broken": True})
    assert [setup.examples.of(task).margin for task in setup.splits.train] == [0, 1]
    words = [f"algorithm={algorithm}", f"model={given['model']}", "data.max_tokens=30"]
    checked = support.callgrove("data", "check", file, *words)
    assert "line 6: it has" in checked.stdout


def test_dpo_starts_at_ln_2_shares_the_prompt_and_never_loads_a_reference(given, monkeypatch):
    loads, scored = [], []
    load, score = learner.load_model, learner.compute_outputs
    monkeypatch.setattr(learner, "load_model", lambda *a, **k: loads.append(1) or load(*a, **k))
    monkeypatch.setattr(
        learner, "compute_outputs", lambda m, turns, b: scored.extend(turns) or score(m, turns, b)
    )
    lines = support.training_lines(cg.train(given, algorithm="dpo", epochs=3, tasks_per_step=1).out)
    assert (lines[0]["loss"], lines[0]["accuracy"]) == (pytest.approx(math.log(2), abs=1e-6), 0.5)
    assert (len(lines), len(loads), len(scored)) == (3 * 18, 1, 2 * 24)
    assert lines[0]["tokens/computed"] < 0.7 * lines[0]["tokens/flat"]
    assert lines[-1]["margin"] > 0


@pytest.mark.parametrize("algorithm", ["sft", "dpo", "reward_model"])
def test_eval_repeats_the_runs_own_figures(given, algorithm):
    out = cg.train(given, algorithm=algorithm, steps=2, lora={"rank": 2}).out
    found, last = support.document("eval", out), support.evaluation_lines(out)[-1]
    assert found["measured"]["loss"] == pytest.approx(last["eval/loss"], abs=1e-4)
    assert (found["accuracy"], found["tasks"]) == (last["eval/accuracy"], 6)
    words = f"model={given['model']} algorithm={algorithm} data.train={given['data']['train']}"
    assert "⟦" in support.callgrove("train", *words.split(), "--dry-run").stderr


def test_eval_in_another_way_takes_that_algorithms_loss(given, tmp_path):
    out, file = cg.train(given, algorithm="dpo", steps=2).out, given["data"]["train"]
    words = "algorithm=sft", f"data.eval={file}", "precision=fp32"
    as_run, as_model = (out, shutil.copytree(out / "model", tmp_path / "copy"))
    assert support.document("eval", as_run, *words) == support.document("eval", as_model, *words)
    replies = support.document("eval", out, "reward=exact", words[1], "sampling.max_tokens=2")
    assert (replies["tasks"], replies["measured"]) == (24, {})
    refused = support.callgrove("eval", out, "algorithm=reward_model", words[1])
    assert "is no reward model" in refused.stderr


@pytest.mark.parametrize("earlier", ["sft", "reward_model"])
def test_a_later_stage_notices_that_an_earlier_one_has_moved_on(given, settings, tmp_path, earlier):
    first = cg.train(given, algorithm=earlier, steps=1, out=tmp_path / "first").out
    later = given | {"algorithm": "dpo", "model": first}
    later = later if earlier == "sft" else settings | {"reward": ["truncated", first]}
    out = cg.train(later, steps=1).out
    cg.train(out=out, resume=True, steps=2)
    cg.train(out=first, resume=True, steps=2)
    for words in (["eval", out], ["train", "--resume", f"out={out}", "steps=3"]):
        assert "has since changed" in support.callgrove(*words).stderr


def test_scoring_with_the_reference_is_not_the_first_steps_time(given, monkeypatch):
    clock, lines = time.perf_counter, []

    def for_a_day(*arguments):
        monkeypatch.setattr(time, "perf_counter", lambda: clock() + 86400)

    monkeypatch.setattr(OfflineSource, "cache_reference", for_a_day)
    cg.train(given, algorithm="dpo", steps=1, on_step=lines.append)
    assert 0 < lines[0]["time/step"] < 86400


def test_steps_hold_over_epochs_with_a_warning(given, caplog):
    setup_of(given, algorithm="dpo", epochs=2, steps=3)
    assert "steps=3 holds, though epochs=2 is 5" in caplog.text


def scores_of(reward, tmp_path, pairs, *settings):
    tasks = support.write_lines(tmp_path / "asked.jsonl", [{"prompt": p} for p, _ in pairs])
    replies = [{"id": n, "reply": reply} for n, (_, reply) in enumerate(pairs)]
    replies = support.write_lines(tmp_path / "replies.jsonl", replies)
    found = support.document(
        "score", tasks, replies, "--reward", reward, "precision=fp32", *settings
    )
    return [entry["reward"] for entry in found["scores"]]


@pytest.mark.parametrize(("sft_rank", "rank"), [(0, 0), (0, 2), (2, 0), (2, 2)])
def test_a_reward_model_scores_as_transformers_does_after_any_stages(
    given, tmp_path, sft_rank, rank
):
    sft = cg.train(given, algorithm="sft", steps=1, lora={"rank": sft_rank}).out
    stage = {"model": sft, "out": tmp_path / "judge", "lora": {"rank": rank}, "steps": 3}
    out = cg.train(given, algorithm="reward_model", **stage).out
    assert support.training_lines(out)[0]["loss"] == pytest.approx(math.log(2))
    held_out = setup_of(given, algorithm="dpo", out=tmp_path / "none").splits.held_out
    sides = ("the city weather", "room days")
    pairs = [(task.messages[0]["content"], side) for task in held_out for side in sides]

    ours = scores_of(out, tmp_path, pairs)
    if rank and not sft_rank:
        network = AutoPeftModelForSequenceClassification.from_pretrained(
            out / "model", num_labels=1
        )
    else:
        network = transformers.AutoModelForSequenceClassification.from_pretrained(out / "model")
    render = transformers.AutoTokenizer.from_pretrained(out / "model").apply_chat_template
    encoded = (render([*support.ask(p), said(reply)], return_tensors="pt") for p, reply in pairs)
    assert ours == pytest.approx([network.eval()(**one).logits.item() for one in encoded], abs=1e-4)
    margin = support.evaluation_lines(out)[-1]["eval/margin"]
    assert fmean(ours[::2]) - fmean(ours[1::2]) == pytest.approx(margin, abs=1e-4)
    assert margin > 0.05
    scaled = scores_of(out, tmp_path, pairs, "reward.normalise=true")
    assert (fmean(scaled), stdev(scaled)) == pytest.approx((0, 1), abs=1e-3)
    with pytest.raises(cg.InputError, match="cannot write text"):
        cg.train(given, algorithm="sft", model=out, out=tmp_path / "wrong")


def test_a_reward_model_teaches_its_preference_to_a_policy(given, settings, tmp_path):
    odd = "\ufffd"  # What about half of the ids decode to on their own.
    rows = [{"prompt": "hello", "chosen": odd, "rejected": chr(n)} for n in range(33, 127)]
    data = {"train": rows, "held_out": 0}
    judge = cg.train(given, algorithm="reward_model", data=data, out=tmp_path / "judge").out
    more = {"data": [{"prompt": "hello"}], "sampling.max_tokens": 1, "group_size": 16, "steps": 8}
    out = cg.train(settings, reward=judge, **more).out
    first, *_, last = (
        fmean(e["turns"][0]["reply"]["text"] == odd for e in support.read_lines(file))
        for file in sorted(out.glob("episodes/step-*"))
    )
    assert first < 0.7 < 0.9 < last


@support.on_cpu
def test_an_encoder_with_its_own_tokenizer_and_labels_is_a_reward(tiny, tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    tokenizer = transformers.BertTokenizer({word: n for n, word in enumerate(words)})
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 8}
    sizes |= {"num_hidden_layers": 1, "max_position_embeddings": 12, "initializer_range": 1.0}
    config = transformers.BertConfig(id2label={0: "sad", 1: "glad"}, **sizes)
    torch.manual_seed(0)
    network = transformers.BertForSequenceClassification(config).eval()
    for part in (network, tokenizer):
        part.save_pretrained(folder := tmp_path / "bert")

    pairs = [("film", "good"), ("film", "bad bad"), ("film", "good " * 20)]
    *ours, too_long = scores_of(folder, tmp_path, pairs, "reward.label=glad")
    logits = (network(**tokenizer(*pair, return_tensors="pt")).logits for pair in pairs[:2])
    assert ours == pytest.approx([one.softmax(-1)[0, 1].item() for one in logits])
    assert too_long is None
    for reward, message in (
        (folder, "Choose from: glad, sad"),
        (tiny, "not a sequence classifier"),
    ):
        files = tmp_path / "asked.jsonl", tmp_path / "replies.jsonl"
        assert message in support.callgrove("score", *files, "--reward", reward).stderr
