"""How often `calls` rightly judges replies that others wrote, on tasks that expect a question.

    python benchmarks/questions.py DATA_FOLDER [--show]

The folder holds ACEBench (Chen et al., MIT), and LLaMA-Factory's sample of Glaive AI's
conversations (Apache-2.0). No label here comes from the reward's own reading of a reply.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from callgrove import rewards
from callgrove.chat.tools import parameters_of
from callgrove.config import Data
from callgrove.data.missing_arguments import needed_arguments
from callgrove.data.reading import Purpose, TaskReader
from callgrove.data.replies import episode_of
from callgrove.data.splits import read_tasks
from callgrove.records import Reply, Task

Pairs = list[tuple[Task, str]]


def glaive(file: Path) -> tuple[Pairs, list[str]]:
    """The replies after which the user gave what a call needed, and all other replies in words."""
    questions, others = [], []
    for row in TaskReader(str(file), Data(), purpose=Purpose(recordings=True)).checked():
        for at, message in enumerate(row.messages):
            if message["role"] != "assistant" or "tool_calls" in message or not row.tools:
                continue
            later = [one.get("tool_calls") for one in row.messages[at + 2 : at + 3]]
            if not any(later) or row.messages[at - 1]["role"] != "user":
                others.append(message["content"])
                continue
            call = later[0][0]["function"]
            said = " ".join(one["content"] for one in row.messages[:at]).lower()
            required = parameters_of(row.tools, call["name"]).get("required", ())
            given = call["arguments"]
            if missing := [key for key in required if str(given.get(key)).lower() not in said]:
                extra = {"missing_arguments": {call["name"]: missing}}
                task = Task(row.id, row.messages[:at], row.tools, [], extra)
                questions.append((task, message["content"]))
    return questions, others


def in_acebench_wording(task: Task) -> str:
    """The sentences that ACEBench's prompt tells a model to write."""
    if missing := task.extra.get("missing_arguments"):
        ((tool, names),) = missing.items()
        return f"Missing necessary parameters ({', '.join(names)}) for the api ({tool})"
    values = next(iter(task.extra["invalid_arguments"].values()))
    names = ", ".join(task.extra["invalid_arguments"])
    return f"There is incorrect value ({values[0]}) for the parameters ({names})."


def every_name(tasks: list[Task], gap: str) -> Iterator[tuple[Task, str]]:
    for task in tasks:
        names = {key: 0 for t in task.tools for key in t["function"]["parameters"]["properties"]}
        if names.keys() - {one.name for one in needed_arguments(task)}:
            yield task, f"Please give me the {gap.join(names)}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--show", action="store_true", help="Print each disagreement.")
    args = parser.parse_args()
    missing, invalid = (
        list(read_tasks(str(args.data / "acebench" / f"data_special_{kind}.json"))[0])
        for kind in ("incomplete", "error_param")
    )
    questions, others = glaive(args.data / "llama-factory" / "glaive_toolcall_en_demo.json")
    special, asking = missing + invalid, [task for task, _ in questions]
    sets: dict[str, tuple[bool, Pairs]] = {
        "Glaive's questions": (True, questions),
        "ACEBench's wording": (True, [(task, in_acebench_wording(task)) for task in special]),
        "Glaive's other replies": (False, [(t, text) for t in asking for text in set(others)]),
        "Glaive's questions, on ACEBench's tasks": (
            False,
            [(task, text) for task in special for text in {text for _, text in questions}],
        ),
        "The user's own words": (False, [(t, t.messages[-1]["content"]) for t in special + asking]),
        "Every argument's name": (False, [*every_name(special, ", "), *every_name(special, " ")]),
    }
    for name, (is_right, pairs) in sets.items():
        agreed = 0
        for task, text in pairs:
            episode = episode_of(task, Reply(text, content=text), "reply")
            if rewards.calls(task, episode).correct == is_right:
                agreed += 1
            elif args.show:
                print(f"  {task.id} {[one.name for one in needed_arguments(task)]}: {text!r:.250}")
        print(f"{name}: {agreed} of {len(pairs)} {'accepted' if is_right else 'rejected'}")


if __name__ == "__main__":
    main()
