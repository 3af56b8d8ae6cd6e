"""Distillation, against the same sums on transformers' own logits."""

from dataclasses import replace

import pytest
import scripted
import support
import torch
import transformers
from conftest import save_with_traps

import callgrove as cg
from callgrove.losses import Needs, declare
from callgrove.training.teacher import _hint_for

SGD = {"optimizer": "torch.optim:SGD", "optim": {"lr": 1.0, "max_grad_norm": 0}}
WEATHER = support.tool("weather", city="string")
CALL = cg.ToolCall("weather", {"city": "there"})


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Larger than the student, and with a head that has rows to spare."""
    return save_with_traps(tmp_path_factory.mktemp("teacher"), hidden_size=48, vocab_size=384)


@pytest.fixture
def distilling(settings, teacher):
    del settings["reward"]
    return settings | {"algorithm": "distill", "teacher": {"model": teacher}}


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


def logprobs_of(network, turn, prompt=None):
    prompt = prompt or turn.prompt_ids
    logits = network(torch.tensor([prompt + turn.sampled_ids])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)


async def twice(task, ctx):
    said = await ctx.chat(task.messages, task.tools)
    await ctx.chat([*task.messages, said, *support.ask("More.")], task.tools)


def one_update(settings, **more):
    with cg.Run(settings, **SGD | more, steps=1, eval={"every": 0}) as run:
        for groups in run.rollouts(twice):
            run.update(examples := run.advantages(groups))
    return run.result.out, [turn for example in examples for turn in example.turns]


def bucketed(logprobs, ids):
    top = logprobs.gather(1, ids).exp()
    return torch.cat([top, 1 - top.sum(1, keepdim=True)], 1)


def kl(first, second):
    return (first * (first / second).log()).sum()


@pytest.mark.parametrize("tree", [True, False])
@pytest.mark.parametrize("kind", ["forward", "reverse", "jsd", "sampled"])
def test_the_update_is_the_divergences_gradient(distilling, tiny, teacher, kind, tree):
    options = {"distill_top_k": 0} if kind == "sampled" else {"distill_divergence": kind}
    out, turns = one_update(distilling | {"loss": options}, tree=tree, micro_batch_tokens=64)
    student, other, total = load(tiny), load(teacher), 0
    for turn in turns:
        ours, theirs = logprobs_of(student, turn), logprobs_of(other, turn).detach()
        ids = theirs[:, :316].topk(16).indices
        p, q = bucketed(ours, ids), bucketed(theirs, ids)
        ours, theirs = (x[range(len(x)), list(turn.sampled_ids)] for x in (ours, theirs))
        total += {
            "forward": kl(q, p),
            "reverse": kl(p, q),
            "jsd": (kl(p, (p + q) / 2) + kl(q, (p + q) / 2)) / 2,
            "sampled": ((ours - theirs).detach() * ours).sum(),
        }[kind]
    (total / sum(len(turn.sampled_ids) for turn in turns)).backward()
    after = dict(load(out / "model").named_parameters())
    moved = {name: (p - after[name]).detach() for name, p in student.named_parameters()}
    for name, parameter in student.named_parameters():
        torch.testing.assert_close(moved[name], parameter.grad, atol=2e-6, rtol=1e-3)


@pytest.mark.parametrize("whose", ["teacher", "policy"])
def test_a_loss_gets_token_ids_and_both_models_top_logprobs(distilling, tiny, teacher, whose):
    seen = []

    @declare(Needs(reference=False, top_k=3, top_of=whose))
    def loss(inputs):
        seen.append(inputs)
        return inputs.top_logprobs.sum(-1)

    _, turns = one_update(distilling, loss=loss, group_size=1, tasks_per_step=1)
    (inputs,) = seen
    ours, theirs = (
        torch.cat([logprobs_of(load(folder), turn) for turn in turns]) for folder in (tiny, teacher)
    )
    ids = (ours if whose == "policy" else theirs)[:, :316].topk(3).indices
    assert inputs.token_ids[0].tolist() == [i for turn in turns for i in turn.sampled_ids]
    assert torch.equal(inputs.top_ids[0].cpu(), ids)
    torch.testing.assert_close(inputs.top_logprobs[0].cpu(), ours.gather(1, ids))
    torch.testing.assert_close(inputs.teacher_top_logprobs[0].cpu(), theirs.gather(1, ids))
    sampled = theirs.gather(1, inputs.token_ids.T.cpu()).T
    torch.testing.assert_close(inputs.teacher_logprobs.cpu(), sampled)


def test_with_no_reward_the_student_nears_its_teacher_and_resumes_exactly(distilling, tmp_path):
    whole = cg.train(distilling, steps=12, out=tmp_path / "whole").out
    gaps = [line["teacher/divergence"] for line in support.training_lines(whole)]
    assert sum(gaps[-3:]) < 0.8 * sum(gaps[:3])
    cg.train(distilling, steps=5)
    assert support.weights(cg.train(distilling, steps=12, resume=True).out) == support.weights(
        whole
    )
    assert support.document("eval", whole)["tasks"] == 2


def test_a_teacher_adds_to_a_reward(settings, teacher, tmp_path):
    def moved(name, **more):
        out, _ = one_update(settings | {"algorithm": "grpo", "out": tmp_path / name} | more)
        return load(out / "model").lm_head.weight - load(settings["model"]).lm_head.weight

    taught = {"teacher.model": teacher}
    both, alone = moved("both", **taught), moved("alone", **taught, advantage="none")
    torch.testing.assert_close(both, moved("reward") + alone, atol=1e-6, rtol=1e-3)
    assert alone.norm() > 0.01


@pytest.mark.parametrize("lora", [{}, {"lora.rank": 2}])
def test_in_self_distillation_the_initial_model_reads_the_answer(settings, tiny, lora):
    rows = [{"prompt": f"hello {n}", "tools": [WEATHER], "answer": [CALL]} for n in range(9)]
    own = {"algorithm": "self_distill", "data": rows, "reward": None, "group_size": 1, "steps": 2}
    seen = []

    def loss(inputs):
        seen.append(inputs.teacher_logprobs[0])
        return inputs.logprobs

    del settings["reward"], own["reward"]
    with cg.Run(settings | own | lora, tasks_per_step=1, loss=loss) as run:
        for (group,) in run.rollouts(twice):
            run.update(run.advantages([group]))
    first, second = group.episodes[0].turns
    request = f'{group.task.messages[0]["content"]}\n\nThe right reply is:\nweather(city="there")'
    hinted = scripted.TEMPLATE.render(support.ask(request), [WEATHER]).ids
    later = hinted + second.prompt_ids[len(first.prompt_ids) :]
    if not second.parent:  # Its reply was not text that could be continued.
        history = [*second.messages[:-1], *support.ask(request.replace(request[:7], "More."))]
        later = scripted.TEMPLATE.render(history, [WEATHER]).ids
    expected = [
        logprobs_of(load(tiny), turn, prompt)[range(len(turn.sampled_ids)), list(turn.sampled_ids)]
        for turn, prompt in ((first, hinted), (second, later))
    ]
    torch.testing.assert_close(seen[-1].cpu(), torch.cat(expected))
    assert support.training_lines(run.result.out)[0]["teacher/hinted"] == 1


def test_with_no_answer_the_hint_is_a_right_episode_or_the_tools_error():
    def weather(city: str) -> str:
        raise cg.BadCall(f"There is no {city}.")

    async def rollout(task, ctx):
        await cg.use_tools(task.messages, ctx, [weather])

    (group,) = scripted.groups(rollout, scripted.in_turn('weather(city="Atlantis")', "Sorry."))
    (wrong,) = group.episodes
    assert _hint_for(group, wrong, scripted.TEMPLATE).endswith("\nError: There is no Atlantis.")
    right = replace(support.episode("Yes."), reward=cg.Reward(1, True))
    better = replace(group, episodes=(wrong, right))
    assert _hint_for(better, wrong, scripted.TEMPLATE) == "The right reply is:\nYes."
    for name in ("hint", "Hint"):
        own = replace(better, task=replace(group.task, extra={name: "Mind the sea."}))
        assert _hint_for(own, wrong, scripted.TEMPLATE) == "Mind the sea."


def test_another_vocabulary_is_refused_by_name(distilling, tmp_path):
    other = tmp_path / "other"
    support.network("llama", vocab_size=330).save_pretrained(other)
    support.tokenizer().train_new_from_iterator(["quite other words"], 300).save_pretrained(other)
    with pytest.raises(cg.InputError, match=f"{other} has another vocabulary"):
        cg.train(distilling, teacher={"model": other})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm": "distill"}, "needs a teacher"),
        ({"loss.distill": 1}, "needs a teacher"),
        ({"advantage": "none"}, "nothing to learn from"),
        ({"teacher.hint": True, "loss": "nll"}, "makes no use of the teacher"),
    ],
)
def test_half_a_teacher_is_refused(settings, changes, message):
    with pytest.raises(cg.InputError, match=message):
        cg.train(settings, **changes)


@pytest.mark.parametrize(
    "scale",
    [
        {"mesh.tensor": 2},
        {"reference.gpus": 2},
        *(
            pytest.param({f"mesh.{axis}": 2}, marks=pytest.mark.slow)
            for axis in ("shard", "pipeline", "context")
        ),
    ],
    ids=str,
)
def test_on_workers_it_equals_one_process(distilling, tmp_path, scale):
    alone, _ = one_update(distilling | {"out": tmp_path / "alone"})
    spread, _ = one_update(distilling | scale)
    ours, theirs = (dict(load(out / "model").named_parameters()) for out in (spread, alone))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-3)


def test_a_hint_has_no_call_to_a_tool_that_was_not_shown():
    task = cg.Task("t", support.ask("Hm?"), (WEATHER, support.tool("clock")), [CALL])
    for tools, is_hinted in ((task.tools, True), (task.tools[1:], False)):
        episode = support.episode("No.", tools)
        assert bool(_hint_for(cg.Group(task, (episode,)), episode, scripted.TEMPLATE)) == is_hinted
