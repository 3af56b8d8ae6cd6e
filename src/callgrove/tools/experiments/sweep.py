"""A grid of runs over settings and seeds. Running it again resumes it."""

import gc
import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import product
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from callgrove.config import Config, merge
from callgrove.config.files import our_name
from callgrove.config.overrides import flatten, parse_overrides
from callgrove.envs import assistant
from callgrove.errors import CallgroveError, InputError
from callgrove.models.checksums import first_changed
from callgrove.runs.checkpoints import run_at
from callgrove.runs.folder import RunFolder
from callgrove.runs.withholding import agrees, settings_to_keep
from callgrove.training.console import say
from callgrove.training.loops import train
from callgrove.training.setup.environments import has_the_built_in_task
from callgrove.training.setup.fingerprints import with_commits
from callgrove.training.setup.prepare import prepare
from callgrove.training.setup.provenance import code_of, difference
from callgrove.training.setup.resolving import with_absolute_paths
from callgrove.util.storage import read_json, to_json, write_text
from callgrove.util.tracebacks import describe

MOST_RUNS = 1000
_FORMAT = 1
_METRICS = ("eval/accuracy", "eval/reward", "eval/loss", "reward/mean", "loss")
_ITEM = re.compile(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+")


@dataclass(frozen=True)
class _Cell:
    values: dict[str, str]
    runs: list[Config]
    """The config of each seed's run."""


def parse_grid(axes: Sequence[str]) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for axis in axes:
        key, _, text = axis.partition("=")
        values = list(dict.fromkeys(item.strip() for item in _ITEM.findall(text)))
        if not values or (key := our_name(key)) in (*grid, "out"):
            raise InputError(
                f"--over {axis}: write it as KEY=A,B, once for a key, and not for `out`."
            )
        grid[key] = values
    return grid


def sweep(base: Config, grid: Mapping[str, list[str]], seeds: int) -> dict[str, Any]:
    if not base.out:
        raise InputError(
            "Name the sweep's folder with out=FOLDER. The same command then resumes it."
        )
    folder = Path(base.out).expanduser()
    cells = _cells(base.updated({"out": folder}), grid, seeds)
    shared = base.model_dump(mode="json", exclude_unset=True, exclude={"out", "seed"})
    stored = _check_same(folder, flatten(shared))
    commits, day = stored.get("commits", {}), stored.get("date", str(date.today()))
    defaults = stored.get("defaults", assistant.FIRST_SETTINGS) if stored else {}
    code: dict[str | None, dict[str, str]] = {}
    for cell in cells:  # Every mistake shows now, and not after hours of other runs.
        try:
            cell.runs[:] = [_pinned(_under(defaults, run), commits, day) for run in cell.runs]
            code |= dict.fromkeys((config.out for config in cell.runs), _check(cell))
        except InputError as error:
            raise InputError(f"With {_label(cell.values)}: {error}") from None
    folder.mkdir(parents=True, exist_ok=True)
    kept = flatten(settings_to_keep(shared))
    record = {"format": _FORMAT, "settings": kept, "commits": commits, "date": day}
    record["defaults"] = defaults
    write_text(folder / "sweep.json", to_json(record, indent=2))
    # Seed by seed, so that a sweep that is cut short has a result in every cell.
    runs = [config for each in zip(*(cell.runs for cell in cells), strict=True) for config in each]
    errors = {}
    for number, config in enumerate(runs, 1):
        _check_not_edited(code[config.out])
        if failure := _train_to_end(config, f"Run {number} of {len(runs)}"):
            errors[str(config.out)] = failure
    return {"out": str(folder), **_table(cells, errors), "failed": errors}


def _cells(base: Config, grid: Mapping[str, list[str]], seeds: int) -> list[_Cell]:
    axes = {key: values for key, values in grid.items() if key != "seed"}
    if (count := math.prod(map(len, grid.values())) * seeds) > MOST_RUNS:
        raise InputError(f"That is {count} runs, and a sweep has {MOST_RUNS} at most.")
    if "seed" in grid and seeds > 1:
        raise InputError("Give --seeds or --over seed=, and not both.")
    numbers = grid.get("seed") or [str(base.seed + n) for n in range(seeds)]
    cells = []
    for combination in product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        runs = []
        for seed in numbers:
            words = [f"{key}={value}" for key, value in {**values, "seed": seed}.items()]
            own = parse_overrides(words)
            name = _folder_name(dict(sorted(values.items())) | {"seed": seed})
            runs.append(Config(**merge(base.given(), own | {"out": Path(str(base.out), name)})))
        cells.append(_Cell(values, runs))
    return cells


def _under(defaults: Mapping[str, Any], config: Config) -> Config:
    """Runs that are added to a sweep must be like those that it has."""
    own = {key: value for key, value in defaults.items() if key == "algorithm"}
    if defaults and has_the_built_in_task(config):
        own = dict(defaults)
    return Config(**merge(own, config.given()))


def _label(values: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items()) or "these settings"


def _folder_name(values: Mapping[str, str]) -> str:
    """The name has no `=`, which would make the folder look like a setting."""
    name = "_".join(f"{key}-{value}" for key, value in values.items())
    plain = re.sub(r"[^\w.+-]", "_", name, flags=re.ASCII)[-100:]
    return name if plain == name else f"{plain}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def _check_same(folder: Path, shared: Mapping[str, Any]) -> dict[str, Any]:
    """Check that the settings are those of the stored sweep, and return its record, if any."""
    if not (file := folder / "sweep.json").exists():
        RunFolder(folder).check_unused()
        return {}
    stored: dict[str, Any] = read_json(file)
    if stored.get("format") != _FORMAT:
        raise InputError(f"{file} is in a newer format. Upgrade callgrove.")
    for key in sorted(stored["settings"].keys() | shared.keys()):
        if not agrees(before := stored["settings"].get(key), shared.get(key)):
            raise InputError(
                f"The sweep in {folder} has {key}={before}, and not {shared.get(key)}. Only values "
                "and seeds can be added. Choose another `out`."
            )
    return stored


def _pinned(config: Config, commits: dict[str, str], day: str) -> Config:
    """Pin the date and the models' commits, so that a late run starts as the first one did."""
    if not config.date and not RunFolder(str(config.out)).exists:
        config = config.updated({"date": day})
    return with_commits(with_absolute_paths(config), commits)


def _check(cell: _Cell) -> dict[str, str]:
    """Check that a cell can run, and that its data and code are unchanged. Returns file hashes."""
    setup = prepare(cell.runs[0].updated({"out": None}))
    code = {
        role: code_of(getattr(setup.config, role), function)
        for role, function in setup.functions.items()
        if function
    }
    for folder in (RunFolder(str(config.out)) for config in cell.runs):
        if not folder.exists:
            continue
        info = folder.info()
        changed = [
            f"{role} has changed ({edit})"
            for role, history in info["functions"].items()
            if role in code and (edit := difference(history[-1], code[role]))
        ]
        if info["data_hash"] != setup.splits.digest:
            changed.insert(0, "data has changed")
        if changed:
            raise InputError(
                f"the {changed[0]} since {folder.path} was trained, so the results "
                "would not compare. Put it back, or choose another `out`."
            )
    return {file: value for one in code.values() for file, value in one["modules"].items()}


def _check_not_edited(hashes: Mapping[str, str]) -> None:
    if file := first_changed(Path(), hashes):
        raise InputError(
            f"{file} has been edited during the sweep, so the results would not compare. Put it "
            "back and give the same command, or choose another `out`."
        )


def _train_to_end(config: Config, label: str) -> str | None:
    """A failed run's error is returned and not raised, since the other runs should go on."""
    folder = RunFolder(str(config.out))
    if folder.exists and folder.status() == "finished":
        return None
    say(f"\n{label}: {folder.path.name}")
    try:
        train(config, resume=folder.exists)
    except Exception as error:
        message = str(error) if isinstance(error, CallgroveError) else describe(error)
        say(f"Error: {message}")
        return message
    finally:
        gc.collect()
    return None


def _table(cells: Sequence[_Cell], errors: Mapping[str, str]) -> dict[str, Any]:
    results = [
        [_final(str(c.out)) for c in cell.runs if str(c.out) not in errors] for cell in cells
    ]
    finals = [final for own in results for final in own]
    measure = next((key for key in _METRICS if all(key in final for final in finals)), None)
    rows = []
    for cell, own in zip(cells, results, strict=True):
        values = [final[measure] for final in own] if measure else []
        spread = stdev(values) if len(values) > 1 else None
        figures = {"mean": fmean(values) if values else None, "std": spread, "values": values}
        rows.append({"settings": cell.values, **figures, "runs": [run.out for run in cell.runs]})
    return {"measure": measure, "rows": rows}


def _final(out: str) -> dict[str, float]:
    """Each metric's last value."""
    lines = run_at(out).metrics()
    return {key: line[key] for line in lines for key in _METRICS if line.get(key) is not None}
