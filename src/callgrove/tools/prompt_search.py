"""A beam search over system prompts, which leaves the weights as they are.

A model proposes prompts from failures on training tasks. The best is chosen on validation tasks,
and reported on held-out ones.
"""

import json
import random
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from callgrove.chat.api_model import ApiModel
from callgrove.config import Config
from callgrove.data.expected import plain_answer
from callgrove.data.prompt_keys import content_key
from callgrove.engine.rollouts.collector import Collector
from callgrove.errors import InputError
from callgrove.protocols import Context, Rollout
from callgrove.records import Episode, Evaluation, Group, Task
from callgrove.tools.collectors import collector_for, load_tasks_and_functions, write_freely
from callgrove.training.console import say
from callgrove.training.evaluation import check_some, evaluation_of, paired_interval
from callgrove.training.progress import progress

_FAILURES_SHOWN, _CASE_CHARACTERS = 4, 600
_EXAMINED = 16
"""How many training tasks a prompt is run on, to find its failures."""
_REQUEST = """An assistant was given this system prompt:
<prompt>{prompt}</prompt>

These are some of its worst results:
{failures}

Say in a few sentences what the prompt fails to get across. Then write a better one, between \
<prompt> and </prompt>. It must serve new tasks of this kind, so do not quote these answers."""


@dataclass(frozen=True)
class Search:
    rounds: int = 3
    beam: int = 2
    proposals: int = 3
    """How many new prompts each round asks for, from each prompt of the beam."""
    validation: int = 50


@dataclass(frozen=True)
class SearchResult:
    prompt: str
    before: Evaluation
    after: Evaluation
    gain: tuple[float, float, float] | None
    """The held-out gain in accuracy, or else reward, with its paired 95% interval if it has one."""
    tried: dict[str, float]
    """Each prompt's mean reward on the validation tasks."""


def improve_prompt(
    config: Config, search: Search, api: ApiModel | None, proposer: ApiModel | None
) -> SearchResult:
    """With no `api` the model is loaded here, and with no `proposer` it proposes for itself."""
    config, splits, functions = load_tasks_and_functions(config)
    check_some(splits.held_out)
    rng = random.Random(config.seed)
    validation, train = _split(splits.train, search.validation, rng)
    start = _system_prompt([*validation, *splits.held_out])
    with ExitStack() as stack:
        policy = collector_for(config, functions, api, stack)
        writer = collector_for(config, functions, proposer, stack) if proposer else policy
        run = partial(_run, policy, functions["rollout"])
        tried = {start: _mean_reward(run(start, validation))}
        say(f"The first prompt gets {tried[start]:.3f} on {len(validation)} validation tasks.")
        for number in range(1, search.rounds + 1):
            requests: list[Task] = []
            # Among equals the earlier stays ahead.
            for prompt in sorted(tried, key=lambda p: -tried[p])[: search.beam]:
                sample = rng.sample(train, min(_EXAMINED, len(train)))
                failed = _failures_in(run(prompt, [splits.train[at] for at in sample]))
                for place in range(search.proposals if failed else 0):
                    shown = failed[place :: search.proposals] or failed
                    name = f"{number}/{len(requests)}/{rng.random()}"
                    requests.append(_request_for(name, prompt, shown))
            written = writer.collect(_propose, requests, batch=None)
            proposals = (_proposal_in(episode) for group in written for episode in group.episodes)
            new = [p for p in dict.fromkeys(proposals) if p and p not in tried]
            tried |= {prompt: _mean_reward(run(prompt, validation)) for prompt in new}
            say(
                f"Round {number}: {len(new)} new prompts of {len(requests)} asked for; "
                f"the best gets {max(tried.values()):.3f}."
            )
        best = max(tried, key=tried.__getitem__)
        before = run(start, splits.held_out)
        after = before if best == start else run(best, splits.held_out)
    gain = _gain(before, after)
    return SearchResult(best, evaluation_of(before), evaluation_of(after), gain, tried)


def _run(collector: Collector, rollout: Rollout, prompt: str, tasks: Sequence[Task]) -> list[Group]:
    tasks = [_with_system_prompt(prompt, task) for task in tasks]
    with progress("Trying a prompt", len(tasks), announce=False) as advance:
        groups = collector.collect(rollout, tasks, batch=None, poll=advance)
    turns = [turn for group in groups for episode in group.episodes for turn in episode.turns]
    if turns and not any(prompt.strip() in m["content"] for t in turns for m in t.messages):
        raise InputError(
            "The rollout never shows the model the task's system message, so no prompt can "
            "matter. An agent takes it as `system`, and a program as $SYSTEM."
        )
    return groups


def _mean_reward(groups: Sequence[Group]) -> float:
    """A prompt must not win by making its hard tasks unscored, so they count as its worst."""
    means = [fmean(group.rewards) for group in groups if group.episodes]
    return fmean(means + [min([0.0, *means])] * (len(groups) - len(means)))


def _with_system_prompt(prompt: str, task: Task) -> Task:
    rest = task.messages[1:] if task.messages[0]["role"] == "system" else task.messages
    system = [{"role": "system", "content": prompt}] if prompt else []
    return replace(task, messages=[*system, *rest])


def _system_prompt(tasks: Sequence[Task]) -> str:
    firsts = (task.messages[0] for task in tasks)
    if len(found := {m["content"] if m["role"] == "system" else "" for m in firsts}) > 1:
        raise InputError(
            "The tasks have different system messages, and one prompt would replace them all. "
            "Move what differs into the user's message, and set data.system to the rest."
        )
    return str(found.pop())


def _split(tasks: Sequence[Task], count: int, rng: random.Random) -> tuple[list[Task], list[int]]:
    """Draw the validation tasks. Also returns the indices of the tasks that repeat none of them."""
    if len(tasks) < 2:
        raise InputError("One training task is too few to choose a prompt by. Give more.")
    chosen = [tasks[at] for at in rng.sample(range(len(tasks)), min(count, len(tasks) // 2))]
    taken = {content_key(task.messages) for task in chosen}
    return chosen, [at for at, task in enumerate(tasks) if content_key(task.messages) not in taken]


def _gain(before: Sequence[Group], after: Sequence[Group]) -> tuple[float, float, float] | None:
    judged = evaluation_of(before).accuracy is not None

    def outcome(group: Group) -> float:
        marks = [bool(e.reward and e.reward.correct) for e in group.episodes]
        return fmean(marks or [0]) if judged else fmean(group.rewards)

    pairs = zip(before, after, strict=True)
    gains = [outcome(b) - outcome(a) for a, b in pairs if judged or (a.episodes and b.episodes)]
    return (fmean(gains), *interval) if (interval := paired_interval(gains)) else None


def _failures_in(groups: Sequence[Group]) -> list[Group]:
    """The failed groups, worst first. If the reward sets no `correct`, every group counts."""
    wrong = [g for g in groups if any(e.reward and not e.reward.correct for e in g.episodes)]
    return sorted(wrong, key=lambda group: fmean(group.rewards))


def _request_for(name: str, prompt: str, failures: Sequence[Group]) -> Task:
    cases = "\n".join(map(_case, failures[:_FAILURES_SHOWN]))
    return Task(name, [{"role": "user", "content": _REQUEST.format(prompt=prompt, failures=cases)}])


async def _propose(task: Task, ctx: Context) -> float:
    await write_freely(ctx, task.messages[0]["content"], temperature=1.0)
    return 0.0


vars(_propose)["replaces_reward"] = True  # The run's reward is for the policy's episodes.


def _proposal_in(episode: Episode) -> str | None:
    found = re.findall(r"(?s)<prompt>((?:(?!<prompt>).)*?)</prompt>", episode.reply.content)
    return found[-1].strip() or None if found else None


def _case(group: Group) -> str:
    reward, episode = min(zip(group.rewards, group.episodes, strict=True), key=lambda two: two[0])
    replies = [
        " ".join([t.reply.content, *(f"{c.name}({dict(c.arguments)})" for c in t.reply.tool_calls)])
        for t in episode.trained_turns
    ]
    case = {
        "request": group.task.messages[-1]["content"][-_CASE_CHARACTERS:],
        "replies": "\n".join(replies).strip()[-_CASE_CHARACTERS:],
        "expected": json.dumps(plain_answer(group.task.answer), default=str)[:_CASE_CHARACTERS],
        "reward": reward,
    }
    return json.dumps(case, ensure_ascii=False)
