"""A dry run: every check that needs no weights, and the first prompt as the model would see it."""

from contextlib import ExitStack, suppress

from callgrove.chat.template import ChatTemplate
from callgrove.errors import InputError
from callgrove.protocols import Completion, Request
from callgrove.records import Episode, Task
from callgrove.tools.collectors import stand_in_collector
from callgrove.training.setup.prepare import Setup

_TASKS_TRIED = 200


class _RequestRecorded(Exception):
    """Ends an episode at its first request."""


class _RecordingSampler:
    def __init__(self) -> None:
        self.requests: list[Request] = []

    async def generate(self, request: Request) -> Completion:
        self.requests.append(request)
        raise _RequestRecorded


def _no_reward(task: Task, episode: Episode) -> None:
    """No episode of a dry run gets as far as its reward."""


def preview(setup: Setup) -> str:
    from callgrove.models import pretrained  # Imports torch.
    from callgrove.models.parallel.mesh_fit import check_mesh

    check_mesh(pretrained.load_architecture(setup.config.model), setup.config.mesh)
    return _describe_prompts(setup) if setup.config.plays else _describe_example(setup)


def _describe_example(setup: Setup) -> str:
    assert setup.examples is not None
    decode = setup.examples.maker.template.decode
    parts: list[str] = []
    for turn in setup.examples.of(setup.splits.train[0]).turns:
        mark = "score" if setup.config.algorithm == "reward_model" else decode(turn.sampled_ids)
        if parts and not turn.parent:
            parts.append("\n\n-- and apart from it --\n\n")
        parts.append(f"{decode(turn.added_ids)}⟦{mark}⟧")
    return f"The first example, with what is trained ⟦in brackets⟧:\n{''.join(parts)}\n"


def first_prompts(setup: Setup) -> tuple[list[tuple[int, ...]], ChatTemplate, str]:
    """Run the rollout on the first tasks as far as its first call.

    Returns the prompts' ids, the first one's chat template, and a note on the tasks that fail.
    """
    from callgrove.models import loading  # Imports torch.

    config = setup.config.updated({"group_size": 1, "limits": {"unscored": 1.0}})
    tasks, sampler, errors = setup.splits.train[:_TASKS_TRIED], _RecordingSampler(), []
    chats = loading.load_chats(config, setup.functions["parser"])
    with ExitStack() as stack:
        collector = stand_in_collector(config, lambda _: sampler, chats, _no_reward, stack)
        for task in tasks:
            with suppress(_RequestRecorded):
                (group,) = collector.collect(setup.functions["rollout"], [task], batch="preview")
                errors.append(f"task {task.id!r}: {group.unscored[0].error}")
    failed = f"{len(errors)} of the first {len(tasks)} tasks never reach the model"
    if len(errors) > setup.config.limits.unscored * len(tasks) or not sampler.requests:
        raise InputError(f"{failed}, such as {errors[0]}")
    prompts = [request.prompt_ids for request in sampler.requests]
    return prompts, chats[sampler.requests[0].policy][0], f"{failed}." if errors else ""


def _describe_prompts(setup: Setup) -> str:
    prompts, template, failed = first_prompts(setup)
    return (
        f"The first prompt:\n{template.decode(prompts[0])}\n"
        f"It has {len(prompts[0])} tokens, and the longest of the first {len(prompts)} has "
        f"{max(map(len, prompts))}. {failed}"
    ).rstrip()
