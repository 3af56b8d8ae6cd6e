import pytest
import support
import torch

import callgrove as cg
from callgrove.engine.learning import logits
from callgrove.engine.learning.packing import PASS_FACTORS, by_shared_prefix, pack
from callgrove.protocols import Needs

PLAIN = Needs(reference=False)


def reinforce(inputs):
    return -inputs.advantages * inputs.logprobs


def example(sampled, advantage, prompt=(1, 2, 3)):
    return cg.Example((support.turn(prompt, sampled),), (advantage,) * len(sampled))


def test_a_shared_prompt_is_computed_once():
    examples = [example([n, 1, 2], 1.0, prompt=[7] * 100) for n in range(8)]
    metrics = support.learner(support.model()).accumulate(examples, reinforce, PLAIN)
    assert (metrics["tokens/flat"], metrics["tokens/computed"]) == (8 * 102, 100 + 8 * 2)


def test_a_prompt_over_the_budget_is_still_shared():
    units = [example([n, 1, 2], 1.0, prompt=[7] * 100).turns for n in range(8)]
    assert pack(units, 64) == [list(range(8))]


@pytest.mark.parametrize(("reply", "most"), [(2, 1.1), (12, 1.6)])
@pytest.mark.usefixtures("cheap_passes")
def test_a_prompt_over_the_budget_is_shared_by_turns_that_branch_from_it(reply, most):
    # As they do when the template spells a past reply otherwise, or drops its thinking.
    turns = tuple(support.turn([7] * 400 + [1] * n, [2 + n] * reply) for n in range(6))
    examples, found = [cg.Example(turns, (1.0,) * 6 * reply)], []
    for model in (support.model(), support.model(tree=False)):
        model.kept_tokens = 16
        found.append((model, support.learner(model, 64).accumulate(examples, reinforce, PLAIN)))
    assert found[0][1]["tokens/computed"] < most * 400
    support.assert_same(*({n: p.grad for n, p in model.trained.items()} for model, _ in found))


def test_batches_end_at_the_kept_tokens_unless_that_would_repeat_a_long_prefix():
    def groups(shared):
        prompts = ([7] * shared + [task] * (40 - shared) for task in (1, 2))
        return [example([n, 1, 2], 1.0, prompt).turns for prompt in prompts for n in (1, 2)]

    assert pack(groups(2), 1000) == [[0, 1, 2, 3]]
    assert pack(groups(2), 1000, kept=50) == [[0, 1], [2, 3]]
    assert pack(groups(30), 1000, kept=50) == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("device", "prompt", "budget", "passes"),
    [("cpu", 100, 1000, 7), ("cuda", 100, 1000, 1), ("cuda", 100, 500, 2), ("cuda", 1500, 400, 4)],
)
def test_a_gpu_takes_few_passes_and_only_a_long_prefix_apart(
    device, prompt, budget, passes, monkeypatch
):
    monkeypatch.setitem(PASS_FACTORS, support.DEVICE, PASS_FACTORS[device])
    model, seen = support.model(), []
    model.kept_tokens = 300  # On a CPU, the kept prompt leaves room for one reply in a pass.
    model.network.get_input_embeddings().register_forward_hook(lambda *_: seen.append(1))
    examples = [example([n] * 130, 1.0, [7] * prompt) for n in range(6)]
    support.learner(model, budget).accumulate(examples, reinforce, PLAIN)
    assert len(seen) == passes


def test_a_prefix_gets_its_own_pass_only_where_that_saves_work():
    def group(task, prompt, reply):
        return [example([n] * reply, 1.0, [task] * prompt).turns for n in range(4)]

    agents, fitting, long_prompt = group(1, 350, 270), group(2, 350, 30), group(3, 3000, 200)
    assert by_shared_prefix(agents + fitting + long_prompt, 4096, 640) == [
        (349, [0, 1, 2, 3]),
        (0, list(range(4, 12))),
    ]
    assert pack(agents, 4096, kept=640, prefix=349) == [[0, 1], [2, 3]]
    # It would otherwise be computed for each of two micro-batches.
    assert by_shared_prefix(group(3, 3000, 500), 4096, 640)[0] == (2999, [0, 1, 2, 3])


@pytest.mark.parametrize("system", [0, 150, 170, 700])
def test_a_system_prompt_does_not_hide_the_shared_prefix_of_each_task(system):
    prompts = [[9] * system + [task] * 1500 for task in range(3)]
    units = [example([n] * 400, 1.0, prompt).turns for prompt in prompts for n in range(8)]
    expected = [(system + 1499, list(range(start, start + 8))) for start in (0, 8, 16)]
    assert by_shared_prefix(units, 4096, 640) == expected


def test_skipped_examples_still_count_in_the_normaliser():
    model = support.model()
    examples = [example([4, 5], 1.0), example([6, 7, 8, 9], 0.0)]
    full = support.learner(model).accumulate(examples, reinforce, PLAIN)
    expected = support.gradients(model)
    needs = Needs(reference=False, zero_advantages=False)
    skipping = support.learner(model).accumulate(examples, reinforce, needs)
    support.assert_same(support.gradients(model), expected)
    assert skipping["tokens/computed"] < full["tokens/computed"]


def test_token_mean_matches_the_worked_example():
    def loss(inputs):
        return inputs.advantages + 0 * inputs.logprobs

    examples = [example([4], 1.0), example([5, 6, 7], 2.0)]
    assert support.learner(support.model()).accumulate(examples, loss, PLAIN)["loss"] == 1.75


def test_nan_on_padding_does_not_reach_the_gradient():
    model, examples = support.model(), [example([4], 1.0), example([5, 6, 7], -1.0)]
    support.learner(model).accumulate(examples, reinforce, PLAIN)
    expected = support.gradients(model)
    support.learner(model).accumulate(examples, lambda i: reinforce(i) / i.mask, PLAIN)
    support.assert_same(support.gradients(model), expected)


@pytest.mark.parametrize(
    "loss", [lambda i: i.logprobs * torch.nan, lambda i: (i.logprobs - i.old_logprobs).sqrt()]
)
def test_a_step_that_is_not_finite_is_skipped(loss):
    model = support.model()
    learner = support.learner(model)
    learner.accumulate([example([4, 5], 1.0)], loss, PLAIN)
    assert learner.step(0.1)["updates/not_finite"] == 1
    assert learner.version == 0
    torch.testing.assert_close(
        model.network.cpu().state_dict(), support.network("llama").state_dict()
    )


def test_the_gradient_is_clipped_and_its_norm_is_reported_from_before():
    model = support.model()
    learner = support.learner(model, max_grad_norm=0.5, betas=(0.0, 0.0))
    learner.accumulate([example([4, 5], 100.0)], reinforce, PLAIN)
    norm = torch.nn.utils.get_total_norm(support.gradients(model).values())
    assert learner.step(0.1)["grad_norm"] == pytest.approx(float(norm))
    applied = [state["exp_avg"] for state in learner._optimizer.state.values()]
    assert float(torch.nn.utils.get_total_norm(applied)) == pytest.approx(0.5, rel=1e-4)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda i: reinforce(i).mean(), "Leave out the mean"),
        (lambda i: i.advantages, "no gradient"),
        (lambda i: i.reference_logprobs, "reference=False"),
        (lambda i: (i.logprobs, None), "a dict of metrics"),
        (lambda i: i.logprobs.exp().mul_(2), "cannot be differentiated"),
        (lambda i: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_wrong_loss_is_explained(loss, message):
    with pytest.raises(cg.InputError, match=message):
        support.learner(support.model()).accumulate([example([4], 1.0)], loss, PLAIN)


def test_logits_are_made_only_for_sampled_ids_and_in_slices(monkeypatch):
    monkeypatch.setitem(logits.LOGITS_PER_SLICE, support.DEVICE, 100)
    model, shapes = support.model(), []
    model.adjusted = lambda made: shapes.append(made.shape) or made
    support.learner(model).compute_logprobs([support.turn([7] * 100, range(10))])
    assert shapes == [(10, 8)] * 4
    support.learner(model).compute_logprobs([support.turn([7], [8] * 100)])
    assert shapes[4:] == [(100, 2)] * 16  # Many rows do not narrow the slices without end.
