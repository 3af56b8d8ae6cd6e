"""What the page's buttons do: plan, start, stop, resume, export, and try an edited task."""

import re
import shlex
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from fastapi import Body

from callgrove.errors import InputError
from callgrove.runs.folder import RunFolder
from callgrove.tools.exporting.export import DTYPES
from callgrove.tools.ui.jobs import Jobs, answer_of
from callgrove.tools.ui.views import Runs

_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,99}", re.ASCII)
_BEFORE_A_COMMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|(?<=\S)#|[^#])*""")
Text = Annotated[str, Body(embed=True)]
TextOrNone = Annotated[str | None, Body(embed=True)]
Texts = Annotated[dict[str, str], Body(embed=True)]
Switch = Annotated[bool, Body(embed=True)]
Step = Annotated[int, Body(ge=0)]
Steps = Annotated[int | None, Body(ge=1)]


class Actions:
    def __init__(self, runs: Runs) -> None:
        self._runs, self._one_model = runs, threading.Lock()
        self._plans: dict[str, tuple[str, Path]] = {}
        # With a lone run, files go beside it, since no run is put inside another.
        self._home = runs.root.parent if RunFolder(runs.root).exists else runs.root
        self.jobs = Jobs(self._home / ".ui")

    def plan(
        self, fields: Texts, more: Text = "", name: Text = "", probe: Switch = False
    ) -> dict[str, Any]:
        """`fields` are the form's own settings, and `more` is the text of the others."""
        if self._home != self._runs.root:
            raise InputError(
                f"This page shows one run. To start others, use `callgrove ui {self._home}`."
            )
        words = _settings(fields, more)
        outs = [word.removeprefix("out=") for word in words if word.startswith("out=")]
        name, file = self._free_name(name, outs), self.jobs.new_file(".toml")
        options = [f"--out={file}", *_flag("--probe", probe)]
        document = answer_of("plan", *options, "--", *words, f"out={self._home / name}")
        self._plans[file.stem] = name, file
        shown = {part: document[part] for part in ("text", "findings", "memory")}
        return {"plan": file.stem, "name": name, **shown}

    def start(self, plan: Text) -> None:
        """Start a run. It must have been planned here, so that the user has seen its settings."""
        if plan not in self._plans:
            raise InputError("That plan is not known, or has been started. Plan again.")
        name, file = self._plans.pop(plan)
        self.jobs.launch("train", self._free_name(name), "train", str(file))

    def stop(self, name: Text) -> None:
        if job := self.jobs.active(name):
            job.was_stopped = True
            job.process.terminate()
        elif trainer := self._runs.folder(name).trainer():
            trainer.terminate()
        else:
            raise InputError(f"{name} is not running on this machine.")

    def resume(self, name: Text, steps: Steps = None, trust: Switch = False) -> None:
        folder = self._runs.folder(name)
        if folder.trainer():
            raise InputError(f"{name} is running.")
        more = [*_flag(f"steps={steps}", bool(steps)), *_flag("--trust", trust)]
        self.jobs.launch("resume", name, "train", "--resume", f"out={folder.path}", *more)

    def export(self, name: Text, format: Text, step: Step, trust: Switch = False) -> None:
        if format not in DTYPES:
            raise InputError(f"The format is one of {', '.join(DTYPES)}.")
        if (out := self._runs.folder(name).path / "exports" / f"step-{step}-{format}").exists():
            raise InputError(f"Step {step} has been exported already, to {out}.")
        options = [f"--format={format}", f"--out={out}", *_flag("--trust", trust)]
        self.jobs.launch("export", name, "export", self._model_at(name, step), *options)

    def play(
        self,
        name: Text,
        task: Text,
        step: Step,
        descriptions: Texts,
        prompt: TextOrNone = None,
        system: TextOrNone = None,
        trust: Switch = False,
    ) -> Any:
        texts = {"task": task, "prompt": prompt, "system": system}
        options = [f"--{key}={text}" for key, text in texts.items() if text is not None]
        options += [f"--describe={tool}={text}" for tool, text in descriptions.items()]
        with self._one_model:
            return answer_of("play", *options, *_flag("--trust", trust), self._model_at(name, step))

    def job(self, name: str) -> dict[str, Any] | None:
        if not (job := self.jobs.latest.get(name)):
            return None
        facts = {"id": job.log.stem, "action": job.action, "process": job.process.pid}
        return facts | {"state": job.state(), "log": job.tail()}

    def _model_at(self, name: str, step: int) -> str:
        folder = self._runs.folder(name)
        # A finished run's checkpoints may have been deleted, but not its `model/`.
        is_final = folder.status() == "finished" and step == folder.info().get("steps")
        return str(folder.path) if is_final else f"{folder.path}@{step}"

    def _free_name(self, name: str, outs: Sequence[str] = ()) -> str:
        for out in map(Path, outs):
            if out.parent != Path() and out.expanduser().resolve().parent != self._home:
                raise InputError(f"out={out} is not in {self._home}, where this page keeps runs.")
            if name not in ("", out.name):
                raise InputError(f"The run is named both {name} and out={out}. Remove one.")
            name = out.name
        if not _NAME.fullmatch(name := name or time.strftime("%Y%m%d-%H%M%S")):
            raise InputError(
                "A run's name has letters, digits, dots and dashes, and begins with neither of "
                "the last two."
            )
        if (self._home / name).exists() or self.jobs.active(name):
            raise InputError(f"The name {name} is taken. Choose another, or resume that run.")
        return name


def _flag(word: str, is_on: bool) -> list[str]:
    return [word] if is_on else []


def _settings(fields: Mapping[str, str], more: str) -> list[str]:
    words = [word for line in more.splitlines() for word in _words(line)]
    filled = {key: value.strip() for key, value in fields.items() if value.strip()}
    if twice := filled.keys() & {word.partition("=")[0] for word in words}:
        raise InputError(f"{min(twice)} is in its own field and in More settings. Remove one.")
    return words + [f"{key}={value}" for key, value in filled.items()]


def _words(line: str) -> list[str]:
    """A line is one setting, whose value may have spaces; or several, as in a shell."""
    line = _BEFORE_A_COMMENT.findall(line)[0]
    key, _, value = (part.strip() for part in line.partition("="))
    if value and not re.search(r"\s[\w.]+=|^['\"]", value) and " " not in key:
        return [f"{key}={value}"]
    try:
        return shlex.split(f"{key}={value}" if value else line)
    except ValueError as error:
        raise InputError(f"{line!r} cannot be read: {error}.") from None
