import sys
from unittest.mock import patch

import numpy as np
import pytest
import support
import torch
import transformers

import callgrove as cg
from callgrove.engine.learning import passes
from callgrove.engine.sampling import sampler
from callgrove.errors import OutOfMemory
from callgrove.models.loading import ModelSpec, load_model
from callgrove.models.memory import budgets
from callgrove.models.memory.free_memory import Memory, memory_of
from callgrove.models.memory.recompute import recompute_activations
from callgrove.models.pretrained import load_network
from callgrove.models.probe import probe_head
from callgrove.protocols import Needs, Request

CPU, NOTHING = torch.device("cpu"), Needs(reference=False)


def examples(count=6, prompt=40, answer=8):
    draws = np.random.default_rng(0).integers(1, 30, (count, prompt + answer)).tolist()
    turns = (support.turn(ids[:prompt], ids[prompt:]) for ids in draws)
    return [cg.Example((turn,), (1.0,) * answer) for turn in turns]


def loaded(name, trainable=True, **settings):
    config = cg.Config(model=str(name), device=support.DEVICE, precision="fp32").updated(settings)
    return load_model(ModelSpec(config), trainable=trainable)


def saved_bytes(model, batch):
    """What a training pass keeps for the backward pass, apart from the weights."""
    weights = {p.untyped_storage().data_ptr() for p in model.network.parameters()}
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        outputs = passes.forward(model, [turn for one in batch for turn in one.turns])
    assert outputs.outputs_E.requires_grad
    return sum(size for place, size in kept.items() if place not in weights)


# In 8 bits, a GPU may round a weight that lies halfway between two values to the other one.
@pytest.mark.parametrize("bits", [4, pytest.param(8, marks=support.on_cpu)])
def test_a_quantised_base_is_small_and_learns_as_its_rounded_weights_would(wide, tmp_path, bits):
    load_network(wide, torch.float32, rounded=bits).save_pretrained(tmp_path)
    ours, rounded = (
        loaded(wide, **{"lora.rank": 2, "lora.bits": bits}),
        loaded(tmp_path, **{"lora.rank": 2}),
    )
    matrices = [m.network.model.layers[0].mlp.up_proj.base_layer.weight for m in (ours, rounded)]
    assert matrices[0].nbytes * 32 == matrices[1].nbytes * bits
    found = []
    for model in (ours, rounded, loaded(wide, **{"lora.rank": 2})):
        support.learner(model).accumulate(examples(), cg.losses.nll, NOTHING)
        found.append({name: p.grad for name, p in model.trained.items()})
    support.assert_same(found[0], found[1])
    with pytest.raises(AssertionError):
        support.assert_same(found[0], found[2])


def test_the_rounding_does_not_depend_on_the_precision(wide):
    models = (loaded(wide, lora={"rank": 2, "bits": 4}, precision=p) for p in ("fp32", "bf16"))
    assert torch.equal(*(m.network.model.layers[0].mlp.up_proj.base_layer.weight for m in models))


def test_no_wide_copy_of_a_quantised_matrix_is_kept(wide):
    settings = {"lora.rank": 2, "recompute": False}
    plain, quantised = (loaded(wide, **settings, **{"lora.bits": bits}) for bits in (0, 4))
    assert saved_bytes(quantised, examples(1)) < 1.05 * saved_bytes(plain, examples(1))


@pytest.mark.parametrize(
    "frugal",
    [
        {"lora": {"rank": 2, "bits": 4}, "loss.kl": 0.1},
        {"lora": {"rank": 2, "bits": 8}, "algorithm": "ppo", "precision": "bf16"},
        {"optim.bits": 8, "offload_activations": True},
    ],
)
def test_frugal_runs_resume_exactly_and_evaluate_as_they_trained(settings, wide, frugal):
    settings = cg.Config(**settings).updated({"model": wide, "steps": 2, **frugal})
    with patch("callgrove.engine.learning.learner.load_model", wraps=load_model) as loads:
        whole = cg.train(settings)
    assert loads.call_count == 1 + ("algorithm" in frugal)  # No copy for sampler or reference.
    cg.train(settings, out=(parts := whole.out.with_name("parts")), steps=1)
    cg.train(settings, out=parts, resume=True)
    assert support.weights(parts) == support.weights(whole.out)
    assert all(line["grad_norm"] > 0 for line in support.training_lines(parts))
    if "precision" not in frugal:
        assert (
            support.document("eval", parts, "--trust")["reward"]
            == support.evaluation_lines(parts)[-1]["eval/reward"]
        )


def test_the_8_bit_optimiser_keeps_a_quarter_of_the_state(wide):
    sizes = []
    for bits in (8, 32):
        learner = support.learner(loaded(wide), bits=bits)
        learner.accumulate(examples(), cg.losses.nll, NOTHING)
        learner.step(1e-3)
        states = learner._optimizer.state.values()
        sizes.append(sum(v.nbytes for s in states for v in s.values() if torch.is_tensor(v)))
    assert sizes[0] < 0.28 * sizes[1]


def test_a_later_stage_starts_from_what_an_earlier_one_learned_on_a_quantised_base(settings, wide):
    lora = {"rank": 2, "bits": 4}
    settings |= {"lora": lora, "eval": {"every": 0}, "steps": 1}
    first, narrow = cg.train(settings, model=wide).out, {"lora.targets": ["v_proj"]}
    second = cg.train(settings, model=first, out=first.with_name("second"), **narrow).out
    turns = [example.turns[0] for example in examples(2)]

    def scores(model):
        return torch.tensor(support.learner(model).compute_logprobs(turns))

    for run in (first, second):
        trained = scores(loaded(run / "checkpoints/step-000001/model", trainable=False))
        compact, merged = loaded(run / "model", trainable=False), loaded(run / "model")
        assert (compact.bits, merged.bits) == (4, 0)
        assert torch.allclose(scores(compact), trained, atol=1e-4)
        assert torch.allclose(scores(merged), trained, atol=1e-4)
    begun = scores(loaded(first / "model", lora=lora))
    assert torch.allclose(begun, scores(loaded(first / "model")), atol=1e-4)
    assert not torch.allclose(begun, scores(loaded(wide, lora=lora)), atol=1e-2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lora.bits": 4}, "without lora.rank"),
        ({"lora.bits": 3, "lora.rank": 2}, "0, 4 or 8"),
        ({"lora.bits": 4, "lora.rank": 2, "mesh.shard": 2}, "for one device"),
        ({"optim.bits": 8, "mesh.shard": 2}, "for one device"),
        ({"lora.bits": 4, "lora.rank": 2, "sampler.engine": "vllm"}, "other weights"),
        ({"offload_activations": True, "recompute": False}, "what recompute keeps"),
        ({"lora.bits": "4", "lora.rank": 2}, "`quant` extra"),
    ],
)
def test_what_cannot_work_is_refused(settings, monkeypatch, change, message):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(cg.InputError, match=message):
        cg.train(settings, **change)


def test_offloading_takes_each_layers_input_and_keeps_the_gradient():
    plain, offloaded = support.model(), support.model()
    recompute_activations(offloaded, offload=True)
    for model in (plain, offloaded):
        support.learner(model).accumulate(examples(), cg.losses.nll, NOTHING)
    support.assert_same(support.gradients(offloaded), support.gradients(plain))
    recompute_activations(plain)
    taken = saved_bytes(plain, examples(1)) - saved_bytes(offloaded, examples(1))
    assert taken == 2 * 47 * 32 * 4


@pytest.mark.parametrize("tree", [True, False])
def test_logits_are_not_kept_for_each_answer_token(tree):
    model = support.model(tree=tree, vocab_size=150_000, hidden_size=16)
    if not tree:
        probe_head(model)
    short, long = (saved_bytes(model, examples(1, 4, answer)) for answer in (16, 64))
    assert long - short < 150_000 * 4


def test_a_head_that_we_cannot_repeat_is_left_to_the_model():
    model = support.model(tree=False)
    model.network.register_forward_hook(
        lambda _, inputs, output: output.logits.mul_(2) is None or output
    )
    probe_head(model)
    assert not model.has_plain_head


def test_what_a_long_row_keeps_is_linear_in_its_length():
    model = support.model()
    short, long = (saved_bytes(model, examples(1, length)) for length in (500, 2000))
    assert long < 4.1 * short


def limited(model, tokens):
    """As a GPU that holds so many tokens. It fails going backward, with gradients half made."""

    def check(module, inputs, output):
        def fail(gradient=None):
            if output.shape[1] > tokens:
                raise torch.OutOfMemoryError("CUDA out of memory")

        output.register_hook(fail) if output.requires_grad else fail()

    model.network.model.embed_tokens.register_forward_hook(check)
    return model


def test_out_of_memory_halves_the_budget_and_gives_the_same_step(caplog):
    roomy, tight = support.model(), limited(support.model(), 150)
    tight.kept_tokens = 1024
    turns = [example.turns[0] for example in examples()]
    results = [
        support.learner(m, 1024).accumulate(examples(), cg.losses.nll, NOTHING)
        for m in (roomy, tight)
    ]
    support.assert_same(support.gradients(tight), support.gradients(roomy))
    assert results[1]["loss"] == pytest.approx(results[0]["loss"])
    assert caplog.messages[-1].endswith("micro_batch_tokens=128.")
    assert tight.kept_tokens == 0
    scores = [
        torch.tensor(support.learner(m, 1024).compute_logprobs(turns)) for m in (roomy, tight)
    ]
    assert torch.allclose(*scores, atol=1e-5)
    with pytest.raises(OutOfMemory, match="one sequence at a time"):
        support.learner(limited(roomy, 10)).accumulate(examples(), cg.losses.nll, NOTHING)


def test_out_of_memory_in_sampling_gives_the_same_replies(caplog):
    requests = [Request(one.turns[0].prompt_ids, 8, 1.0, n) for n, one in enumerate(examples(12))]
    expected, choose, calls = support.generate(support.model(), requests), sampler.choose, []

    def failing_once(*arguments):
        calls.append(1)
        if len(calls) == 4:
            raise torch.OutOfMemoryError
        return choose(*arguments)

    with patch.object(sampler, "choose", failing_once):
        found = support.generate(limited(support.model(), 450), requests, 1024)
    assert [reply.ids for reply in found] == [reply.ids for reply in expected]
    assert caplog.messages[-1].endswith("sampling.cache_tokens=256.")
    with pytest.raises(OutOfMemory, match="one reply at a time"):
        support.generate(limited(support.model(), 10), requests)


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        (
            "0::/a/b",
            {
                "a/memory.max": 1000,
                "a/memory.current": 700,
                "a/memory.stat": "inactive_file 100",
                "a/b/memory.max": "max",
            },
        ),
        (
            "3:cpu:/\n2:memory:/docker/x",
            {
                "memory/memory.limit_in_bytes": 1000,
                "memory/memory.usage_in_bytes": 700,
                "memory/memory.stat": "total_inactive_file 100",
            },
        ),
    ],
)
def test_a_containers_limit_counts(tmp_path, listing, files):
    for name, text in {"../../../proc/self/cgroup": listing, **files}.items():
        file = (tmp_path / "sys/fs/cgroup" / name).resolve()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{text}\n")
    assert memory_of(CPU, tmp_path) == Memory(1000, 400)


def test_budgets_follow_the_memory_that_the_weights_leave(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)  # 6.7B parameters.
    config = cg.Config(model=str(tmp_path), precision="bf16", lora={"rank": 16})

    def chosen(gigabytes, **change):
        found = budgets.with_budgets(
            config.updated(change), "cuda", gigabytes * 10**9, training=True
        )
        return found.micro_batch_tokens, found.sampling.cache_tokens

    assert chosen(14) == (budgets.SMALLEST_BUDGET,) * 2
    assert chosen(14, **{"lora.bits": 4}) == (2048, 4096)
    assert chosen(80) == (16384, 32768)
    assert chosen(80, micro_batch_tokens=7)[0] == 7


def test_activations_are_kept_only_where_there_is_room(tmp_path):
    transformers.LlamaConfig(num_hidden_layers=8).save_pretrained(tmp_path)
    config = cg.Config(model=str(tmp_path), precision="bf16", lora={"rank": 16})

    def kept(gigabytes, device="cpu", **change):
        free = gigabytes * 10**9
        return budgets.with_budgets(config.updated(change), device, free, training=True).kept_tokens

    assert (kept(80), kept(14), kept(6), kept(80, kept_tokens=0)) == (1024, 640, 0, 0)
    assert [kept(gigabytes, "cuda") for gigabytes in (80, 24, 5)] == [4096, 2048, 0]
    assert kept(38, "cuda", **{"lora.rank": 0}) == 0 < kept(48, "cuda", **{"lora.rank": 0})
    assert kept(80, offload_activations=True) == kept(80, **{"mesh.shard": 2}) == 0
