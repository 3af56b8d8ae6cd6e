"""A run's metrics, read once and then followed, and downsampled for drawing."""

import json
import mmap
from array import array
from collections import defaultdict
from typing import Any

import numpy as np

from callgrove.config import Config
from callgrove.runs.findings.history import Finding
from callgrove.runs.findings.watch import Watch
from callgrove.runs.folder import RunFolder
from callgrove.runs.metrics import numbers_in
from callgrove.tools.advisor.diagnose import with_ending

POINTS = 400
_TAIL_BYTES = 2**16


class Curves:
    _best: tuple[int, int | None]
    """The number of evaluations when the best step was last looked up, and that step."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._identity = folder, None
        self._start()

    def follow(self) -> None:
        """Read the new lines. Resuming replaces the file, which is then read from its start."""
        file = self._folder.path / "metrics.jsonl"
        identity: Any = self._folder.info().get("process"), file.exists() and file.stat().st_ino
        if identity != self._identity:
            self._start()
            self._identity = identity
        if not file.exists():
            return
        with file.open("rb") as lines:
            lines.seek(self._offset)
            for text in lines:
                if not text.endswith(b"\n"):
                    break
                self._offset += len(text)
                if line := _parsed(text):
                    self._add(line)

    def downsampled(self) -> dict[str, list[list[float]]]:
        """Each point is a step, and the mean, minimum and maximum that it stands for."""
        series = {}
        for key, (steps, values) in sorted(self._series.items()):
            starts = np.arange(0, len(values), -(-len(values) // POINTS))
            ends, own = np.append(starts[1:], len(values)), np.array(values)
            least, most = np.minimum.reduceat(own, starts), np.maximum.reduceat(own, starts)
            means = np.add.reduceat(own, starts) / (ends - starts)
            points = np.stack([np.array(steps)[ends - 1], means, least, most], 1).tolist()
            series[key] = [[step, *(float(f"{v:.5g}") for v in rest)] for step, *rest in points]
        return series

    def steps_where(self, key: str, usual: float) -> list[int]:
        steps, values = self._series.get(key, ((), ()))
        return [int(step) for step, value in zip(steps, values, strict=True) if value != usual]

    def best_step(self) -> int | None:
        """The file is read again only after a new evaluation, or a new value of `eval.metric`."""
        logged, _ = self._series.get(self._metric or "", ((), ()))
        if (count := len(self._watch.history.evaluations) + len(logged)) != self._best[0]:
            self._best = count, self._folder.best_step()
        return self._best[1]

    def findings(self) -> list[Finding]:
        return with_ending(self._folder, self._watch)

    def _start(self) -> None:
        config = Config(**self._folder.settings())
        self._offset, self._watch, self._metric = 0, Watch(config), config.eval.metric
        self._best = 0, None
        self._series: dict[str, tuple[array[float], array[float]]] = defaultdict(
            lambda: (array("d"), array("d"))
        )

    def _add(self, line: dict[str, Any]) -> None:
        self._watch.see(line)
        for key, value in numbers_in(line).items():
            steps, values = self._series[key]
            steps.append(line["step"])
            values.append(value)


def latest(folder: RunFolder) -> dict[str, float]:
    """Each metric's last value, from the end of the file alone."""
    if not (file := folder.path / "metrics.jsonl").exists():
        return {}
    with file.open("rb") as raw:
        raw.seek(max(0, file.stat().st_size - _TAIL_BYTES))
        lines = filter(None, map(_parsed, raw))
        return {
            k: v for line in lines for k, v in (numbers_in(line) | {"step": line["step"]}).items()
        }


def held_out(folder: RunFolder) -> dict[str, Any] | None:
    """The main figure of the last evaluation, which may lie many steps back."""
    if not (file := folder.path / "metrics.jsonl").exists() or not file.stat().st_size:
        return None
    with file.open("rb") as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as text:
        if (found := text.rfind(b'"eval/tasks"', 0, text.rfind(b"\n") + 1)) < 0:
            return None
        text.seek(text.rfind(b"\n", 0, found) + 1)
        line = _parsed(text.readline()) or {}
    for figure in ("accuracy", "reward", "recall", "loss"):
        if (value := line.get(f"eval/{figure}")) is not None:
            return {"step": line["step"], "figure": figure, "value": value}
    return None


def _parsed(text: bytes) -> dict[str, Any] | None:
    try:
        line = json.loads(text)
    except ValueError:
        return None
    return line if isinstance(line, dict) and isinstance(line.get("step"), int) else None
