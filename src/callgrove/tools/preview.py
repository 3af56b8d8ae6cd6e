"""A dry run: every check that needs no weights, and the first prompt as the model would see it."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import starmap
from statistics import fmean
from typing import Any

from callgrove.chat.template import ChatTemplate
from callgrove.chat.tools import as_tool, tool_name
from callgrove.config.retrieval import KEYWORDS
from callgrove.engine.rollouts.context import EpisodeContext
from callgrove.envs.shortlist import ToolRetriever, needed_tools, query_of, recall, text_of
from callgrove.errors import InputError
from callgrove.protocols import Completion, Request
from callgrove.records import Episode, Task, Tool
from callgrove.tools.collectors import stand_in_collector
from callgrove.training.setup.functions import name_of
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
    from callgrove.models.parallel.mesh_fit import check_parallelism  # Imports torch.

    if setup.config.trains_retriever:
        return _describe_request(setup)
    check_parallelism(setup.config, training=True)
    return _describe_prompts(setup) if setup.config.plays else _describe_example(setup)


def preview_recall(setup: Setup) -> dict[str, float]:
    """Recall on the first held-out tasks, as evaluation will find it, if any tool is left out."""
    config = setup.config
    tasks = [*filter(needed_tools, (setup.splits.held_out or setup.splits.train)[:_TASKS_TRIED])]
    if config.trains_retriever:
        retriever, k = ToolRetriever(config.model), config.retriever.k
        shown = [
            (task, retriever.nearest(query_of(task.messages), task.tools, k)) for task in tasks
        ]
    elif config.offline or name_of("rollout", config.rollout.use) == "single_turn":
        return {}
    else:
        shown = _first_tools(setup, tasks)
    if all(len(tools) >= len(task.tools) for task, tools in shown):
        return {}
    keywords = ToolRetriever(KEYWORDS).nearest
    theirs = [(t, keywords(query_of(t.messages), t.tools, len(tools))) for t, tools in shown]
    return {
        "recall": fmean(starmap(recall, shown)),
        "keyword_recall": fmean(starmap(recall, theirs)),
        "tasks": len(shown),
    }


def _first_tools(setup: Setup, tasks: Sequence[Task]) -> list[tuple[Task, list[Tool]]]:
    """Each task with the tools that its rollout first shows in evaluation."""
    from callgrove.models.chats import load_chats  # Imports torch.

    listed: list[Sequence[Tool]] = []

    class Recorder(EpisodeContext):
        async def sample(self, messages: Any, tools: Any, *others: Any, **options: Any) -> Any:
            listed.append(tools)
            return await super().sample(messages, tools, *others, **options)

    config, shown = setup.config.updated({"eval.samples": 1, "limits.unscored": 1.0}), []
    chats = load_chats(config, setup.functions["parser"])
    with ExitStack() as stack:
        collector = stand_in_collector(
            config, lambda _: _RecordingSampler(), chats, _no_reward, stack, Recorder
        )
        for task in tasks:
            listed.clear()
            with suppress(_RequestRecorded):
                collector.collect(setup.functions["rollout"], [task], batch=None)
            shown += [(task, list(map(as_tool, tools))) for tools in listed[:1] if tools]
    return shown


def _describe_request(setup: Setup) -> str:
    task = next(filter(needed_tools, setup.splits.train))
    tools = "\n".join(text_of(t) for t in task.tools if tool_name(t) in needed_tools(task))
    return f"The first request:\n{query_of(task.messages)}\nThe tools that it needs:\n{tools}\n"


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
    from callgrove.models.chats import load_chats  # Imports torch.

    config = setup.config.updated({"group_size": 1, "limits": {"unscored": 1.0}})
    if config.offline:  # SFT plays only guides, which ask the sampler for nothing.
        config = config.model_copy(update={"algorithm": "grpo"})
    tasks, sampler, errors = setup.splits.train[:_TASKS_TRIED], _RecordingSampler(), []
    chats = load_chats(config, setup.functions["parser"])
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
