"""The table of held-out tasks, and one task with what can be edited in it."""

from collections.abc import Mapping
from typing import Any

from callgrove.chat.tools import tool_name
from callgrove.errors import InputError
from callgrove.records import IMAGE_MARK, MAIN
from callgrove.runs.folder import RunFolder
from callgrove.runs.outcomes import Outcome, Row, change, outcomes
from callgrove.tools.experiments.compare import compared


def compared_steps(folder: RunFolder, step: int | None) -> list[int]:
    """The first evaluation and this one, or the last. A lone evaluation stands alone."""
    if not (steps := folder.steps_with_episodes("eval")):
        raise InputError("The run has no held-out replies yet.")
    if step is not None and step not in steps:
        raise InputError(f"There is no evaluation at step {step}. The last is {steps[-1]}.")
    return sorted({steps[0], steps[-1] if step is None else step})


def table(folder: RunFolder, step: int | None) -> dict[str, Any]:
    """Every task. The page searches, filters and pages them, so that a report can too."""
    steps = compared_steps(folder, step)
    sides = [outcomes(folder.each_episode("eval", one)) for one in steps]
    rows = [_row(task, [side.get(task) for side in sides]) for task in sides[-1]]
    is_paired = any(row["change"] not in (None, "unscored") for row in rows)
    found = compared(*sides) if is_paired else {}
    return {"steps": steps, "rows": rows, **{key: found.get(key) for key in ("accuracy", "reward")}}


def editable(episode: Row) -> dict[str, Any]:
    """The texts of an episode's first call, as `play` takes them."""
    turns = [turn for turn in episode["turns"] if turn.get("policy", MAIN) == MAIN]
    messages = turns[0]["added_messages"] if turns else []
    asked = [message["content"] for message in messages if message["role"] == "user"]
    system = [one["content"] for one in messages[:1] if one["role"] in ("system", "developer")]
    tools = {}
    for tool in (tool for turn in turns for tool in turn.get("tools", ())):
        arguments = tool["function"]["parameters"].get("properties") or {}
        parts = {f"{tool_name(tool)}/{key}": one for key, one in arguments.items()}
        tools[tool_name(tool)] = {
            key: str(part.get("description", ""))
            for key, part in {tool_name(tool): tool["function"], **parts}.items()
            if isinstance(part, Mapping)
        }
    prompt = asked[-1].replace(IMAGE_MARK, "") if asked else None
    return {"prompt": prompt, "system": "".join(system), "tools": tools}


def _row(task: str, sides: list[Outcome | None]) -> dict[str, Any]:
    first, last = sides[0], sides[-1]
    assert last
    row = {key: getattr(last, key) for key in ("request", "expected", "tools", "category")}
    row |= {"id": task, "sides": [side and _side(side) for side in sides]}
    return row | {"change": change(first, last) if first and len(sides) > 1 else None}


def _side(outcome: Outcome) -> dict[str, Any]:
    judged = any(verdict is not None for verdict in outcome.verdicts)
    return {
        "reply": outcome.pieces,
        "error": outcome.error,
        "reward": outcome.reward if outcome.rewards else None,
        "right": [sum(map(bool, outcome.verdicts)), len(outcome.verdicts)] if judged else None,
    }
