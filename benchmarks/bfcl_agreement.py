"""Compare `correct` of the reward `calls` with BFCL's own checker, on right and wrong replies.

    pip install --no-deps bfcl-eval
    python benchmarks/bfcl_agreement.py

Each task's accepted values make right replies, which are then spoiled in many ways. We read each
reply from text; BFCL's checker is given the same calls as objects. No reply is empty or malformed:
where no call is expected, BFCL counts those as right, and `calls` does not.
"""

import argparse
import json
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from workloads import DATA

import callgrove as cg
from callgrove.chat.parsing import auto
from callgrove.data.splits import read_tasks
from callgrove.envs.benchmarks.bfcl_package import Entry, package

Calls = list[dict[str, Any]]
CATEGORIES = ("simple_python", "multiple", "parallel", "live_simple", "irrelevance")
ROUNDS = 2


def load_checker() -> Callable[[cg.Task, Calls], bool]:
    source = package()

    def check(task: cg.Task, calls: Calls) -> bool:
        category = task.extra["category"]
        if category == "irrelevance":  # BFCL's runner asks only whether any call was decoded.
            return not calls
        truth = [{call.name: call.arguments} for call in task.answer]
        entry = Entry(category, task.row, task.row["function"], truth)
        return source.accepts(entry, [cg.ToolCall(**call) for call in calls])

    return check


def chosen(options: dict[str, Any], draws: random.Random) -> dict[str, Any]:
    def value(option: Any) -> Any:
        if isinstance(option, dict):
            return chosen(option, draws)
        return list(map(value, option)) if isinstance(option, list) else option

    listed = {key: v if isinstance(v, list) else [v] for key, v in options.items()}
    picks = {key: draws.choice(values) for key, values in listed.items() if values}
    return {key: value(pick) for key, pick in picks.items() if pick != ""}


def inside(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Apply a change to the plain values inside lists and objects too."""

    def apply(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: apply(item) for key, item in value.items()}
        return list(map(apply, value)) if isinstance(value, list) else change(value)

    return apply


def other(value: Any) -> Any:
    if isinstance(value, bool) or value is None:
        return not value
    return value + ("x" if isinstance(value, str) else 1)


CHANGES: dict[str, Callable[[Any], Any]] = {
    "another value": inside(other),
    "upper case": inside(lambda v: v.upper() if isinstance(v, str) else v),
    "punctuation": inside(lambda v: f"{v.replace(' ', '_')}." if isinstance(v, str) else v),
    "as text": inside(str),
    "int as float": inside(lambda v: float(v) if type(v) is int else v),
    "float as int": inside(lambda v: int(v) if type(v) is float else v),
    "bool as int": inside(lambda v: int(v) if isinstance(v, bool) else v),
    "null": lambda v: None,
    "empty": lambda v: type(v)(),
    "in a list": lambda v: [v],
    "reversed": lambda v: v[::-1] if isinstance(v, list) else v,
    "one item less": lambda v: v[1:] if isinstance(v, list) else v,
    "one key less": lambda v: dict(list(v.items())[1:]) if isinstance(v, dict) else v,
    "one key more": lambda v: {**v, "made_up": 1} if isinstance(v, dict) else v,
}


def replies(task: cg.Task, draws: random.Random) -> Iterator[tuple[str, Calls]]:
    right = [{"name": c.name, "arguments": chosen(c.arguments, draws)} for c in task.answer]
    some_tool = draws.choice(task.tools)["function"]["name"]
    yield "right", right
    yield "shuffled", draws.sample(right, len(right))
    yield "no call", []
    yield "one call more", [*right, {"name": some_tool, "arguments": {}}]
    if not right:
        return
    first, *rest = draws.sample(right, len(right))
    name, arguments = first["name"], first["arguments"]
    yield "one call less", rest
    yield "a call twice", [first, first, *rest[1:]]
    for label, tool in (("any tool", some_tool), ("misspelled tool", name.upper())):
        yield label, [{"name": tool, "arguments": arguments}, *rest]
    yield "one argument more", [{"name": name, "arguments": {**arguments, "made_up": 1}}, *rest]
    for key in arguments:
        without = {k: v for k, v in arguments.items() if k != key}
        yield "one argument less", [{"name": name, "arguments": without}, *rest]
        for label, change in CHANGES.items():
            changed = {**arguments, key: change(arguments[key])}
            yield label, [{"name": name, "arguments": changed}, *rest]


def ours(task: cg.Task, calls: Calls) -> bool:
    text = "".join(f"<tool_call>{json.dumps(call)}</tool_call>" for call in calls) or "I cannot."
    turn = cg.Turn(added_ids=(), sampled_ids=(), reply=auto(text, task.tools))
    return bool(cg.rewards.calls(task, cg.Episode("", (turn,))).correct)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=DATA, help="the folder that holds bfcl/")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    theirs, draws, counts = load_checker(), random.Random(args.seed), Counter[str]()
    for category in CATEGORIES:
        for task in read_tasks(str(args.data / "bfcl" / f"BFCL_v4_{category}.json"))[0]:
            made = (reply for _ in range(ROUNDS) for reply in replies(task, draws))
            distinct = {json.dumps(calls): label for label, calls in reversed(list(made))}
            for text, label in distinct.items():
                verdict, mine = theirs(task, json.loads(text)), ours(task, json.loads(text))
                counts.update(replies=1, right_by_bfcl=verdict, disagreements=verdict != mine)
                if verdict != mine:
                    print(f"{task.id}\t{label}\tBFCL: {verdict}\t{text}", file=sys.stderr)
    agreement = round(1 - counts["disagreements"] / counts["replies"], 5)
    print(json.dumps({**counts, "agreement": agreement}))


if __name__ == "__main__":
    main()
