"""`callgrove train`, `sweep` for many runs, and `import` for another trainer's settings."""

from pathlib import Path
from typing import Annotated

import tomli_w
from typer import Argument, Option

from callgrove.cluster.placement import needs_workers
from callgrove.config.files import RECIPES
from callgrove.runs.withholding import settings_to_keep
from callgrove.tools.cli.arguments import AsJson, ConfigArguments, Trust, config_and_settings
from callgrove.tools.cli.output import Document, Unsuccessful, briefly, check_new, table, write_new
from callgrove.tools.experiments import sweep as sweeping
from callgrove.tools.importing.convert import convert
from callgrove.tools.importing.sources import find_launch
from callgrove.tools.preview import preview, preview_recall
from callgrove.training import loops
from callgrove.training.console import describe_data, describe_recall, say
from callgrove.training.setup.prepare import Setup, prepare
from callgrove.training.setup.resolving import as_config, storable

_ARGUMENTS = (
    f"A TOML or YAML file, or a recipe ({', '.join(RECIPES)}). Then settings such as model=NAME "
    "data.train=FILE reward=FILE.py:FUNCTION steps=100 out=FOLDER. --dry-run prints them all."
)
_RESUME = "Continue the run in `out`, or the newest in runs/."
_DRY_RUN = "Check the input and show a prompt, but train and write nothing."
_LAUNCH = "A script, a YAML file or - for standard input. Or, after --, a whole command."
_HEADINGS = {
    "translated": "Translated",
    "defaults": "Their defaults, kept",
    "ignored": "Not needed",
    "unsupported": "Unsupported",
}


def train(
    arguments: Annotated[
        list[str] | None, Argument(metavar="[CONFIG] [KEY=VALUE]...", help=_ARGUMENTS)
    ] = None,
    resume: Annotated[bool, Option("--resume", help=_RESUME)] = False,
    dry_run: Annotated[bool, Option("--dry-run", help=_DRY_RUN)] = False,
    trust: Trust = False,
) -> Document:
    """Train a model. With no arguments, it trains a small one on the built-in task."""
    file, given = config_and_settings(arguments)
    if resume and file and Path(file).is_dir():
        file, given = None, {"out": file, **given}
    config = as_config(file, given)
    if dry_run:
        with briefly():
            return _dry_run(prepare(config, resume=resume, trust=trust))
    result = loops.train(config, resume=resume, trust=trust)
    return vars(result) | {"out": str(result.out)}


def _dry_run(setup: Setup) -> Document:
    settings = settings_to_keep(storable(setup.config))
    say(f"{tomli_w.dumps(settings)}\n{preview(setup)}")
    if recall := preview_recall(setup):
        side = "held-out" if setup.splits.held_out else "training"
        say(f"On {recall['tasks']} {side} tasks, {describe_recall(recall)}.")
    say(f"{describe_data(setup.config, setup.splits)}. Nothing was trained or written.")
    if needs_workers(setup.config):
        say("The GPUs, nodes and servers that it asks for are checked when it starts.")
    planned: Document = {"out": setup.config.out, "steps": setup.config.steps}
    if recall:
        planned["recall"] = recall
    return planned | {"eval_before": None, "eval_after": None, "config": settings}


def sweep(
    arguments: ConfigArguments = None,
    over: Annotated[
        list[str] | None, Option(metavar="KEY=A,B", help="A setting's values. It may be repeated.")
    ] = None,
    seeds: Annotated[int, Option(min=1, help="How many seeds to run, counting from `seed`.")] = 1,
) -> Document:
    """Train every combination of some settings, with several seeds.

    Name the sweep's folder with out=FOLDER. Run the same command again to resume it.
    """
    grid = sweeping.parse_grid(over or [])
    document = sweeping.sweep(as_config(*config_and_settings(arguments)), grid, seeds)
    rows = [[*document["rows"][0]["settings"], f"mean {document['measure']}", "std", "runs"]]
    for row in document["rows"]:
        figures = ("-" if row[key] is None else f"{row[key]:.3f}" for key in ("mean", "std"))
        rows.append([*row["settings"].values(), *figures, len(row["values"])])
    print(table(rows))
    if any(key.startswith("reward") for key in grid):
        say("Each row is measured by its own reward. `callgrove compare` uses one for both.")
    for out, error in document["failed"].items():
        say(f"Failed: {out}: {error}")
    if document["failed"]:
        raise Unsuccessful(document, 1)
    return document


def import_launch(
    words: Annotated[list[str], Argument(metavar="FILE | -- MODULE ARGS...", help=_LAUNCH)],
    out: Annotated[Path | None, Option(help="A new .toml file. By default it is printed.")] = None,
    here: Annotated[bool, Option("--here", help="Leave out GPU and server settings.")] = False,
    as_json: AsJson = False,
) -> Document:
    """Convert a verl or OpenRLHF launch command to a config. Nothing is run."""
    if out:
        check_new(out, ".toml")
    imported = convert(find_launch(words), here=here)
    for kind, heading in _HEADINGS.items():
        if entries := imported.lists[kind]:
            say(f"\n{heading} ({len(entries)}):")
            say("\n".join(f"  {entry['setting']}: {entry['note']}" for entry in entries))
    say("".join(f"\nWarning: {note}" for note in imported.notes))
    if out:
        write_new(out, imported.text)
        say(f"Wrote {out}. Check it with `callgrove train {out} --dry-run`.")
    elif not as_json:
        print(imported.text, end="")
    return {"config": imported.config, **imported.lists, "notes": imported.notes}
