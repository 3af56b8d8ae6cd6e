"""Call reward functions written for verl, TRL and OpenRLHF, as those trainers would."""

import copy
import inspect
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import wraps
from types import SimpleNamespace
from typing import Any

from callgrove.chat.messages import assistant_message
from callgrove.chat.values import decoded
from callgrove.data.expected import plain_answer
from callgrove.errors import InputError
from callgrove.records import Episode, Reward, Task

Function = Callable[..., Any]
Call = tuple[dict[str, Any], Callable[[Any], Any]]
"""The arguments for the user's function, and how to read what it gives."""


def adapted(function: Function) -> Function | None:
    """As a reward of ours, if its parameters' names show that it was written for a peer."""
    names = list(inspect.signature(function).parameters)
    if "solution_strs" in names:
        return _for_groups(function, _verl_batch)
    if "solution_str" in names or names[1:2] == ["ground_truth"]:
        first = "solution_str" if "solution_str" in names else names[0]
        return _for_episodes(function, lambda task, episode: _verl(task, episode, first))
    if names[:1] == ["queries"]:
        return _for_episodes(function, lambda task, episode: _openrlhf(task, episode, names))
    if {"completions", "completion_ids"} & set(names) or names[:1] == ["prompts"]:
        reward = _for_groups(function, _trl)
        reward.none_means_not_applicable = True  # type: ignore[attr-defined]
        return reward
    return None


def openrlhf_inputs(task: Task, episode: Episode) -> list[list[Any]]:
    """Queries, prompts and labels. OpenRLHF too asks about one episode at a time."""
    return [[episode.transcript], [episode.prompt_text], [_ground_truth(task)]]


def openrlhf_reward(result: Any) -> Reward | None:
    found = result if isinstance(result, Mapping) else {"rewards": result}
    if "rewards" not in found:
        raise InputError(f'It gave the keys {list(found)}. Give {{"rewards": [...]}}.')
    value = _only(found["rewards"])
    logs = {key: _only(logged) for key, logged in (found.get("extra_logs") or {}).items()}
    return None if value is None else Reward(value, None, _numbers(logs))


def _openrlhf(task: Task, episode: Episode, names: Sequence[str]) -> Call:
    return dict(zip(names, openrlhf_inputs(task, episode), strict=False)), openrlhf_reward


def _verl(task: Task, episode: Episode, solution: str = "solution_str") -> Call:
    arguments = {
        "data_source": task.extra.get("data_source"),
        solution: "".join(turn.reply.text for turn in episode.turns),
        "ground_truth": _ground_truth(task),
        "extra_info": dict(decoded(task.extra.get("extra_info")) or task.extra),
    }
    return arguments, _verl_reward


def _verl_batch(task: Task, episodes: Sequence[Episode]) -> Call:
    each = [_verl(task, episode)[0] for episode in episodes]
    arguments = {f"{key}s": [one[key] for one in each] for key in each[0]}
    return arguments, lambda results: list(map(_verl_reward, results))


def _verl_reward(result: Any) -> Any:
    if not isinstance(result, Mapping):
        return result
    if "score" not in result:
        raise InputError(f'It gave the keys {list(result)}. Give a number, or {{"score": ...}}.')
    parts = _numbers({key: value for key, value in result.items() if key != "score"})
    return Reward(result["score"], parts["acc"] == 1 if "acc" in parts else None, parts)


def _trl(task: Task, episodes: Sequence[Episode]) -> Call:
    row = {"answer": plain_answer(task.answer), **task.extra, **task.row}
    prompt = decoded(row.get("prompt"))
    plain = isinstance(prompt, str)  # TRL's "standard" format, whose completions are text too.

    def completion(episode: Episode) -> Any:
        replies = [turn.reply for turn in episode.turns]
        if plain:
            return "".join(reply.text for reply in replies)
        return [
            assistant_message(r.content if r.tool_calls else r.text, r.tool_calls) for r in replies
        ]

    logged: dict[str, float] = {}
    arguments = {
        key: [copy.deepcopy(value) for _ in episodes]
        for key, value in row.items()
        if key != "prompt"
    } | {
        "prompts": [prompt if plain else list(task.messages) for _ in episodes],
        "completions": list(map(completion, episodes)),
        "completion_ids": [[i for turn in e.turns for i in turn.sampled_ids] for e in episodes],
        "trainer_state": SimpleNamespace(global_step=max(episodes[0].turns[0].versions, default=0)),
        "log_metric": logged.__setitem__,
        "log_extra": lambda column, values: None,
    }
    return arguments, lambda values: [v if v is None else Reward(v, None, logged) for v in values]


def _ground_truth(task: Task) -> Any:
    model = decoded(task.extra.get("reward_model"))
    if isinstance(model, Mapping) and "ground_truth" in model:
        return model["ground_truth"]
    answer = plain_answer(task.answer)
    # Calls that a row holds as JSON text are given as that text.
    return (
        json.dumps(answer)
        if isinstance(task.row.get("answer"), str) and isinstance(answer, list)
        else answer
    )


def _for_episodes(function: Function, prepare: Callable[[Task, Episode], Call]) -> Function:
    return _wrapped(function, prepare, lambda task, episode: None)


def _for_groups(function: Function, prepare: Callable[[Task, Sequence[Episode]], Call]) -> Function:
    return _wrapped(function, prepare, lambda task, episodes: None)


def _wrapped(function: Function, prepare: Callable[[Task, Any], Call], shape: Function) -> Function:
    parameters = inspect.signature(function).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    bound = getattr(function, "keywords", {})

    def start(task: Task, subject: Any) -> tuple[Any, Callable[[Any], Any]]:
        arguments, read = prepare(task, subject)
        wanted = (k for k in arguments if (takes_any or k in parameters) and k not in bound)
        return function(**{key: arguments[key] for key in wanted}), read

    async def awaited(result: Awaitable[Any], read: Callable[[Any], Any]) -> Any:
        return read(await result)

    @wraps(function)
    def reward(task: Task, subject: Any) -> Any:
        result, read = start(task, subject)
        return awaited(result, read) if inspect.isawaitable(result) else read(result)

    reward.__signature__ = inspect.signature(shape)  # type: ignore[attr-defined]
    return reward


def _only(value: Any) -> Any:
    """The number in a list or tensor of one."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple) and len(value) != 1:
        raise InputError(f"It gave {len(value)} values for one query.")
    return _only(value[0]) if isinstance(value, list | tuple) else value


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    numeric = {
        k: v for k, v in values.items() if hasattr(v, "__float__") and not isinstance(v, str)
    }
    return {key: float(value) for key, value in numeric.items() if abs(value) < float("inf")}
