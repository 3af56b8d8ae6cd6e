"""Compare the verdicts of `callgrove bench bfcl` with those of BFCL's own runner.

    pip install --no-deps bfcl-eval overrides tree_sitter==0.21.3 tree-sitter-java==0.21.0 \
        tree-sitter-javascript==0.21.4
    python benchmarks/bfcl_verdicts.py [FOLDER_FROM_BENCH]

Both sides get the same texts, and BFCL reads them with its handler for Granite 4. With no folder,
the texts are each task's gold reply, an empty one, and gold replies that are spoiled. BFCL's runner
passes the calls to `eval`, so name only the results of a model that you trust.
"""

import argparse
import asyncio
import json
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from itertools import chain, count
from pathlib import Path
from typing import Any

import callgrove as cg
from callgrove.chat import syntaxes
from callgrove.chat.parsing import parse_reply
from callgrove.data.matching import AcceptedCall
from callgrove.envs.benchmarks.bfcl import CATEGORIES, MULTI_TURN, bfcl, in_steps, tasks
from callgrove.envs.benchmarks.bfcl_apis import Apis
from callgrove.envs.benchmarks.bfcl_package import Entry, import_checking, package
from callgrove.runs.folder import RunFolder

Texts = list[list[str]]
"""The replies to each request of a task."""


class Replay:
    """A context whose model says these texts in turn, and then nothing."""

    training, guiding, turns = False, False, ()

    def __init__(self, texts: Texts) -> None:
        self._texts = chain.from_iterable(texts)

    async def chat(self, messages: Any, tools: Sequence[Any], **_: Any) -> cg.Reply:
        return parse_reply(next(self._texts, ""), tools, syntaxes.tagged_calls)

    async def resource(self, make: Callable[..., Any], *arguments: Any) -> Any:
        return make(*arguments)

    def end(self, reason: str) -> None:
        """Only the verdict is compared."""


def official() -> tuple[Callable[[Entry, Texts], bool], Callable[[str], bool]]:
    """BFCL's verdict on a task, and whether it would go on after a reply."""
    package()
    runner = import_checking("eval_checker.eval_runner")
    from bfcl_eval.constants.enums import Language, ReturnFormat
    from bfcl_eval.model_handler.local_inference.granite_4 import Granite4FCHandler

    handler, trials = object.__new__(Granite4FCHandler), count()
    languages = {"simple_java": Language.JAVA, "simple_javascript": Language.JAVASCRIPT}

    def verdict(entry: Entry, texts: Texts) -> bool:
        row, name = deepcopy({**entry.row, "function": entry.functions}), entry.category
        model = f"model{next(trials)}"  # It keeps the APIs' state by the model's name.
        if name in MULTI_TURN:
            found = runner._evaluate_single_multi_turn_entry(
                handler, row["id"], texts, entry.truth, row, model, name
            )
        elif "relevance" in name:
            found = runner._evaluate_single_relevance_entry(
                handler, row["id"], texts[0][0], row, model, name
            )
        else:
            formats = languages.get(name, Language.PYTHON), ReturnFormat.PYTHON
            found = runner._evaluate_single_ast_entry(
                handler, row["id"], texts[0][0], entry.truth, row, model, name, *formats
            )
        return bool(found["valid"])

    def goes_on(text: str) -> bool:
        try:
            return bool(handler.decode_execute(text, has_tool_call_tag=False))
        except (ValueError, KeyError, AttributeError):
            return False

    return verdict, goes_on


def written(*calls: cg.ToolCall) -> str:
    objects = (json.dumps({"name": call.name, "arguments": call.arguments}) for call in calls)
    return "\n".join(f"<tool_call>\n{one}\n</tool_call>" for one in objects)


def gold(task: cg.Task, entry: Entry) -> Texts:
    if entry.category in MULTI_TURN:
        read = Apis(package(), entry).read_call
        steps = (in_steps(list(map(read, calls))) for calls in entry.truth)
        return [[*(written(*calls) for calls in own), "Done."] for own in steps]
    if entry.category == "live_relevance":
        return [[written(cg.ToolCall(task.tools[0]["function"]["name"], {}))]]
    calls = (call.first() if isinstance(call, AcceptedCall) else call for call in task.answer)
    return [[written(*calls) or "I cannot."]]


def made_up(task: cg.Task, entry: Entry) -> Iterator[tuple[str, Texts]]:
    right, draws = gold(task, entry), random.Random(task.id)
    yield "gold", right
    yield "empty", [[""] for _ in right]
    stray = written(cg.ToolCall(draws.choice([*entry.functions, {"name": "f"}])["name"], {}))
    if entry.category not in MULTI_TURN:
        for text in (stray, f'{right[0][0]}\n<tool_call>\n{{"name": ', f"{stray}\n<tool_call>"):
            yield "spoiled", [[text]]
        return
    at = draws.randrange(len(right))
    calls = right[at][:-1]
    for changed in (calls[1:], calls[::-1], calls * 2, [stray, *calls], ["\n".join(calls)]):
        yield "spoiled", [*right[:at], [*filter(None, changed), "Done."], *right[at + 1 :]]


def by_request(row: dict[str, Any], entry: Entry, goes_on: Callable[[str], bool]) -> Texts:
    """We stop at the first request that fails, so BFCL is given gold replies to the later ones."""
    texts: Texts = [[]]
    for turn in row["turns"]:
        texts[-1].append(text := turn["reply"]["text"])
        texts += [] if goes_on(text) else [[]]
    if entry.category not in MULTI_TURN:
        return texts[:1]
    texts = list(filter(None, texts))
    if row["ended"] == "turns":
        return texts
    return texts + gold(cg.Task("", ()), entry)[len(texts) :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", nargs="?", type=Path)
    results = parser.parse_args().results
    (theirs, goes_on), counts = official(), defaultdict(Counter[str])
    rows = {r["task"]: r for r in RunFolder(results).each_episode("eval", 0)} if results else {}
    for task in tasks(CATEGORIES):
        entry = package().entries(task.extra["category"])[task.id]
        if not results:
            trials = [
                (kind, texts, asyncio.run(bfcl(task, Replay(texts))).correct)
                for kind, texts in made_up(task, entry)
            ]
        elif (row := rows.get(task.id)) and row["reward"] and row["ended"] != "context":
            trials = [("real", by_request(row, entry, goes_on), row["reward"]["correct"])]
        else:
            continue
        for kind, texts, ours in trials:
            differs = ours != theirs(entry, texts)
            group = "multi_turn" if entry.category in MULTI_TURN else "single_turn"
            counts[f"{group} {kind}"].update(replies=1, right=ours, disagreements=differs)
            if differs:
                print(f"{task.id}\t{kind}\tours: {ours}\t{json.dumps(texts)}", file=sys.stderr)
    print(json.dumps(counts, indent=1))


if __name__ == "__main__":
    main()
