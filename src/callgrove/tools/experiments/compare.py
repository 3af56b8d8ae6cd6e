"""Compare two models or checkpoints task by task, with the same rollout and reward."""

import gc
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from callgrove.config import Config
from callgrove.errors import InputError
from callgrove.models.revisions import split_revision
from callgrove.runs.checkpoints import run_behind, weights_of
from callgrove.runs.episodes import rows_of
from callgrove.runs.folder import RunFolder
from callgrove.runs.outcomes import Outcome, outcomes
from callgrove.tools.experiments.bench import differing, handicaps
from callgrove.tools.experiments.scores import differences
from callgrove.training.console import say
from callgrove.training.evaluation import paired_interval
from callgrove.training.measuring import Measurement
from callgrove.training.setup.trained import OF_THE_MODEL, model_settings, teammates_of
from callgrove.util.storage import to_json

Row = Mapping[str, Any]
_log = logging.getLogger(__name__)


def compare(
    first: str, second: str, given: Mapping[str, Any], *, trust: bool = False
) -> dict[str, Any]:
    if "sets" in given.get("eval", {}):
        raise InputError("One set is compared at a time. Name it as data.eval=FILE.")
    if "model" in given:
        raise InputError("The two models are the first two arguments. Remove model=.")
    folders = [RunFolder(name) for name in (first, second)]
    if any(folder.exists and folder.is_bench for folder in folders):
        return _of_benches(folders, given)
    stored = [] if given else [_stored_evaluation(name) for name in (first, second)]
    if stored and stored[0] and stored[1] and stored[0][0] == stored[1][0]:
        say("Both were evaluated in the same way during training, so no model is loaded.")
        return paired(stored[0][1], stored[1][1])
    # The tasks, rollout and reward are those of the second model's run, or else of the first's.
    names = first, second
    for name in names:
        weights_of(name)  # A wrong name is reported before any model is loaded.
    lead = next((name for name in names[::-1] if run_behind(name)), second)
    lead = lead.removesuffix("@0")
    measurement = Measurement.of(lead, given, trust=trust)
    if measurement.config.trains_retriever:
        raise InputError(f"{lead} is a retriever, and writes no replies. Use `callgrove eval`.")
    if measurement.config.on_pairs:
        raise InputError(
            f"{lead} learned from pairs. Name tasks and a reward: data.eval=FILE reward=NAME."
        )
    sides = [
        measurement if name == lead else _swapped(measurement, name, given, trust) for name in names
    ]
    return paired(*map(_evaluated, sides))


def _of_benches(folders: Sequence[RunFolder], given: Mapping[str, Any]) -> dict[str, Any]:
    if given:
        raise InputError(f"Stored results take no settings. Remove {min(given)}.")
    for folder in folders:
        if not (folder.exists and folder.is_bench):
            raise InputError(
                f"{folder.path} holds no benchmark's results to compare with the other's. Run "
                "`callgrove bench` on it, and name the folder that this writes."
            )
        if folder.status() != "finished":
            raise InputError(f"{folder.path} is not finished. Run its `callgrove bench` again.")
        handicaps(folder)
    changed = differing(*(folder.info()["bench"]["key"] for folder in folders))
    if others := [
        key for key in changed if not key.startswith(("model", "weights", *OF_THE_MODEL))
    ]:
        _log.warning("The two differ in more than the model: %s.", ", ".join(others))
    by_task = paired(*(map(_with_verdict, folder.each_episode("eval", 0)) for folder in folders))
    # A mean over tasks would say mostly how large each category is.
    return by_task | {"accuracy": None, "reward": None} | differences(*folders)


def _with_verdict(row: Row) -> Row:
    """A leaderboard counts an episode with no score as wrong."""
    return {**row, "reward": row["reward"] or {"value": 0.0, "correct": False, "parts": {}}}


def _stored_evaluation(name: str) -> tuple[object, Iterable[Row]] | None:
    """How a checkpoint was evaluated during its run, and those episodes."""
    if not (found := run_behind(name)):
        return None
    folder, label = found
    info, settings = folder.info(), folder.settings()
    last = info.get("steps") if info["status"] == "finished" else None
    named = {**folder.named_steps(), "": last, "best": folder.best_step()}
    step = int(label) if label.isdecimal() else named.get(label)
    if step is None or step not in folder.steps_with_episodes("eval"):
        return None
    histories = [info["functions"][role] for role in ("rollout", "reward")]
    if histories[0][-1]["first_step"] > 1 or len(histories[1]) > 1:
        return None  # One was edited on the way, so its steps were not all measured alike.
    used = [history[-1] | {"first_step": None} for history in histories]
    sampling, evaluation = settings["sampling"], settings["eval"]
    setup = [settings[key] for key in ("rollout", "reward")] + [settings["limits"].get("turns")]
    setup += [sampling.get(key) for key in ("max_tokens", "max_prompt_tokens")]
    usual = sampling["temperature"] if evaluation["samples"] > 1 else 0
    setup += [evaluation["samples"], evaluation.get("temperature", usual)]
    return (info["data_hash"], used, setup), folder.each_episode("eval", step)


def _swapped(lead: Measurement, name: str, given: Mapping[str, Any], trust: bool) -> Measurement:
    """The same evaluation, of another model."""
    own, label = run_behind(name) or (None, "")
    kept, weights = lead.config.given(), weights_of(name)
    if own:
        stored = Config(**own.settings())
        kept |= model_settings(own, given, trust=trust)
        policies = stored.given().get("policies") if label == "0" else teammates_of(stored, name)
        kept["policies"] = policies or kept.get("policies", {})
        if lead.run and own.info()["data_hash"] != lead.run.info()["data_hash"]:
            _log.warning("%s had other data, and may have been trained on these tasks.", name)
    elif not lead.run or not _began_with(lead.run, weights):
        kept = {k: value for k, value in kept.items() if k not in OF_THE_MODEL or k in given}
    return replace(lead, config=Config(**kept).updated({"model": weights}), run=own)


def _began_with(run: RunFolder, model: str) -> bool:
    """Whether the run started from this model, at any of its commits."""
    return split_revision(run.settings()["model"])[0] == split_revision(model)[0]


def _evaluated(measurement: Measurement) -> list[Row]:
    _, groups = measurement.take(with_sets=False)
    gc.collect()  # So that the two models are never in memory together.
    return [json.loads(to_json(row)) for row in rows_of(groups)]


def paired(first: Iterable[Row], second: Iterable[Row]) -> dict[str, Any]:
    """Compare two sets of stored episodes by task. A difference is the second minus the first."""
    return compared(outcomes(first), outcomes(second))


def compared(a: Mapping[str, Outcome], b: Mapping[str, Outcome]) -> dict[str, Any]:
    pairs = {
        task: (a[task], b[task]) for task in a if task in b and a[task].rewards and b[task].rewards
    }
    if not pairs:
        raise InputError("No task was scored for both. Name the tasks with data.eval=FILE.")
    judged = any(v is not None for pair in pairs.values() for one in pair for v in one.verdicts)
    measure, changes = "accuracy" if judged else "reward", defaultdict(list)
    for task, (old, new) in pairs.items():
        gain = getattr(new, measure) - getattr(old, measure)
        entry = {"task": task, "prompt": old.request, "a": old.reply, "b": new.reply}
        changes["fixed" if gain > 0 else "broken" if gain < 0 else "same"].append(entry)
    return {
        "tasks": len(pairs),
        "unpaired": len(a.keys() | b.keys()) - len(pairs),
        "accuracy": _difference(pairs.values(), "accuracy") if judged else None,
        "reward": _difference(pairs.values(), "reward"),
        "by_tool": _by_tool(pairs.values()) if judged else {},
        **{kind: changes[kind] for kind in ("fixed", "broken", "same")},
    }


def _difference(pairs: Iterable[tuple[Outcome, Outcome]], measure: str) -> dict[str, Any]:
    values = [(getattr(old, measure), getattr(new, measure)) for old, new in pairs]
    a, b = map(fmean, zip(*values, strict=True))
    interval = paired_interval([new - old for old, new in values])
    return {"a": a, "b": b, "difference": b - a, "interval": interval}


def _by_tool(pairs: Iterable[tuple[Outcome, Outcome]]) -> dict[str, Any]:
    tools: dict[str, Any] = defaultdict(lambda: {"tasks": 0, "a": Counter(), "b": Counter()})
    for old, new in pairs:
        for name in set(old.tools):
            tools[name]["tasks"] += 1
            tools[name]["a"].update(old.errors)
            tools[name]["b"].update(new.errors)
    return dict(sorted(tools.items(), key=lambda item: (-item[1]["b"].total(), item[0])))
