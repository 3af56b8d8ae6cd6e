"""A mesh computes what one process does. With SGD, since Adam would hide a wrong scale."""

import random
from dataclasses import replace
from functools import cache, partial

import meshes
import pytest
import support
import torch
import transformers
import unusual_models
from peft import PeftModel
from torch.distributed.fsdp import fully_shard

import callgrove as cg
from callgrove.cluster.learners import RemoteLearner
from callgrove.protocols import Needs

MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", {"vocab_size": 35}),  # Biases, and rows that do not divide evenly.
    "qwen3": ("qwen3-mixed", {}),
    "mistral": ("mistral-window", {"num_hidden_layers": 3}),
    "granite": ("granite", {"embedding_multiplier": 3.0, "logits_scaling": 2.0}),
    "qwen3-moe": ("qwen3_moe", MOE),
    "one-expert": ("mixtral", {"num_local_experts": 1, "num_experts_per_tok": 1}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "phi3-longrope": ("phi3", unusual_models.LONGROPE),  # It runs flat.
    "not-plain": ("llama", {"logit_scale": 3.0}),  # So does this, with its own forward's head.
}
# With larger weights, three steps of a delta net magnify rounding past the tolerance.
MODELS |= {k: (k, own | {"initializer_range": 0.1}) for k, own in unusual_models.ON_TREE.items()}
LORA = {"lora": {"rank": 2, "targets": ["q_proj", "v_proj", "o_proj"]}}
NEEDS = Needs(reference=False)
FLAT = {"shard": 2}, "phi3-longrope"
FEW_EXPERTS = {"shard": 2}, "one-expert"
CASES = [
    *(({axis: 2}, name) for axis in ("replicate", "shard") for name in ("llama", "qwen3-moe")),
    *(({"tensor": 2}, name) for name in ("llama", "qwen2", "qwen3")),
    *(({"pipeline": 2}, name) for name in ("llama", "qwen3", "mistral", "granite")),
    *(({"context": 2}, name) for name in ("llama", "mistral")),
    *(({"expert": 2}, name) for name in ("qwen3-moe", "mixtral", "gpt_oss")),
    FEW_EXPERTS,
    FLAT,
    *(({"shard": 2}, name) for name in ("not-plain", *unusual_models.ON_TREE)),
    ({"shard": 2, "offload": True}, "qwen2"),
    ({"shard": 2, "tensor": 2}, "llama"),
    ({"shard": 2, "tensor": 2}, "qwen3"),
    ({"replicate": 2, "shard": 2}, "qwen2"),
]
MORE_CASES = [
    *(({axis: 2}, "qwen3_5_text") for axis in ("pipeline", "tensor")),
    *(({axis: 2}, "gpt_oss") for axis in ("tensor", "context")),
    ({"replicate": 2, "tensor": 2}, "qwen3"),
    ({"shard": 2, "pipeline": 2}, "llama"),
    ({"tensor": 2, "pipeline": 2}, "llama"),
    ({"context": 2, "pipeline": 2}, "qwen3"),
    ({"shard": 2, "context": 2}, "qwen3"),
    ({"tensor": 2, "context": 2}, "qwen3"),
    ({"shard": 2, "expert": 2}, "qwen3-moe"),
    ({"shard": 2, "tensor": 2}, "one-expert"),
    ({"replicate": 2, "expert": 2}, "mixtral"),
    ({"expert": 2, "tensor": 2}, "qwen3-moe"),
    ({"expert": 2, "context": 2}, "mixtral"),
    ({"expert": 2, "pipeline": 2}, "mixtral"),
]
TRIPLES = [
    ({"shard": 2, "tensor": 2, "context": 2}, "qwen3"),
    ({"replicate": 2, "shard": 2, "pipeline": 2}, "llama"),
    ({"shard": 2, "expert": 2, "tensor": 2}, "qwen3-moe"),
    ({"shard": 2, "tensor": 2, "pipeline": 2}, "llama"),
    ({"replicate": 2, "expert": 2, "context": 2}, "mixtral"),
    ({"tensor": 2, "context": 2, "pipeline": 2}, "qwen3"),
    ({"replicate": 2, "shard": 2, "tensor": 2}, "qwen3"),
    ({"shard": 2, "expert": 2, "pipeline": 2}, "mixtral"),
]
AXES = [({axis: 2}, "llama") for axis in ("replicate", "shard", "tensor", "pipeline", "context")]
AXES += [({"expert": 2}, "qwen3-moe"), ({"shard": 2, "tensor": 2}, "qwen3")]
AXES += [({"replicate": 2, "shard": 2}, "qwen2")]


def slow(cases):
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]


def label(value):
    return "x".join(value) if isinstance(value, dict) else None


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @cache
    def saved(name):
        kind, options = MODELS[name]
        support.network(kind, **options).save_pretrained(path := tmp_path_factory.mktemp(name))
        return str(path)

    return saved


@pytest.fixture(scope="module")
def ranks():
    """Starting a rank costs more than any of these tests, so they are kept until one fails."""
    running = {}

    def group(mesh):
        size = cg.Config(mesh=mesh).mesh.size
        if size not in running or running[size]._failure:
            running[size] = meshes.start(size)
        return running[size]

    yield group
    for started in running.values():
        meshes.stop(started)


def own_loss(inputs):
    """Not linear in the log-probabilities, per example, and with a gradient through entropy."""
    ratio = ((inputs.logprobs * inputs.mask).sum(-1) / inputs.mask.sum(-1)).exp()
    value = -ratio * inputs.advantages.sum(-1) - 0.1 * inputs.entropy.sum(-1)
    return value, {"ratio": ratio}


def per_token(inputs):
    return -inputs.advantages * inputs.logprobs


def three_steps(group, model, lr=0.05, **settings):
    """Each step's gradient and metrics, and the weights' whole change."""
    learner, _ = meshes.load(group, model, **settings)
    before, steps = meshes.tensors(group), []
    # In the second, one example leaves all other ranks with nothing.
    for seed, (groups, loss) in enumerate([((5, 2, 1), own_loss), ((1,), per_token)] * 2):
        if seed < 3:
            metrics = learner.accumulate(meshes.examples(seed, groups), loss, NEEDS)
            steps.append((meshes.tensors(group, gradients=True), metrics | learner.step(lr)))
    return steps, {name: after - before[name] for name, after in meshes.tensors(group).items()}


def assert_equal_runs(actual, expected):
    for (gradient, metrics), (wanted, numbers) in zip(actual[0], expected[0], strict=True):
        support.assert_same(gradient, wanted)
        del metrics["tokens/computed"], numbers["tokens/computed"]
        assert metrics == pytest.approx(numbers, rel=1e-4)
    support.assert_same(actual[1], expected[1])


@pytest.mark.parametrize(("mesh", "name"), CASES + slow(MORE_CASES), ids=label)
def test_gradients_and_steps_equal_one_process(ranks, folder, mesh, name):
    expected = three_steps(meshes.Alone(), folder(name))
    assert_equal_runs(three_steps(ranks(mesh), folder(name), mesh=mesh), expected)


@pytest.mark.parametrize(("mesh", "name"), AXES, ids=label)
def test_lora_and_clipping_equal_one_process(ranks, folder, mesh, name):
    settings = {**LORA, "optim.max_grad_norm": 0.5, "lr": 0.3}
    expected = three_steps(meshes.Alone(), folder(name), **settings)
    assert expected[0][0][1]["grad_norm"] > 0.5
    assert_equal_runs(three_steps(ranks(mesh), folder(name), mesh=mesh, **settings), expected)


@pytest.mark.parametrize("lora", [{}, LORA], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("mesh", "name"), [*AXES[1:4], *slow([AXES[0], *AXES[4:], FEW_EXPERTS])], ids=label
)
def test_a_checkpoint_moves_between_meshes_and_loads_in_transformers(
    ranks, folder, mesh, name, lora, tmp_path
):
    group, alone = ranks(mesh), meshes.Alone()
    group.all("set_file_size", 10_000)
    turns = [turn for example in meshes.examples(9) for turn in example.turns]
    outcomes = []
    for homes in ([alone] * 3, [group, alone, group]):
        saved = None
        for step, home in enumerate(homes):
            settings = {"mesh": mesh if home is group else {}, "functions": {"optimizer": momentum}}
            learner, _ = meshes.load(home, folder(name), saved, **settings, **lora)
            if saved:
                learner.load_optimizer(saved)
            learner.accumulate(meshes.examples(step), per_token, NEEDS)
            learner.step(0.1)
            learner.save_weights(saved := tmp_path / f"{len(outcomes)}-{step}")
            learner.save_optimizer(saved)
        assert learner.version == 3
        scores = {
            key: learner.compute_logprobs(turns, reference=key == "initial")
            for key in ("initial", "now")
        }
        scores = {key: torch.tensor(sum(values, ())) for key, values in scores.items()}
        network = transformers.AutoModelForCausalLM.from_pretrained(folder(name) if lora else saved)
        network = PeftModel.from_pretrained(network, saved).merge_and_unload() if lora else network
        outcomes.append(network.state_dict() | scores)
    support.assert_same(outcomes[1], outcomes[0])
    assert not torch.allclose(scores["now"], scores["initial"], atol=1e-2)


def with_scores(examples, seed):
    """As if from earlier weights and a reference, so that every clip and weight acts."""
    rng = random.Random(seed)

    def noise(count, mean):
        return tuple(rng.gauss(mean, 1) for _ in range(count))

    def scored(turn):
        fields = {"logprobs": -4, "old_logprobs": -4, "reference_logprobs": -4, "values": 0}
        own = {key: noise(len(turn.sampled_ids), mean) for key, mean in fields.items()}
        return replace(turn, **own)

    return [
        replace(e, turns=tuple(map(scored, e.turns)), targets=noise(e.tokens, 1)) for e in examples
    ]


def pairs_of(examples):
    made = []
    for chosen, rejected in zip(examples[::2], examples[1::2], strict=True):
        signs = (1.0,) * chosen.tokens + (-1.0,) * rejected.tokens
        made.append(cg.Example(chosen.turns + rejected.turns, signs, margin=0.3))
    return made


SCALAR = {"algorithm": "reward_model"}
OBJECTIVES = {
    "ppo": (partial(cg.losses.clipped, kl=0.1, entropy=0.1), list, {}),
    "critic": (cg.losses.value, list, SCALAR),
    "gspo": (partial(cg.losses.gspo, clip_low=0.3, clip_high=0.3), list, {}),
    "dpo": (partial(cg.losses.dpo, label_smoothing=0.1, nll=0.2), pairs_of, {}),
    "reward_model": (partial(cg.losses.bradley_terry, centre=0.01), pairs_of, SCALAR),
}


def objective_steps(group, model, objective, **settings):
    """Like `three_steps`. A scalar head starts at zero, so the rest learns from the second on."""
    loss, arranged, own = OBJECTIVES[objective]
    learner, _ = meshes.load(group, model, **own | settings)
    before, steps = meshes.tensors(group), []
    for seed in range(3):
        examples = arranged(with_scores(meshes.examples(seed), seed))
        measured = learner.measure(examples, loss)
        metrics = learner.accumulate(examples, loss, Needs())
        assert measured["loss"] == pytest.approx(metrics["loss"], rel=1e-4)
        steps.append((meshes.tensors(group, gradients=True), metrics | learner.step(0.02)))
    change = {name: after - before[name] for name, after in meshes.tensors(group).items()}
    assert all(tensor.any() for tensor in change.values())
    return steps, change, learner


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_two_ranks_and_the_smallest_micro_batch_equal_one_pass(ranks, folder, objective):
    run = partial(objective_steps, model=folder("llama"), objective=objective)
    for group, settings in (
        (ranks({"shard": 2}), {"mesh": {"shard": 2}}),
        (meshes.Alone(), {"micro_batch_tokens": 1}),
        (meshes.Alone(), {"tree": False}),
    ):
        expected = run(meshes.Alone(), micro_batch_tokens=10_000)
        assert 0 < expected[0][-1][1].get("clip_share", 0.5) < 1
        assert_equal_runs(run(group, **settings), expected)


@pytest.mark.parametrize("lora", [{}, LORA], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("mesh", "name"), [*AXES[2:4], *slow([*AXES[:2], *AXES[4:], FLAT])], ids=label
)
def test_a_critic_on_any_axis_equals_one_process_and_saves(
    ranks, folder, mesh, name, lora, tmp_path
):
    run = partial(objective_steps, model=folder(name), objective="critic", **lora)
    assert_equal_runs(actual := run(ranks(mesh), mesh=mesh), run(meshes.Alone()))
    turns = [turn for example in meshes.examples(9) for turn in example.turns]
    expected = sum(actual[2].compute_logprobs(turns), ())
    actual[2].save_weights(tmp_path)
    for home, settings in ((meshes.Alone(), {}), (ranks(mesh), {"mesh": mesh})):
        again, _ = meshes.load(home, folder(name), tmp_path, **SCALAR, **lora, **settings)
        assert sum(again.compute_logprobs(turns), ()) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("mesh", "name"), [AXES[1], AXES[3], FLAT], ids=label)
def test_scores_come_back_in_order_and_the_guard_runs_with_nothing_to_learn(
    ranks, folder, mesh, name
):
    examples = [replace(e, advantages=(0.0,) * e.tokens) for e in meshes.examples(0)[::-1]]
    turns = [turn for example in examples for turn in example.turns]
    found = []
    for group, own in ((meshes.Alone(), {}), (ranks(mesh), mesh)):
        learner, _ = meshes.load(group, folder(name), mesh=own)
        metrics = learner.accumulate(examples, per_token, Needs(zero_advantages=False))
        assert metrics["logprob_gap/mean"] > 0
        assert learner.step(0.1)["grad_norm"] == 0
        found.append((metrics, sum(learner.compute_logprobs(turns), ())))
    assert found[1][0] == pytest.approx(found[0][0], rel=1e-4)
    assert found[1][1] == pytest.approx(found[0][1], abs=1e-4)


def test_a_flat_rank_takes_several_sequences_in_each_pass(ranks, folder):
    group = ranks(mesh := {"shard": 2})
    learner, _ = meshes.load(group, folder("not-plain"), mesh=mesh)
    turns = [support.turn([n] * 8, [1, 2, 3]) for n in range(16)]
    group.all("count_passes")
    learner.accumulate([cg.Example((turn,), (1.0,) * 3) for turn in turns], per_token, NEEDS)
    assert group.all("count_passes") == [[(4, 10), (4, 10)]] * 2


def test_recurrent_layers_are_not_split_by_context(folder):
    group = meshes.start(2)
    try:
        with pytest.raises(cg.CallgroveError, match="cannot split recurrent layers"):
            meshes.load(group, folder("lfm2"), mesh={"context": 2})
    finally:
        meshes.stop(group)


def momentum(parameters):
    return torch.optim.SGD(parameters, lr=1.0, momentum=0.9)


@pytest.mark.parametrize(("mesh", "name"), AXES[1:], ids=label)
def test_no_rank_ever_holds_the_whole_model(ranks, folder, mesh, name):
    def nothing_read_yet(model, mesh):
        assert all(parameter.is_meta for parameter in model.parameters())

    meshes.load(alone := meshes.Alone(), folder(name))
    meshes.load(ranks(mesh), folder(name), mesh=mesh, functions={"parallelize": nothing_read_yet})
    assert max(ranks(mesh).all("elements_held")) < 0.6 * alone.all("elements_held")[0]


@pytest.mark.parametrize(("mesh", "name"), [AXES[1], *slow(AXES[2:6])], ids=label)
def test_bf16_keeps_fp32_weights_and_nearly_the_gradient(ranks, folder, mesh, name):
    found = []
    for group, settings in (
        (meshes.Alone(), {}),
        (ranks(mesh), {"mesh": mesh, "precision": "bf16"}),
    ):
        learner, facts = meshes.load(group, folder(name), **settings)
        learner.accumulate(meshes.examples(0), per_token, NEEDS)
        gradients = meshes.tensors(group, gradients=True)
        found.append(torch.cat([gradients[key].flatten() for key in sorted(gradients)]))
        assert facts["path"] == "tree"
        assert {tensor.dtype for tensor in meshes.tensors(group).values()} == {torch.float32}
    assert 1e-4 < (found[1] - found[0]).norm() / found[0].norm() < 0.15


def test_own_loading_and_layout_give_the_same_gradient(ranks, folder):
    def whole_model(name, **options):
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=options["dtype"])

    def mlps_apart(model, mesh):
        for layer in model.model.layers:
            fully_shard(layer.mlp, mesh=mesh["dp_replicate", "dp_shard"])

    mesh, functions = {"shard": 2}, {"load_model": whole_model, "parallelize": mlps_apart}
    actual = three_steps(ranks(mesh), folder("llama"), mesh=mesh, functions=functions)
    assert_equal_runs(actual, three_steps(meshes.Alone(), folder("llama")))


def test_a_layout_that_would_not_sum_gradients_is_refused(ranks, folder):
    def forgets_replicas(model, mesh):
        fully_shard(model.model.layers[0], mesh=mesh["dp_shard"])

    mesh, functions = {"replicate": 2}, {"parallelize": forgets_replicas}
    with pytest.raises(cg.InputError, match="would not be summed"):
        meshes.load(ranks(mesh), folder("llama"), mesh=mesh, functions=functions)


def test_a_loss_that_fails_on_one_rank_gives_its_own_error(ranks, folder):
    mesh = {"pipeline": 2}
    learner, _ = meshes.load(ranks(mesh), folder("llama"), mesh=mesh)
    with pytest.raises(cg.InputError, match="The loss raised ZeroDivisionError"):
        learner.accumulate(meshes.examples(0), lambda inputs: 1 / 0, NEEDS)


# It comes last, since its eight ranks then keep their memory for the shortest time.
@pytest.mark.parametrize(("mesh", "name"), slow(TRIPLES), ids=label)
def test_three_axes_at_once_equal_one_process(ranks, folder, mesh, name):
    turns = [turn for example in meshes.examples(9) for turn in example.turns]
    runs, scores = [], []
    for group, own in ((meshes.Alone(), {}), (ranks(mesh), mesh)):
        runs.append(three_steps(group, folder(name), mesh=own))
        scores.append(sum(RemoteLearner(group).compute_logprobs(turns), ()))
    assert_equal_runs(runs[1], runs[0])
    assert scores[1] == pytest.approx(scores[0], abs=1e-3)
