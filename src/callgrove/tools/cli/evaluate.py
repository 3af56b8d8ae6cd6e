"""The commands that evaluate models and replies: `eval`, `compare` and `score`."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Annotated, Any

from typer import Argument, Option

from callgrove.config import Config
from callgrove.config.overrides import parse_overrides
from callgrove.data.replies import read_replies
from callgrove.data.splits import read_tasks
from callgrove.engine.rollouts.rewarding import Scorer
from callgrove.errors import InputError
from callgrove.records import Episode, Task
from callgrove.runs.metrics import describe_gain
from callgrove.tools.cli.arguments import MODEL_HELP, AsJson, Model, Overrides, Trust
from callgrove.tools.cli.output import Document, show, table
from callgrove.tools.experiments import compare as comparing
from callgrove.training.console import describe_evaluation
from callgrove.training.measuring import Measurement
from callgrove.training.setup.prepare import load_functions
from callgrove.training.setup.resolving import with_reward_for
from callgrove.training.setup.rewards import with_models_located

_CHANGES_SHOWN = 5
_REWARD = "A built-in name, FILE.py:FUNCTION, a URL or a reward model."
_log = logging.getLogger(__name__)


def evaluate(model: Model, overrides: Overrides = None, trust: Trust = False) -> Document:
    """Evaluate a model on held-out tasks: a run's own, or those in data.eval=FILE."""
    result, _ = Measurement.of(model, parse_overrides(overrides or []), trust=trust).take()
    show(describe_evaluation(result))
    return vars(result)


def compare(
    first: Annotated[str, Argument(metavar="A", help=MODEL_HELP)],
    second: Annotated[str, Argument(metavar="B", help=MODEL_HELP)],
    overrides: Overrides = None,
    trust: Trust = False,
) -> Document:
    """Compare two models task by task: the difference, errors by tool, and what changed.

    RUN@0 is the model that a run began with. A and B may also be two folders from `bench`.
    """
    document = comparing.compare(first, second, parse_overrides(overrides or []), trust=trust)
    del document["same"]
    lines = [f"A is {first}, and B is {second}, on {document['tasks']} tasks."]
    if document["unpaired"]:
        lines.append(f"{document['unpaired']} more were not scored for both.")
    for key, form in (("accuracy", ".1%"), ("reward", ".3f")):
        if document[key]:
            lines.append(f"{key.capitalize()}: {_difference(document[key], form)}")
    for kind in filter(document.get, ("categories", "averages")):
        lines.append(f"\n{kind.capitalize()}:")
        lines += (f"  {name}: {_difference(one, '.1%')}" for name, one in document[kind].items())
    if document["by_tool"]:
        rows = [("Expected tool", "Tasks", "A's errors", "B's errors")]
        for name, own in list(document["by_tool"].items())[:20]:
            rows.append((name, own["tasks"], _errors(own["a"]), _errors(own["b"])))
        lines.append(f"\n{table(rows)}")
    for kind in ("fixed", "broken"):
        lines.append(f"\n{kind.capitalize()} by B: {len(document[kind])}")
        for one in document[kind][:_CHANGES_SHOWN]:
            parts = ((one["task"], one["prompt"]), ("  A", one["a"]), ("  B", one["b"]))
            lines += (f"  {label}: {' '.join(text.split())[:100]}" for label, text in parts)
    show("\n".join(lines))
    return document


def _difference(found: dict[str, Any], form: str) -> str:
    gain = describe_gain(found["difference"], found["interval"], of_accuracy=form.endswith("%"))
    text = f"{found['a']:{form}} to {found['b']:{form}}, {gain}"
    if not found["interval"]:
        return f"{text}, on too few tasks for an interval."
    low, high = found["interval"]
    return f"{text}, which may be chance." if low <= 0 <= high else f"{text}."


def _errors(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in counts.most_common()) or "none"


def score(
    data: Annotated[str, Argument(metavar="DATA", help="A file of tasks.")],
    replies: Annotated[
        str, Argument(metavar="REPLIES", help='Lines of {"id": ..., "reply": ...}.')
    ],
    overrides: Overrides = None,
    reward: Annotated[str | None, Option(help=_REWARD)] = None,
    as_json: AsJson = False,
) -> Document:
    """Compute the rewards of replies that you already have. No policy is loaded."""
    words = [f"reward={reward}"] if reward else []
    config = Config(**parse_overrides(words + (overrides or [])))
    config = config.updated({"reward": with_models_located(config.reward)})
    parser = load_functions(config, ["parser"])["parser"]
    tasks, row_counts = read_tasks(data, config.data, parser)
    functions = load_functions(with_reward_for(config, row_counts.reward), ["reward"])
    scorer = Scorer(functions["reward"], config.limits.reward_seconds)
    rows = read_replies(replies, tasks, parser, config.data.encoding)
    episodes = asyncio.run(_score_all(scorer, [(task, episode) for _, task, episode in rows]))
    _check_unscored(episodes, config.limits.unscored)
    scores = []
    for (name, _, _), episode in zip(rows, episodes, strict=True):
        value = episode.reward.value if episode.reward else None
        correct = episode.reward.correct if episode.reward else None
        scores.append({"id": name, "reward": value, "correct": correct})
        if not as_json:
            mark = "" if correct is None else "right" if correct else "wrong"
            show(f"{name}\t{'unscored' if value is None else format(value, '.3f')}\t{mark}")
    return {"scores": scores}


async def _score_all(scorer: Scorer, pairs: Sequence[tuple[Task, Episode]]) -> list[Episode]:
    """Score the replies to each task as one group, since a reward may compare them."""
    groups = defaultdict(list)
    scored: dict[int, Episode] = {}
    for index, (task, _) in enumerate(pairs):
        groups[task.id].append(index)
    for members in groups.values():
        episodes = await scorer.score(pairs[members[0]][0], [pairs[index][1] for index in members])
        scored.update(zip(members, episodes, strict=True))
    return [scored[index] for index in range(len(pairs))]


def _check_unscored(episodes: Sequence[Episode], limit: float) -> None:
    if failed := [episode for episode in episodes if episode.reward is None]:
        message = (
            f"{len(failed)} of {len(episodes)} replies could not be scored. "
            f"The first is at {failed[0].id}:\n{failed[0].error}"
        )
        if len(failed) > limit * len(episodes):
            raise InputError(message)
        _log.warning("%s", message)
