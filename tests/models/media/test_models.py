import asyncio
import base64
import json
from functools import partial
from pathlib import Path
from unittest.mock import patch

import meshes
import pytest
import seeing
import support
import torch
import transformers
from seeing import picture, showing

import callgrove as cg
from callgrove.chat.media import opened
from callgrove.engine.learning.shared_prefix import SharedPrefix
from callgrove.engine.sampling import decoders
from callgrove.engine.sampling.sampler import BuiltinSampler
from callgrove.models.chats import load_chat
from callgrove.models.loading import ModelSpec, load_model
from callgrove.models.media import encoder as encoding
from callgrove.protocols import Needs, Request
from callgrove.records import images_in


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    made = {}
    return lambda kind: (
        made.get(kind) or made.setdefault(kind, seeing.build(kind, tmp_path_factory.mktemp(kind)))
    )


@pytest.fixture
def looking(built, settings, tmp_path):
    rows = []
    for n in range(6):
        picture(n).save(tmp_path / f"{n}.png")
        rows.append({"prompt": "hello", "image": f"{n}.png", "answer": "the city"})
    data = {"train": support.write_lines(tmp_path / "seen.jsonl", rows), "held_out": 2}
    return settings | {"model": built("idefics3"), "data": data, "steps": 2}


def loaded(name, tree=True):
    config = cg.Config(model=name, precision="fp32", device=support.DEVICE, tree=tree)
    model = load_model(ModelSpec(config), trainable=True)
    assert model.on_tree == tree, model.flat_reason
    return model, load_chat(config)[0]


def turn_of(template, messages, sampled):
    messages = list(map(template.message, messages))
    return support.turn(template.render(messages, []).ids, sampled, images=images_in(messages))


def some_turns(template):
    """Images that differ under equal placeholders, of two shapes, repeated, and in a history."""
    wide, reply = picture(2, (48, 24)), {"role": "assistant", "content": "the room"}
    talks = [
        showing("hello", picture(0)),
        showing("hello", picture(0)),
        showing("hello", picture(1)),
        showing("hello", picture(0), wide, picture(0)),
        [*showing("hello", picture(0)), reply, *showing("there", wide)],
        support.ask("hello"),
    ]
    return [turn_of(template, talk, (40 + n, 50, 60)) for n, talk in enumerate(talks)]


def plain_logprobs(network, processor, turn):
    """By transformers' own forward, from the pixels."""
    placeholder = network.config.image_token_id
    ids = torch.tensor([[placeholder if t < 0 else t for t in turn.prompt_ids + turn.sampled_ids]])
    inputs = {}
    if turn.images:
        inputs = dict(processor([list(map(opened, turn.images))], return_tensors="pt"))
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = (ids == placeholder).int()
    count = len(turn.sampled_ids)
    logprobs = network(input_ids=ids, use_cache=False, **inputs).logits[0].log_softmax(-1)
    return logprobs[-count - 1 : -1].gather(1, ids[0, -count:, None])[:, 0]


def plain(name):
    network = transformers.AutoModelForImageTextToText.from_pretrained(name).eval()
    family = json.loads(Path(name, "preprocessor_config.json").read_text())["image_processor_type"]
    return network, getattr(transformers, f"{family}Pil").from_pretrained(name)


@pytest.mark.parametrize("kind", seeing.KINDS)
def test_tree_and_flat_both_equal_plain_transformers_with_images(built, kind):
    network, processor = plain(built(kind))
    turns = some_turns(loaded(built(kind))[1])
    expected = torch.cat([plain_logprobs(network, processor, turn) for turn in turns])
    (-expected.mean()).backward()
    assert (
        expected[1]
        - plain_logprobs(network, processor, cg.Turn(**vars(turns[2]) | {"sampled_ids": (40, 50)}))[
            1
        ]
    ).abs() > 1e-3
    for tree in (True, False):
        model = loaded(built(kind), tree)[0]
        learner, examples = support.learner(model), [cg.Example((t,), (1.0,) * 3) for t in turns]
        scores = torch.tensor(learner.compute_logprobs(turns)).flatten()
        metrics = learner.accumulate(examples, cg.losses.nll, Needs(reference=False))
        found = {name: p.grad for name, p in model.trained.items()}
        wanted = {name: p.grad for name, p in network.named_parameters() if name in found}
        support.assert_same({"scores": scores, **found}, {"scores": expected.detach(), **wanted})
        assert not any("vis" in name or "connector" in name for name in found)
        assert (metrics["tokens/computed"] < metrics["tokens/flat"]) == tree


def gradient_of(learner, turns, tensors):
    examples = [cg.Example((turn,), (1.0,) * 3) for turn in turns]
    learner.accumulate(examples, cg.losses.nll, Needs(reference=False))
    return {"scores": torch.tensor(learner.compute_logprobs(turns)), **tensors()}


def test_a_head_that_is_not_plain_takes_images_in_batches_too(built):
    found = []
    for is_plain in (True, False):
        model, template = loaded(built("qwen3_vl"), tree=False)
        model.has_plain_head = is_plain
        gradients = partial(lambda m: {name: p.grad for name, p in m.trained.items()}, model)
        found.append(gradient_of(support.learner(model), some_turns(template), gradients))
    support.assert_same(*found)


@pytest.mark.slow
def test_ranks_that_have_unequal_numbers_of_images_stay_in_step(built):
    group = meshes.start(2)
    try:
        for kind, tree in (("idefics3", True), ("qwen3_vl", False)):
            turns = some_turns(loaded(built(kind))[1])
            # In the second, one rank has two images and the other has none.
            for batch in (turns, turns[3::2]):
                found = []
                for home, mesh in ((meshes.Alone(), {}), (group, {"shard": 2})):
                    learner, _ = meshes.load(home, built(kind), mesh=mesh, tree=tree)
                    gradients = partial(meshes.tensors, home, gradients=True)
                    found.append(gradient_of(learner, batch, gradients))
                support.assert_same(*found)
    finally:
        meshes.stop(group)


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl"])
@pytest.mark.usefixtures("cheap_passes")
def test_a_shared_prefix_may_hold_an_image(built, kind):
    model, template = loaded(built(kind))
    talk = showing("hello " * 80, picture(0))
    examples = [
        cg.Example((turn_of(template, talk, [n] * 150),), (1.0,) * 150) for n in range(40, 48)
    ]
    found = []
    for model.kept_tokens, prefixes in ((0, 0), (300, 1)):
        with patch("callgrove.engine.learning.learner.SharedPrefix", wraps=SharedPrefix) as made:
            support.learner(model).accumulate(examples, cg.losses.nll, Needs(reference=False))
        assert made.call_count == prefixes
        found.append({name: p.grad.clone() for name, p in model.trained.items()})
    support.assert_same(*found)


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl"])
@pytest.mark.parametrize("tree", [True, False])
def test_sampling_agrees_with_scoring_and_encodes_each_image_once(built, kind, tree):
    model, template = loaded(built(kind), tree)
    turns, encoder = some_turns(template), model.network.get_encoder("image")
    calls = []
    encoder.register_forward_hook(lambda *_: calls.append(1))

    async def sample():
        sampler = BuiltinSampler(model, 4096)
        asked = (Request(t.prompt_ids, 5, 1.0, n, images=t.images) for n, t in enumerate(turns))
        return await asyncio.gather(*map(sampler.generate, asked))

    # Passes that end inside an image.
    with (
        patch.object(decoders, "block_size", lambda _: 3),
        patch.object(decoders, "PREFILL_TOKENS", 7),
    ):
        replies = asyncio.run(sample())
    sampled = [
        support.turn(t.prompt_ids, r.ids, images=t.images)
        for t, r in zip(turns, replies, strict=True)
    ]
    for scores, reply in zip(
        support.learner(model).compute_logprobs(sampled), replies, strict=True
    ):
        assert scores == pytest.approx(reply.logprobs, abs=1e-4)
    assert len(calls) == 3


def test_a_sampled_or_written_placeholder_is_no_image(built):
    model, template = loaded(built("idefics3"))
    placeholder = model.network.config.image_token_id
    turn = turn_of(template, showing("an <image> tag", picture(0)), (placeholder, placeholder, 9))
    assert placeholder not in turn.prompt_ids
    assert len(support.learner(model).compute_logprobs([turn])[0]) == 3


def test_features_that_were_dropped_are_made_again(built):
    model, template = loaded(built("qwen2_5_vl"))
    turns, learner = some_turns(template), support.learner(model)
    expected = learner.compute_logprobs(turns)
    with patch.object(encoding, "KEPT_BYTES", 0):
        for turn, scores in zip(turns, expected, strict=True):
            assert learner.compute_logprobs([turn])[0] == pytest.approx(scores, abs=1e-4)
        assert len(model.images._kept) == 2


@pytest.mark.parametrize("tiles", [True, False])
def test_smolvlm_prompts_are_those_of_its_own_processor(built, tiles):
    name, images = built("idefics3"), [picture(0), picture(1, (48, 20))]
    template, _ = load_chat(cg.Config(model=name, vision={"tiles": tiles}))
    messages = showing("hello", *images)
    processor = transformers.Idefics3Processor(plain(name)[1], template.tokenizer, 4)
    text = template.tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    theirs = processor([images], text, do_image_splitting=tiles)["input_ids"][0]
    ours = template.render(list(map(template.message, messages)), []).ids
    assert [processor.image_token_id if token < 0 else token for token in ours] == list(theirs)
    assert (theirs.count(processor.image_token_id) > 8) == tiles


@pytest.mark.parametrize("more", [{}, {"lora": {"rank": 2, "bits": 4}}, {"algorithm": "sft"}])
def test_a_run_trains_on_images_resumes_and_keeps_them(looking, more):
    if "algorithm" in more:
        looking = {key: value for key, value in looking.items() if key != "group_size"}
    whole = cg.train(looking, **more, vision={"tiles": False})
    parts = looking | more | {"out": whole.out.with_name("parts"), "vision": {"tiles": False}}
    cg.train(parts, steps=1)
    cg.train(parts, resume=True)
    assert support.weights(parts["out"]) == support.weights(whole.out)
    assert all(line["grad_norm"] > 0 for line in support.training_lines(whole.out))

    (message,) = support.read_lines(whole.out / "episodes/eval-000002.jsonl")[0]["turns"][0][
        "added_messages"
    ]
    sources = {file.read_bytes() for file in whole.out.parent.glob("*.png")}
    assert (whole.out / message["images"][0]).read_bytes() in sources
    assert (
        support.document("eval", whole.out, "--trust")["reward"]
        == support.evaluation_lines(whole.out)[-1]["eval/reward"]
    )
    exported = support.document("export", whole.out, "--out", whole.out.with_name("merged"))
    assert plain(exported["path"])[1].do_image_splitting is False


def test_tool_results_and_observations_are_seen(built, settings):
    url = f"data:image/png;base64,{base64.b64encode(seeing.as_bytes(picture(1))).decode()}"

    class Camera:
        def reset(self, seed):
            return picture(0), {}

        def step(self, action):
            return {"view": url, "note": "moved"}, 1.0, False, False, {}

    async def rollout(task, ctx):
        await cg.use_env([], ctx, Camera, turns=2)
        call = {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {}}]}
        result = {"role": "tool", "content": [{"type": "image_url", "image_url": {"url": url}}]}
        await ctx.chat([*task.messages, call, result], [support.tool("look")])

    with cg.Run(
        settings, model=built("qwen3_vl"), eval={"every": 0}, vision={"max_pixels": 4096}
    ) as run:
        groups = run.collect(rollout, run.tasks[:1])
        metrics = run.update(run.advantages(groups))
    first, second, third = groups[0].episodes[0].turns
    assert [len(turn.images) for turn in (first, second, third)] == [1, 2, 1]
    assert second.messages[-1]["content"] == '{"view":"\ufffc","note":"moved"}'
    assert first.state != second.state
    assert metrics["logprob_gap/max"] < 1e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tiny: {"model": tiny}, "cannot see"),
        (lambda tiny: {"vision": {"max_pixels": 5000}}, "is for Qwen-VL"),
        (
            lambda tiny: {"chat": {"template": seeing.PARTS_ONLY.replace("<image>", "")}},
            "0 of 1 image files",
        ),
    ],
)
def test_an_image_is_never_dropped_in_silence(looking, tiny, change, message):
    with pytest.raises(cg.InputError, match=message):
        cg.train(looking | change(tiny))


def test_an_environment_may_write_over_its_image_file(looking, tmp_path):
    class Screen:
        def reset(self, seed):
            self.steps = iter(range(9))
            return self.step("")[0], {}

        def step(self, action):
            picture(next(self.steps)).save(file := tmp_path / f"screen-{id(self)}.png")
            return [{"role": "user", "content": "", "images": [file]}], 0.0, False, False, {}

    async def rollout(task, ctx):
        return await cg.use_env([], ctx, Screen, turns=3)

    with cg.Run(looking, eval={"every": 0}) as run:
        (group,) = run.collect(rollout, run.tasks[:1])
    shown = [opened(image).tobytes() for image in group.episodes[0].turns[-1].images]
    assert shown == [picture(n).tobytes() for n in range(3)]


def test_a_rollout_that_leaves_the_image_out_is_told(looking, caplog):
    async def blind(task, ctx):
        await ctx.chat(support.ask(task.messages[0]["content"]))

    cg.train(looking, rollout=blind, steps=1)
    assert "never showed to the model" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [{"mesh.shard": 2}, {"mesh.context": 2}, {"sampler.replicas": 1}, {"staleness": 1}]
)
def test_images_on_workers_give_the_gradient_of_one_process(looking, layout):
    alone = support.training_lines(cg.train(looking).out)
    spread = support.training_lines(
        cg.train(looking, **layout, out=looking["out"].with_name("b")).out
    )
    compared = 1 if "staleness" in layout else 2  # Its second batch is from older weights.
    norms = [[line["grad_norm"] for line in lines[:compared]] for lines in (spread, alone)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)
