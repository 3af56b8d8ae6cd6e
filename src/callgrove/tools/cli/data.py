"""`callgrove data check`, `convert`, `split`, `make` and `best`."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from callgrove.config import Config
from callgrove.config.overrides import parse_overrides
from callgrove.data.files.writing import write_jsonl, write_verl
from callgrove.data.splits import read_tasks
from callgrove.errors import CallgroveError, InputError
from callgrove.records import Task
from callgrove.runs.folder import RunFolder
from callgrove.tools.cli.arguments import ApiUrl, AsJson, KeyVariable, Overrides, RunPath, api_model
from callgrove.tools.cli.output import Document, Unsuccessful, briefly, check_new, show, write_new
from callgrove.tools.collectors import collector_for
from callgrove.tools.inspection import Inspection, inspect_data
from callgrove.tools.synthesis.from_episodes import BestEpisodes
from callgrove.tools.synthesis.sources import Passage, read_source
from callgrove.tools.synthesis.tasks import SyntheticTasks, synthesise_tasks
from callgrove.training.console import say
from callgrove.training.setup.prepare import load_functions, load_splits
from callgrove.training.setup.resolving import resolve, with_absolute_paths
from callgrove.util.storage import atomically, to_json

File = Annotated[str, Argument(metavar="FILE", help="A file, a folder, a pattern or hf:DATASET.")]
Out = Annotated[Path, Argument(help="A new .jsonl file, or .parquet for verl's layout.")]
JsonlOut = Annotated[Path, Argument(metavar="OUT.jsonl", help="A new file.")]
_SOURCE = "Tool schemas (.json, .jsonl), or documents (.txt, .md, .csv, .tsv, or a folder)."
_MIN_REWARD = "Keep episodes with at least this reward. By default, correct ones are kept."


def check(file: File, overrides: Overrides = None, as_json: AsJson = False) -> Document:
    """Show the layout, the counts, the problems by row, and a prompt as the model will see it."""
    config = with_absolute_paths(Config(**parse_overrides(overrides or [])))
    with briefly():
        found = inspect_data(file, config)
    counts = found.row_counts
    layout = next((name for name, _ in counts.layouts.most_common()), None)
    document: Document = {"format": layout, "rows": counts.rows, "problems": counts.problems}
    document |= {"tasks": counts.tasks, "broken": counts.broken, "left_out": counts.left_out}
    document |= {key: value for key, value in vars(found).items() if value is not counts}
    (say if as_json else show)(_describe(found, config.model))
    if counts.broken:
        raise Unsuccessful(document, 2)
    return document


def convert(file: File, out: Out, overrides: Overrides = None) -> Document:
    """Write the tasks as callgrove's JSON lines, or as verl's Parquet."""
    _check_new(out)
    config = Config(**parse_overrides(overrides or []))
    parser = load_functions(config, ["parser"])["parser"]
    tasks, counts = read_tasks(file, config.data, parser)
    _write(out, tasks, file, counts.reward)
    return {"rows": len(tasks), "skipped": counts.broken + counts.left_out.total()}


def split(file: File, train: Out, held_out: Out, overrides: Overrides = None) -> Document:
    """Split the tasks as training would. data.held_out=N sets how many are held out."""
    _check_new(train, held_out)
    config = Config(**parse_overrides(overrides or []))
    config = with_absolute_paths(config.updated({"data.train": file, "data.eval": None}))
    splits = load_splits(config.updated({"eval.every": None, "rollout": None}))
    if not splits.held_out:
        raise InputError(f"No task of {file} would be held out. Set data.held_out=N.")
    _write(train, splits.train, file, splits.reward)
    _write(held_out, splits.held_out, file, splits.reward)
    return {"train": len(splits.train), "held_out": len(splits.held_out)}


def make(
    source: Annotated[Path, Argument(help=_SOURCE)],
    out: JsonlOut,
    overrides: Overrides = None,
    count: Annotated[int, Option(min=1, max=10**6, help="How many tasks to write.")] = 100,
    url: ApiUrl = None,
    key_variable: KeyVariable = "OPENAI_API_KEY",
) -> Document:
    """Synthesise tasks with model=NAME. Each is checked, and labelled with that model's name."""
    check_new(out, ".jsonl")
    config = Config(**parse_overrides(overrides or []))
    if "model" not in config.model_fields_set:
        raise InputError("Name the model that writes the tasks: model=NAME, perhaps with --url.")
    subjects = read_source(source.expanduser(), config.data.encoding)
    api = api_model(url, config.model, key_variable) if url else None
    is_local = not api and Path(config.model).exists()
    results = SyntheticTasks(Path(config.model).resolve().name if is_local else config.model)
    config = config.updated({"limits.unscored": 1} | ({"model": "api"} if api else {}))
    config = resolve(config, has_tasks=False)
    functions = load_functions(config, ["reward", "parser", "load_model"])
    with ExitStack() as stack:
        collector = collector_for(config, functions, api, stack)
        try:
            synthesise_tasks(results, subjects, count, collector, config.seed)
        finally:  # Tasks that have been paid for are kept, even after a failure.
            _report_left_out("Attempts", results.rejected)
            if results.tasks:
                _write(out, results.tasks)
    if not results.tasks:
        raise CallgroveError(f"{results.model} wrote no task that passes. Name a stronger model.")
    if len(results.tasks) < count:
        say(f"That is fewer than {count}. A stronger model, or more to ask about, gives more.")
    if isinstance(subjects[0], Passage):
        say("Train on them with reward=exact reward.ignore_case=true.")
    return {"rows": len(results.tasks), "rejected": dict(results.rejected)}


def best(
    run: RunPath,
    out: JsonlOut,
    pairs: Annotated[bool, Option("--pairs", help="Pair each with the worst, for DPO.")] = False,
    min_reward: Annotated[float | None, Option(help=_MIN_REWARD)] = None,
) -> Document:
    """Write the best episode of each training task, as data for SFT or as preference pairs."""
    check_new(out, ".jsonl")
    folder = RunFolder(run.expanduser())
    if not folder.exists or not folder.info() or not folder.steps_with_episodes():
        raise InputError(
            f"{run} holds no episodes of training. Name an RL run's folder, with no @."
        )
    selection = BestEpisodes(folder, min_reward)
    rows = selection.pairs() if pairs else selection.demonstrations()
    _report_left_out("Groups", selection.left_out)
    if not rows:
        raise InputError(f"No group of {run} gives a row, for the reasons above.")
    write_new(out, "".join(f"{to_json(row)}\n" for row in rows))
    say(f"Wrote {len(rows)} {'pairs' if pairs else 'conversations'} to {out}")
    return {"rows": len(rows), "left_out": dict(selection.left_out)}


def _check_new(*files: Path) -> None:
    if len({file.resolve() for file in files}) < len(files):
        raise InputError(f"Both sides would be written to {files[0]}. Give two names.")
    for file in files:
        check_new(file, ".jsonl", ".parquet")


def _write(out: Path, tasks: Sequence[Task], source: str = "", reward: str | None = None) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomically(out) as draft:
        if out.suffix.lower() == ".jsonl":
            write_jsonl(draft, tasks)
        else:
            # verl picks its own reward by these names.
            known = {"gsm8k": "openai/gsm8k", "math": "DigitalLearningGmbH/MATH-lighteval"}
            write_verl(draft, tasks, known.get(reward or "", Path(source).stem))
    say(f"Wrote {len(tasks)} tasks to {out}")


def _describe(found: Inspection, model: str) -> str:
    counts, tokens, lines = found.row_counts, found.tokens, []
    if found.prompt:
        columns = ", ".join(found.other_columns) or "none"
        lines.append(f"The first prompt, as {model} sees it:\n{found.prompt}\n")
        lines.append(f"Its answer: {to_json(found.answer)[:500]}")
        lines.append(f"Its other columns, which go in task.extra: {columns}")
        lines.append(f"The default reward: {counts.reward or 'calls'}")
    layouts = ", ".join(name for name, _ in counts.layouts.most_common()) or "none found"
    lines.append(f"Layout: {layouts}")
    lines.append(f"{counts.rows} rows, {counts.tasks} tasks, {counts.broken} problems")
    if tokens:
        label = "Prompt tokens (from a sample)" if tokens["estimated"] else "Prompt tokens"
        figures = "{total} in all, {mean} on average, {max} at most".format(**tokens)
        lines.append(f"{label}: {figures}")
    lines += found.notes
    if counts.broken:
        lines.append(counts.listing(20))
    return "\n".join(lines)


def _report_left_out(what: str, reasons: Counter[str]) -> None:
    for reason, count in reasons.most_common():
        say(f"{what} left out since {reason}: {count}")
