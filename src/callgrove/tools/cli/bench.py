"""The `bench` commands, which give a model's scores on the field's own benchmarks."""

from pathlib import Path
from typing import Annotated

from typer import Option

from callgrove.config.overrides import parse_overrides
from callgrove.envs.benchmarks.bfcl import CATEGORIES
from callgrove.tools.cli.arguments import KeyVariable, Model, Overrides, Trust
from callgrove.tools.cli.output import Document, show, table
from callgrove.tools.experiments import suites
from callgrove.tools.experiments.bench import Suite, bench, handicaps
from callgrove.tools.experiments.scores import scores_of

Sample = Annotated[int | None, Option(min=1, help="Take a fixed sample of each category.")]
_USER = "The customer's model: a local one, or one at --url. Telecom can do without."
_FROM = "A bfcl_eval folder, whose code is run. The default is the installed one."
_CATEGORIES = "Names with commas between them, or non_live, live, single_turn or multi_turn."


def bfcl(
    model: Model,
    overrides: Overrides = None,
    folder: Annotated[Path | None, Option("--from", help=_FROM)] = None,
    categories: Annotated[str | None, Option(help=_CATEGORIES)] = None,
    sample: Sample = None,
    trust: Trust = False,
) -> Document:
    """Score a model on the Berkeley Function Calling Leaderboard. Run it again to resume."""
    suite = suites.of_bfcl(CATEGORIES if categories is None else categories, sample, folder)
    found = _run(suite, model, overrides, trust)
    show("Web search and memory are not run.")
    return found


def tau2(
    model: Model,
    overrides: Overrides = None,
    domain: Annotated[str, Option(help="airline, retail or telecom.")] = "telecom",
    split: Annotated[str, Option(help="base, or its part that is train or test.")] = "base",
    trials: Annotated[int, Option(min=1, help="Episodes for each task, for pass^k.")] = 1,
    sample: Sample = None,
    user: Annotated[str | None, Option(help=_USER)] = None,
    url: Annotated[str | None, Option(help="Call --user at this OpenAI-compatible API.")] = None,
    key_variable: KeyVariable = "OPENAI_API_KEY",
    trust: Trust = False,
) -> Document:
    """Score a model on tau2-bench. Run it again to resume."""
    suite = suites.of_tau2(
        domain, split, sample, trials, user=user, url=url, key_variable=key_variable
    )
    found = _run(suite, model, overrides, trust)
    show(", ".join(f"pass^{k} {share:.1%}" for k, share in found["pass_hat"].items()))
    if trials > 1:
        show("The trials are sampled, where a single one is greedy.")
    show(f"The customer is {user}." if user else "There is no customer: the agent works alone.")
    return found


def _run(suite: Suite, model: str, overrides: list[str] | None, trust: bool) -> Document:
    results = bench(suite, model, parse_overrides(overrides or []), trust=trust)
    found: Document = scores_of(results) | handicaps(results)
    rows: list[tuple[object, ...]] = [("Category", "Tasks", "Accuracy", "95%")]
    for name, one in found["categories"].items():
        rows.append((name, one["tasks"], *_figures(one["accuracy"], one["interval"])))
    if found["intervals"]:
        rows += [("", "", "", ""), ("Average", "", "", "")]
    for name, interval in found["intervals"].items():
        rows.append((name, "", *_figures(found[name], interval)))
    show(f"{table(rows)}\n\nThe episodes are in {results.path}.")
    return found | {"out": str(results.path)}


def _figures(accuracy: float, interval: tuple[float, float]) -> tuple[str, str]:
    return f"{accuracy:.1%}", "{:.1%} to {:.1%}".format(*interval)
