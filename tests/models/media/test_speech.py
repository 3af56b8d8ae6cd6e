import asyncio
import base64
from functools import cache
from types import SimpleNamespace

import hearing
import numpy as np
import pytest
import seeing
import support
import torch
import transformers
from hearing import RATE, as_bytes, samples, saying

import callgrove as cg
from callgrove.chat import audio
from callgrove.chat.media import as_media, contents
from callgrove.cluster.servers.vllm import VllmServer
from callgrove.config import Data
from callgrove.data.splits import read_tasks
from callgrove.engine.sampling.sampler import BuiltinSampler
from callgrove.envs.toolbox import Toolbox
from callgrove.models.chats import load_chat
from callgrove.models.loading import ModelSpec, load_model
from callgrove.protocols import Needs, Request
from callgrove.records import images_in

WAVES = [[samples(0)], [samples(0)], [samples(1)], [samples(2, 0.83), samples(0, 0.051)], []]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    def build(kind):
        builder = hearing if kind in hearing.KINDS else seeing
        return builder.build(kind, tmp_path_factory.mktemp(kind))

    return cache(build)


def loaded(name, tree=True):
    config = cg.Config(model=name, precision="fp32", device=support.DEVICE, tree=tree)
    model = load_model(ModelSpec(config), trainable=True)
    assert model.on_tree == tree, model.flat_reason
    return model, load_chat(config)[0]


def turn_of(template, messages, sampled=(50, 60, 70)):
    messages = list(map(template.message, messages))
    return support.turn(template.render(messages, []).ids, sampled, images=images_in(messages))


def their_inputs(name, kind, waves):
    """What the model's own processor makes of the request."""
    tokenizer, talk = transformers.AutoTokenizer.from_pretrained(name), saying("hello", *waves)
    if kind == "qwen2_audio":
        parts = [*[{"type": "audio"}] * len(waves), talk[0]["content"][-1]]
        text = tokenizer.apply_chat_template(
            support.ask(parts), tokenize=False, add_generation_prompt=True
        )
        processor = transformers.Qwen2AudioProcessor(hearing.extractor(), tokenizer)
        return processor(text=text, audio=waves or None, sampling_rate=RATE, return_tensors="pt")
    parts = [{"type": "audio", "base64": hearing.as_base64(wave)} for wave in waves]
    processor = transformers.VoxtralProcessor(hearing.extractor(), tokenizer)
    return processor.apply_chat_template(
        support.ask([*parts, talk[0]["content"][-1]]),
        processor_kwargs={"pad_to_multiple_of": RATE, "max_source_positions": 100},
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )


@pytest.mark.parametrize("kind", hearing.KINDS)
def test_prompts_scores_and_gradients_equal_transformers(built, kind):
    name = built(kind)
    talks = [*WAVES, [samples(3, 2.2)]] if kind == "voxtral" else WAVES
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).eval()
    template, expected = loaded(name)[1], []
    turns = [turn_of(template, saying("hello", *waves)) for waves in talks]
    for waves, turn in zip(talks, turns, strict=True):
        inputs = dict(their_inputs(name, kind, waves))
        prompt = inputs["input_ids"][0].tolist()
        assert [network.config.audio_token_id if t < 0 else t for t in turn.prompt_ids] == prompt
        ids = torch.tensor([[*prompt, *turn.sampled_ids]])
        inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        logprobs = network(**inputs).logits[0, -4:-1].log_softmax(-1)
        expected.append(logprobs.gather(1, ids[0, -3:, None])[:, 0])
    assert (expected[1] - expected[2]).abs().max() > 1e-3
    (-torch.cat(expected).mean()).backward()

    for tree in (True, False):
        model = loaded(name, tree)[0]
        learner, examples = support.learner(model), [cg.Example((t,), (1.0,) * 3) for t in turns]
        found = {"scores": torch.tensor(learner.compute_logprobs(turns))}
        learner.accumulate(examples, cg.losses.nll, Needs(reference=False))
        found |= {name: p.grad for name, p in model.trained.items()}
        wanted = {name: p.grad for name, p in network.named_parameters() if name in found}
        support.assert_same(found, {"scores": torch.stack(expected).detach(), **wanted})
        assert not any("audio" in name or "projector" in name for name in found)


@pytest.mark.parametrize("kind", hearing.KINDS)
def test_sampling_agrees_with_scoring(built, kind):
    model, template = loaded(built(kind))
    turns = [turn_of(template, saying("hello", *waves)) for waves in WAVES]
    requests = [Request(t.prompt_ids, 5, 1.0, n, images=t.images) for n, t in enumerate(turns)]

    async def sample():
        return await asyncio.gather(*map(BuiltinSampler(model, 4096).generate, requests))

    for turn, reply in zip(turns, asyncio.run(sample()), strict=True):
        sampled = support.turn(turn.prompt_ids, reply.ids, images=turn.images)
        (scores,) = support.learner(model).compute_logprobs([sampled])
        assert scores == pytest.approx(reply.logprobs, abs=1e-4)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "OGG", "MP3"])
@pytest.mark.parametrize("rate", [8000, 44_100])
def test_any_format_rate_and_number_of_channels_is_the_same_sound(kind, rate):
    stereo = samples(0, rate=rate)[:, None] * [1.5, 0.5]
    heard = audio.decoded(contents(as_media(as_bytes(stereo, rate, kind))), RATE)
    assert len(heard) == len(samples(0))
    assert np.abs(heard - samples(0))[800:-800].mean() < 0.02


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (b"RIFF\0\0\0\0WAVEfmt ", "damaged"),
        (as_bytes(samples(0)[:0]), "empty"),
        ("data:audio/mp4;base64,AAAAIGZ0eXBNNEEg", "not one of WAV"),
        ("https://example.com/a.wav", "never fetched"),
        ({"array": [0, 20_000], "sampling_rate": RATE}, "between -1 and 1"),
    ],
    ids=range(5),
)
def test_a_bad_sound_is_explained(given, message):
    with pytest.raises(cg.InputError, match=message):
        as_media(given)


@pytest.mark.parametrize(
    ("kind", "seconds", "message"), [("qwen2_audio", 1.1, "Cut"), ("idefics3", 1, "cannot hear")]
)
def test_a_sound_is_never_cut_or_dropped_in_silence(built, kind, seconds, message):
    template, _ = load_chat(cg.Config(model=built(kind)))
    with pytest.raises(cg.InputError, match=message):
        turn_of(template, saying("hello", samples(0, seconds)))


@pytest.fixture
def listening(settings, tmp_path):
    rows = []
    for n in range(6):
        (tmp_path / f"{n}.wav").write_bytes(as_bytes(samples(n)))
        rows.append({"prompt": "hello", "audio": f"{n}.wav", "answer": "the city"})
    data = {"train": support.write_lines(tmp_path / "heard.jsonl", rows), "held_out": 2}
    return settings | {"data": data, "steps": 2}


@pytest.mark.parametrize(
    ("kind", "more"), [("voxtral", {"precision": "bf16"}), ("qwen2_audio", {"lora.rank": 2})]
)
def test_a_run_trains_on_sounds_and_its_export_still_hears(built, listening, kind, more):
    run = cg.train(listening, model=built(kind), **more)
    assert all(line["grad_norm"] > 0 for line in support.training_lines(run.out))
    (turn,) = support.read_lines(run.out / "episodes/eval-000002.jsonl")[0]["turns"]
    kept = (run.out / turn["added_messages"][0]["images"][0]).read_bytes()
    assert kept in {file.read_bytes() for file in run.out.parent.glob("*.wav")}
    exported = support.document("export", run.out, "--out", run.out.with_name("merged"))["path"]
    turns = [turn_of(loaded(name)[1], saying("a", samples(0))) for name in (exported, built(kind))]
    assert turns[0].prompt_ids == turns[1].prompt_ids


def test_a_tool_can_return_a_sound(built, listening):
    def voicemail() -> list:
        """Play the newest message."""
        return ["From the bank:", {"array": samples(9), "sampling_rate": RATE}]

    async def rollout(task, ctx):
        result = await Toolbox([voicemail], 60, 99).result(
            cg.ToolCall("voicemail", {}), ["voicemail"]
        )
        asked = {"role": "assistant", "tool_calls": [{"name": "voicemail", "arguments": {}}]}
        await ctx.chat([*task.messages, asked, result], [support.tool("voicemail")])

    with cg.Run(listening, model=built("qwen2_audio"), eval={"every": 0}) as run:
        groups = run.collect(rollout, run.tasks[:1])
        assert run.update(run.advantages(groups))["logprob_gap/max"] < 1e-4
    assert groups[0].episodes[0].turns[0].images[1] == as_media(as_bytes(samples(9)))


@pytest.mark.parametrize("kind", [*hearing.KINDS, "idefics3", "qwen3_vl"])
def test_vllm_is_sent_each_file_and_the_ids_that_it_expands(built, kind):
    config = cg.Config(model=built(kind))
    template = load_chat(config)[0]
    files = [samples(0), samples(1, 0.9)] if kind in hearing.KINDS else None
    talk = saying("hello", *files) if files else seeing.showing("a", *map(seeing.picture, (0, 1)))
    turn, server = turn_of(template, talk), object.__new__(VllmServer)
    server.config = config
    body = server._with_media(SimpleNamespace(prompt_ids=turn.prompt_ids, images=turn.images))
    sent = [base64.b64decode(part["url"].partition(",")[2]) for part in body["content_parts"]]
    assert sent == list(map(contents, turn.images))
    if kind == "voxtral":
        expected = their_inputs(built(kind), kind, files)["input_ids"][0].tolist()
    else:
        parts = [p | {"type": p["type"].removeprefix("input_")} for p in talk[0]["content"]]
        expected = template.tokenizer.apply_chat_template(
            support.ask(parts), add_generation_prompt=True
        )["input_ids"]
    assert body["token_ids"][-20:] == expected[-20:]
    assert body["token_ids"].count(place := template.media.placeholder) == expected.count(place)


def test_a_row_may_be_speech_alone(tmp_path):
    (tmp_path / "a.wav").write_bytes(as_bytes(samples(0)))

    def read(**more):
        file = support.write_lines(
            tmp_path / "a.jsonl", [{"audio": "a.wav", "answer": "b", **more}]
        )
        return read_tasks(file, Data())[0][0].messages

    assert read() == read(transcript="a") == read(prompt="", speaker="c") == read(duration=1.2)
    assert [(m["content"], len(m["images"])) for m in read()] == [("\ufffc", 1)]
    with pytest.raises(cg.InputError, match=r"data.columns.prompt"):
        read(asked="Who is it?")


@pytest.mark.parametrize("column", ["audio", "audio_path"])
def test_a_sound_is_heard_or_refused_whatever_its_name(tmp_path, column):
    whole = as_bytes(samples(0))
    for name, data in {
        "plain": whole,
        "a.webm": b"\x1aE\xdf\xa3",
        "cut.wav": whole[:-2000],
    }.items():
        (tmp_path / name).write_bytes(data)

    def read(name):
        row = {column: name, "images": [], "duration": 1.2, "answer": "b", "prompt": "Do it."}
        return read_tasks(support.write_lines(tmp_path / "a.jsonl", [row]), Data())[0][0].messages

    assert images_in(read("plain"))[0].digest == as_media(whole).digest
    for name, cause in {"a.webm": "not one of WAV", "gone": "not exist", "cut.wav": "cut"}.items():
        with pytest.raises(cg.InputError, match=f"the sound .*{cause}"):
            read(name)


def test_channels_may_come_first():
    stereo = np.stack([samples(0), samples(1)])
    first, last = (as_media({"array": one, "sampling_rate": RATE}) for one in (stereo, stereo.T))
    assert first == last
