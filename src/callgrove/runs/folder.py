"""The run folder: `run.json`, `config.toml`, `metrics.jsonl` and `episodes/`.

Secrets are struck here, from everything that is written to those.
"""

import json
import os
import re
import socket
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import tomli_w
from filelock import FileLock, Timeout

from callgrove.chat.media import contents
from callgrove.cluster.placement import SCRATCH_PREFIX
from callgrove.config import FUNCTION_KEYS, Eval
from callgrove.config.files import read_settings
from callgrove.config.retrieval import KEYWORDS
from callgrove.errors import InputError
from callgrove.records import Evaluation, Example, Group
from callgrove.runs import ranking
from callgrove.runs.episodes import image_file, rows_of
from callgrove.runs.withholding import episodes_to_keep, settings_to_keep
from callgrove.util.secrets import remember, without_keys
from callgrove.util.storage import (
    atomically,
    naming_a_full_disk,
    plain,
    read_json,
    remove,
    write_text,
)

FIRST_FORMAT = 1
FORMAT_WITH_PARTS = 2
"""A run has this one from its first checkpoint that holds the optimiser's state in parts."""
FORMAT = FORMAT_WITH_PARTS
"""The newest. Each earlier one is read as it is."""
BENCH_LOOP = "bench"
"""The `loop` of a folder that holds a benchmark's results, and no training."""
_PACKAGES = ("callgrove", "torch", "transformers", "peft")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self._metrics = self.path / "metrics.jsonl"
        self._lock = FileLock(self.path / ".lock", blocking=False, thread_local=False)

    @property
    def exists(self) -> bool:
        return all((self.path / name).is_file() for name in ("run.json", "config.toml"))

    @property
    def is_bench(self) -> bool:
        return self.info().get("loop") == BENCH_LOOP

    def holds(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self.path.resolve())

    def image(self, name: str) -> Path:
        is_named_so = re.fullmatch(r"images/\w+\.(png|jpe?g|gif|webp|bmp|wav|flac|ogg|mp3)", name)
        if not (is_named_so and (path := self.path / name).is_file() and self.holds(path)):
            raise InputError(f"The run in {self.path} has no image {name}.")
        return path

    def check_unused(self) -> None:
        if self.exists:
            raise InputError(
                f"{self.path} already holds a run, and runs are never overwritten. Continue it "
                "with --resume (in Python, resume=True), or choose another `out`."
            )
        nearest = next(p for p in (self.path, *self.path.absolute().parents) if p.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(
                f"out={self.path}: {nearest} is not a writable folder. Choose another."
            )
        names = [path.name for path in self.path.glob("[!.]*")]
        if names and not (names == ["run.json"] and self.info()):  # Alone, it is a crash's.
            raise InputError(f"out={self.path} is not empty. Choose a new or an empty folder.")

    def lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(
                f"Another process is training in {self.path}. Stop it, or choose another `out`."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to out={self.path}: {error}. Choose another.") from None

    def unlock(self) -> None:
        self._lock.release()

    def remove_scratch(self) -> None:
        """Remove the temporary folders that the workers of a killed run left behind."""
        for folder in list(self.path.glob(f"{SCRATCH_PREFIX}*")):
            remove(folder)

    def info(self) -> dict[str, Any]:
        info: dict[str, Any] = read_json(self.path / "run.json")
        if info.get("format") not in range(FIRST_FORMAT, FORMAT + 1):
            raise InputError(
                f"{self.path} is in run format {info.get('format')}, and this callgrove reads "
                f"formats up to {FORMAT}. Upgrade callgrove."
            )
        return info

    def trainer(self) -> psutil.Process | None:
        """The process that is training here, if it is on this machine."""
        info = self.info()
        noted = info.get("process") or {}
        # A copy of a running run has its `run.json`, but is not where the process writes.
        is_here = noted.get("folder") in (None, self.path.stat().st_ino)
        if is_here and info["status"] == "running" and noted.get("host") == socket.gethostname():
            with suppress(psutil.Error):
                process = psutil.Process(noted["pid"])
                # A pid is used again, and the clock that gives the time may have been adjusted.
                same = abs(process.create_time() - noted["began"]) < 2
                return process if same and process.status() != psutil.STATUS_ZOMBIE else None
        return None

    def status(self) -> str:
        """`running`, `finished`, `interrupted`, `failed`; or `killed`, which it could not note."""
        info = self.info()
        was_here = (info.get("process") or {}).get("host") == socket.gethostname()
        is_gone = info["status"] == "running" and was_here and not self.trainer()
        return "killed" if is_gone and self.info() == info else str(info["status"])

    def note(self, **facts: Any) -> None:
        info = self.info() if self.exists else {"format": FIRST_FORMAT, "functions": {}}
        remember(facts.get("functions"))  # A key may be written into a function's source.
        write_text(self.path / "run.json", _struck_json(info | facts, indent=2))

    def settings(self) -> dict[str, Any]:
        self.info()
        settings = read_settings(self.path / "config.toml")
        remember([settings.get(role) for role in FUNCTION_KEYS])  # Early runs stored their keys.
        if "native_calls" not in (chat := settings.setdefault("chat", {})):
            # The first release asked for Python calls wherever a template did not take `tools`.
            chat["native_calls"] = False
            for policy in settings.get("policies", {}).values():
                if "chat" in policy or policy.get("model") not in (None, settings["model"]):
                    policy.setdefault("chat", {})["native_calls"] = False
        # A run that stored no retriever shortlisted by keywords.
        return {"retriever": {"model": KEYWORDS}} | settings

    def begin(self, settings: Mapping[str, Any], step: int, **facts: Any) -> None:
        """Start or continue from `step`, dropping what an earlier process logged past it."""
        packages = {name: version(name) for name in _PACKAGES}
        own = psutil.Process()
        process = {"host": socket.gethostname(), "pid": own.pid, "began": own.create_time()}
        process["folder"] = self.path.stat().st_ino
        self.note(status="running", error=None, packages=packages, process=process, **facts)
        self._strike_stored_episodes()
        write_text(self.path / "config.toml", tomli_w.dumps(settings_to_keep(settings)))
        kept = [line for line in self.metrics() if line["step"] <= step]
        write_text(self._metrics, "".join(_struck_json(line) + "\n" for line in kept))
        (self.path / "episodes").mkdir(exist_ok=True)
        for file in self.path.glob("episodes/*-[0-9]*.jsonl"):
            if int(file.stem.rpartition("-")[2]) > step:
                file.unlink()
        for leftover in list(self.path.glob("checkpoints/.step-*.partial")):
            remove(leftover)

    def log(self, line: Mapping[str, Any]) -> None:
        with naming_a_full_disk(self._metrics), self._metrics.open("a", encoding="utf-8") as file:
            file.write(_struck_json(line) + "\n")

    def metrics(self) -> list[dict[str, Any]]:
        text = self._metrics.read_text(encoding="utf-8") if self._metrics.exists() else ""
        try:
            # What follows the last newline is nothing, or a line that a crash tore.
            return [json.loads(line) for line in text.split("\n")[:-1] if line.strip()]
        except ValueError as error:
            raise InputError(f"{self._metrics} has a damaged line ({error}). Delete it.") from None

    def evaluations(self) -> dict[int, Evaluation]:
        """Each evaluation by its step, without the breakdown by category."""
        found = {}
        for line in (line for line in self.metrics() if "eval/tasks" in line):
            logged = {k.removeprefix("eval/"): v for k, v in line.items() if k.startswith("eval/")}
            fields = {k: logged.pop(k) for k in Evaluation.__dataclass_fields__ if k in logged}
            found[line["step"]] = replace(Evaluation(**fields), categories={}, measured=logged)
        return found

    def best_step(self, among: Container[int] | None = None) -> int | None:
        scores = self.merits()
        steps = (step for step in scores if among is None or step in among)
        return max(steps, key=scores.__getitem__, default=None)

    def merits(self) -> dict[int, ranking.Merit]:
        return ranking.merits(self.metrics(), Eval(**self.settings().get("eval", {})))

    def named_steps(self) -> dict[str, int]:
        """The checkpoints that `run.save(NAME)` keeps."""
        return dict(self.info().get("named", {}))

    def write_episodes(
        self, kind: str, step: int, groups: Sequence[Group], examples: Sequence[Example] = ()
    ) -> None:
        played = (e for g in groups for e in (*g.episodes, *g.unscored, g.baseline, g.guide) if e)
        for image in {image for e in played for turn in e.turns for image in turn.images}:
            if not (file := self.path / image_file(image)).exists():
                file.parent.mkdir(exist_ok=True)
                with atomically(file) as draft:
                    draft.write_bytes(contents(image))
        self._write_rows(kind, step, list(rows_of(groups, examples)))

    def add_episodes(self, kind: str, step: int, groups: Sequence[Group], *, after: int) -> int:
        """Write after so many bytes, over whatever a crash left there. Gives the new size."""
        file = self._episode_file(kind, step)
        with naming_a_full_disk(file), file.open("ab") as raw:
            if raw.tell() < after:
                raise InputError(f"{file} has been cut short. Delete {self.path} to start again.")
            raw.truncate(after)
            size = after + raw.write(_as_lines(list(rows_of(groups))).encode())
            raw.flush()
            os.fsync(raw.fileno())
        return size

    def episodes(self, kind: str, step: int) -> list[dict[str, Any]]:
        return list(self.each_episode(kind, step))

    def each_episode(self, kind: str, step: int) -> Iterator[dict[str, Any]]:
        file = self._episode_file(kind, step)
        try:
            with suppress(FileNotFoundError), file.open("rb") as lines:
                yield from (json.loads(line) for line in lines if line.strip())
        except ValueError as error:
            raise InputError(f"{file} has a damaged line ({error}). Delete it.") from None

    def steps_with_episodes(self, kind: str = "step") -> list[int]:
        files = self.path.glob(f"episodes/{kind}-[0-9]*.jsonl")
        return sorted(int(file.stem.rpartition("-")[2]) for file in files)

    def latest_episodes(self, count: int) -> list[dict[str, Any]]:
        """The newest episodes, held-out ones if there are any. They show the model's prompts."""
        for kind in ("eval", "step"):
            if steps := self.steps_with_episodes(kind):
                return self.episodes(kind, steps[-1])[:count]
        return []

    def _write_rows(self, kind: str, step: int, rows: list[dict[str, Any]]) -> None:
        write_text(self._episode_file(kind, step), _as_lines(rows))

    def _strike_stored_episodes(self) -> None:
        """Once a stored key is gone from config.toml, nothing could recognise it in these."""
        if self.exists and settings_to_keep(stored := self.settings()) != stored:
            for kind in ("step", "eval"):
                for step in self.steps_with_episodes(kind):
                    self._write_rows(kind, step, self.episodes(kind, step))

    def _episode_file(self, kind: str, step: int) -> Path:
        return self.path / "episodes" / f"{kind}-{step:06d}.jsonl"


def _as_lines(rows: list[dict[str, Any]]) -> str:
    return "".join(f"{json.dumps(row)}\n" for row in episodes_to_keep(rows))


def _struck_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(without_keys(plain(value)), indent=indent)
