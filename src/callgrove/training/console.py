"""What a person sees while a run goes on. All of it goes to standard error."""

import re
import sys
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from callgrove.config import Config
from callgrove.data.sources import describe_source
from callgrove.data.splits import Splits
from callgrove.envs.programs.ready_made import AGENTS
from callgrove.records import Evaluation
from callgrove.runs.folder import RunFolder
from callgrove.runs.metrics import by_set, describe_change
from callgrove.training.setup.environments import brings_tasks, environments
from callgrove.training.setup.functions import name_of
from callgrove.util.secrets import without_keys

_RECENT_STEPS = 5
CLEAR_LINE = "\x1b[K"


def say(text: str) -> None:
    clear = CLEAR_LINE if sys.stderr.isatty() else ""  # A line of progress may be there.
    print(clear + printable(without_keys(text)), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """Replies and data must not be able to drive the terminal."""
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], text)


def describe_tasks(config: Config) -> str:
    if brings_tasks(config):
        return ", ".join(environments(config.rollout))
    return describe_source(config.data.train) if config.data.train else "The built-in task"


def describe_data(config: Config, splits: Splits) -> str:
    skipped = f", {splits.skipped_rows} broken rows skipped" if splits.skipped_rows else ""
    source = describe_tasks(config)
    unit = "pairs" if config.on_pairs else "rows" if config.offline else "tasks"
    counts = f"{len(splits.train)} training {unit}, {len(splits.held_out)} held out{skipped}"
    roles = ["loss"] if config.offline else ["reward", "advantage", "loss"]
    is_program = name_of("rollout", config.rollout.use) in ("program", *AGENTS)
    has_check = is_program and "check" in dict(config.rollout)
    if has_check or (brings_tasks(config) and "reward" not in config.model_fields_set):
        roles = [role for role in roles if role != "reward"]  # An environment scores itself.
    functions = ", ".join(f"{role} {name_of(role, getattr(config, role).use)}" for role in roles)
    return f"{source}: {counts}; {config.algorithm} with {functions}"


def describe_model(model: str, facts: Mapping[str, str | None]) -> str:
    text = f"{model} on {facts['device']} in {facts['precision']}"
    if facts.get("base"):
        text += f" with its base in {facts['base']}"
    if "path" in facts:
        reason = facts["flat_reason"]
        text += (
            f", on the flat path, which is slower ({reason})" if reason else ", on the token tree"
        )
    for role in ("critic", "teacher"):
        if reason := facts.get(f"{role}_flat_reason"):
            text += f"; the {role} is on the flat path ({reason})"
    return f"{text}\nWorkers: {facts['workers']}" if facts.get("workers") else text


def describe_evaluation(result: Evaluation) -> str:
    figures = {"reward": result.reward} | {
        key: result.measured.get(key) for key in ("loss", "margin")
    }
    text = ", ".join(f"{key} {value:.3f}" for key, value in figures.items() if value is not None)
    if "recall" in result.measured:
        text = ", ".join(filter(None, [text, describe_recall(result.measured)]))
    text += f" on {result.tasks} tasks"
    if result.accuracy is not None and result.interval is not None:
        low, high = result.interval
        text = f"accuracy {result.accuracy:.1%} (95%: {low:.1%} to {high:.1%}), {text}"
    text += "".join(f", pass@{k} {share:.1%}" for k, share in result.pass_at.items() if k != "1")
    text += f"; {result.unscored} more could not be scored" if result.unscored else ""
    categories = result.categories if len(result.categories) > 1 else {}
    lines = [f"{name}: {describe_evaluation(one)}" for name, one in categories.items()]
    lines += (_describe_set(name, figures) for name, figures in by_set(result.measured).items())
    return "\n  ".join([text, *lines])


def _describe_set(name: str, figures: Mapping[str, float]) -> str:
    text = f"reward {figures['reward']:.3f} on {figures['tasks']:.0f} tasks"
    if "accuracy" in figures:
        text = f"accuracy {figures['accuracy']:.1%}, {text}"
    change = f", {describe_change(figures)}" if "change" in figures else ""
    return f"The set {name}: {text}{change}"


def describe_recall(measured: Mapping[str, float]) -> str:
    text = f"tool recall {measured['recall']:.1%}"
    if "keyword_recall" in measured:
        text += f" (by keywords, {measured['keyword_recall']:.1%})"
    return text


def clock_time(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes}:{seconds:02d}" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


class StepPrinter:
    def __init__(self, config: Config, endless: bool) -> None:
        self._config, self._endless = config, endless
        self._recent: list[Mapping[str, float]] = []

    def show(self, line: Mapping[str, float]) -> None:
        self._recent = [*self._recent, line][-_RECENT_STEPS:]
        step, total = int(line["step"]), self._config.steps
        pace = fmean(one["time/step"] - one.get("time/warm_start", 0) for one in self._recent)
        parts = [f"step {step}" if self._endless else f"step {step:>{len(str(total))}}/{total}"]
        shown = {"reward/mean": "reward {:.3f}", "reward/correct": "correct {:4.0%}"}
        shown |= {
            "kl": "KL {:.3f}",
            "kl/reward": "KL {:.3f}",
            "teacher/divergence": "from the teacher {:.3f}",
            "critic/explained_variance": "critic explains {:4.0%}",
        }
        if self._config.offline:
            shown = {
                "loss": "loss {:.4f}",
                "accuracy": "accuracy {:4.0%}",
                "margin": "margin {:.3f}",
            }
        if line.get("groups/guided") and not self._config.offline:
            shown["groups/guided"] = "guided {:4.0%}"
        parts += [form.format(line[key]) for key, form in shown.items() if key in line]
        parts += [
            f"{found[1]} {value:.3f}"
            for key, value in line.items()
            if (found := re.fullmatch(r"(?:roles|envs)/([^/]+)/reward(?:/mean)?", key))
        ]
        parts += [f"{line['time/step']:4.1f} s"]
        if not self._endless:
            parts.append(f"{clock_time(pace * max(0, total - step))} left")
        if line.get("episodes/unscored"):
            parts.append(f"{line['episodes/unscored']} unscored")
        if line.get("tools/expected_not_shown"):
            parts.append(f"expected tool not shown {line['tools/expected_not_shown']:.0%}")
        say("  ".join(parts))


def show_result(folder: RunFolder, step: int) -> None:
    evaluations = folder.evaluations()
    if step and 0 in evaluations and step in evaluations:
        _show_replies(folder.episodes("eval", 0), folder.episodes("eval", step))
        say(f"\nHeld out, before: {describe_evaluation(evaluations[0])}")
        say(f"Held out, after:  {describe_evaluation(evaluations[step])}")
    say(f"The model is in {folder.path / 'model'}")


def _show_replies(before: Sequence[Any], after: Sequence[Any]) -> None:
    """The first few tasks, whatever became of them."""
    pairs = [pair for pair in zip(before, after, strict=False) if all(e["reward"] for e in pair)]
    for pair in pairs[:4]:
        say(f"\n{_one_line(pair[0]['turns'][0]['added_messages'][-1]['content'])}")
        for label, episode in zip(("before", "after"), pair, strict=True):
            mark = {True: "right", False: "wrong", None: ""}[episode["reward"]["correct"]]
            say(f"  {label:<6} {mark}  {_one_line(episode['turns'][-1]['reply']['text'])}")


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 110 else f"{line[:107]}..."
