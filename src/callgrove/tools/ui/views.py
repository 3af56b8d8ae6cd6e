"""What the page shows of runs, as JSON. Episodes are read a group at a time, and never kept."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache, partial
from itertools import groupby, islice
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from callgrove.config import Config
from callgrove.config.overrides import flatten
from callgrove.errors import InputError
from callgrove.records import MAIN
from callgrove.runs.checkpoints import Checkpoints
from callgrove.runs.folder import RunFolder
from callgrove.runs.outcomes import is_wrong, outcomes
from callgrove.runs.withholding import STRUCK_ID, episodes_to_keep, settings_to_keep
from callgrove.tools.experiments.scores import scores_of
from callgrove.tools.ui import tasks, tokens
from callgrove.tools.ui.curves import Curves, held_out, latest

Row = Mapping[str, Any]
Page = Annotated[int, Field(ge=0, lt=10**6)]
FILTERS: dict[str, Callable[[Row], bool]] = {
    "all": lambda row: True,
    "failed": lambda row: bool(row["reward"]) and is_wrong(row["reward"]),
    "unscored": lambda row: not row["reward"],
}
_OF_A_MESSAGE = "role", "content", "images", "tool_calls"
_GROUPS_ON_A_PAGE, _EPISODES_OF_A_GROUP, _FOLDER_DEPTH = 4, 64, 3


class Runs:
    """The runs in a folder, which may itself be a run."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._curves = lru_cache(maxsize=16)(lambda path: Curves(RunFolder(path)))

    def folder(self, name: str) -> RunFolder:
        if not (found := self._found().get(name)):
            raise InputError(f"There is no run {name!r} in {self.root}.")
        return found

    def listing(self) -> list[dict[str, Any]]:
        entries = []
        for name, folder in self._found().items():
            try:
                entries.append(_summary(name, folder))
            except (InputError, OSError, KeyError) as error:
                entries.append(
                    {"name": name, "status": "unreadable", "error": str(error), "changed": 0}
                )
        return sorted(entries, key=lambda entry: -entry["changed"])

    def run(self, name: str) -> dict[str, Any]:
        folder = self.folder(name)
        curves, info = self._followed(folder), folder.info()
        process = info.get("process") or {}
        settings = {key: str(v) for key, v in flatten(settings_to_keep(folder.settings())).items()}
        steps = {kind: folder.steps_with_episodes(kind) for kind in ("step", "eval")}
        return _summary(name, folder) | {
            "settings": settings,
            "curves": curves.downsampled(),
            "findings": curves.findings(),
            "best": curves.best_step(),
            "weights": _weights(folder, curves.best_step()),
            # Stored episodes change only when a run is resumed, or as a bench goes on.
            "version": f"{process.get('began')} {info.get('bench', {}).get('done')}",
            "process": process.get("pid"),
            "trained": steps["step"][:1] + steps["step"][-1:],
            "evaluated": steps["eval"],
            "scores": _scores(folder) if folder.is_bench else None,
        }

    def episodes(
        self, name: str, step: int, kind: str = "step", only: str = "all", page: Page = 0
    ) -> dict[str, Any]:
        if kind not in ("step", "eval") or only not in FILTERS:
            raise InputError(
                f"The kind is step or eval, and the filter one of {', '.join(FILTERS)}."
            )
        folder = self.folder(name)
        tokenizer = _tokenizers(folder)
        from_here = islice(_groups(folder, kind, step, only), page * _GROUPS_ON_A_PAGE, None)
        groups = list(islice(from_here, _GROUPS_ON_A_PAGE))
        others = self._steps_with(folder, kind, only)
        return {
            "groups": [_group(rows, tokenizer) for rows in groups],
            "more": next(from_here, None) is not None,
            "previous": max((s for s in others if s < step), default=None),
            "next": min((s for s in others if s > step), default=None),
        }

    def tasks(self, name: str, step: int | None = None) -> dict[str, Any]:
        return tasks.table(self.folder(name), step)

    def task(self, name: str, task: str, step: int | None = None) -> dict[str, Any]:
        folder, sides = self.folder(name), {}
        for at in tasks.compared_steps(folder, step):
            own = (row for row in folder.each_episode("eval", at) if row["task"] == task)
            if rows := list(islice(own, _EPISODES_OF_A_GROUP)):
                sides[at] = rows
        if not sides:
            raise InputError(f"{name} has no held-out task {task!r}.")
        last, tokenizer = sides[max(sides)], _tokenizers(folder)
        return tasks.editable(episodes_to_keep(last)[0]) | {
            "expected": outcomes(last)[task].tools,
            "sides": [{"step": at, "group": _group(rows, tokenizer)} for at, rows in sides.items()],
        }

    def _followed(self, folder: RunFolder) -> Curves:
        curves: Curves = self._curves(folder.path)
        curves.follow()
        return curves

    def _steps_with(self, folder: RunFolder, kind: str, only: str) -> list[int]:
        """The steps at which a filter will find something, as far as the metrics tell."""
        if only == "unscored":
            key = "eval/unscored" if kind == "eval" else "episodes/unscored"
            return self._followed(folder).steps_where(key, 0)
        return folder.steps_with_episodes(kind)

    def _found(self) -> dict[str, RunFolder]:
        found = {}
        for place, folders, files in os.walk(self.root):
            inside = Path(place).relative_to(self.root)
            if is_run := "run.json" in files:
                found[inside.as_posix() if inside.parts else self.root.name] = RunFolder(place)
            is_last = is_run or len(inside.parts) >= _FOLDER_DEPTH
            folders[:] = [] if is_last else [name for name in folders if not name.startswith(".")]
        return found


def _summary(name: str, folder: RunFolder) -> dict[str, Any]:
    settings, last = folder.settings(), latest(folder)
    if bench := folder.info().get("bench"):  # Its progress is counted in tasks.
        count = sum(map(len, bench["tasks"].values()))
        settings |= {"algorithm": f"bench {bench['name']}", "steps": count}
        last = {"step": bench["done"]}
    return {
        "name": name,
        "status": folder.status(),
        "error": folder.info().get("error"),
        "changed": (folder.path / "run.json").stat().st_mtime,
        **{key: settings[key] for key in ("model", "algorithm", "steps")},
        "step": last.get("step", 0),
        "reward": last.get("reward/mean"),
        "held_out": held_out(folder),
    }


def _scores(folder: RunFolder) -> dict[str, Any]:
    if folder.status() != "finished":
        return {}
    return scores_of(folder) | {"trained_on": folder.info()["bench"]["trained_on"]}


def _weights(folder: RunFolder, best: int | None) -> list[dict[str, Any]]:
    """The steps whose weights are there, newest first, with what else each is called."""
    info, steps = folder.info(), set(Checkpoints(folder).steps())
    final = info.get("steps") if info["status"] == "finished" else None
    if final and (folder.path / "model").is_dir():
        steps.add(final)
    called = [("final", final), ("best", best), *folder.named_steps().items()]
    return [
        {"step": step, "names": sorted({name for name, own in called if own == step})}
        for step in sorted(steps - {0}, reverse=True)
    ]


def _tokenizers(folder: RunFolder) -> Callable[[str], Any]:
    return cache(partial(tokens.tokenizer_for, folder, Config(**folder.settings())))


def _groups(folder: RunFolder, kind: str, step: int, only: str) -> Iterator[list[Row]]:
    episodes = folder.each_episode(kind, step)
    for _, rows in groupby(episodes, lambda row: (row.get("group"), row["task"])):
        if kept := list(islice(filter(FILTERS[only], rows), _EPISODES_OF_A_GROUP)):
            yield list(kept)


def _group(stored: Sequence[Row], tokenizer: Callable[[str], Any]) -> dict[str, Any]:
    # A secret that was stored would be cut into tokens here, and then not be recognised.
    rows = episodes_to_keep(stored)
    episodes = [
        {key: row[key] for key in ("id", "reward", "error", "ended")}
        | {"guide": row.get("guide", False)}
        | {"turns": [_turn(turn, tokenizer(turn.get("policy", MAIN))) for turn in row["turns"]]}
        for row in rows
    ]
    # The episodes of a group most often begin alike, and that is sent once.
    openings = [episode["turns"][0]["shown"] for episode in episodes if episode["turns"]]
    shared = openings[0] if openings and all(one == openings[0] for one in openings) else None
    for episode in episodes if shared else ():
        for turn in episode["turns"][:1]:
            turn["shown"] = None
    ((task, outcome),) = outcomes(rows[:1]).items()
    return {"task": task, "expected": outcome.expected, "shown": shared, "episodes": episodes}


def _turn(turn: Row, tokenizer: Any) -> dict[str, Any]:
    # Its parent's reply is among the messages that it adds, and has been shown.
    messages = turn["added_messages"][1:] if "parent" in turn else turn["added_messages"]
    prompt, pieces = None, None
    if tokenizer and STRUCK_ID not in turn["added_ids"]:
        prompt = tokens.prompt_text(tokenizer, turn["added_ids"])
    if tokenizer and STRUCK_ID not in turn["sampled_ids"]:
        pieces = tokens.pieces(tokenizer, turn["sampled_ids"])
    shown = {
        "messages": [{key: m.get(key) for key in _OF_A_MESSAGE} for m in messages],
        "prompt": prompt,
    }
    return {
        "shown": shown,
        "speaker": turn.get("role") or turn.get("policy", MAIN),
        "pieces": pieces,
        "probabilities": [round(math.exp(value or 0), 4) for value in turn["logprobs"]],
        **{
            key: turn.get(key)
            for key in ("reply", "advantages", "reward", "finish_reason", "given")
        },
    }
