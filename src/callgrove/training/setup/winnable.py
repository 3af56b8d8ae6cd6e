"""Check that tasks can be won: write each expected answer as the model would, and score it."""

import inspect
import logging
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from callgrove import rewards
from callgrove.chat.abilities import QUESTION
from callgrove.chat.messages import as_text, assistant_message
from callgrove.chat.parsing import auto
from callgrove.chat.schemas import misfit_of_call
from callgrove.chat.spelling import spell
from callgrove.chat.template import ChatTemplate
from callgrove.chat.tools import parameters_of, tool_name
from callgrove.config import Config
from callgrove.data.examples import DECLINING
from callgrove.data.layouts.call_text import check_makes_no_call
from callgrove.data.matching import AcceptedCall
from callgrove.data.missing_arguments import needed_arguments, question_for
from callgrove.data.order import Share, take
from callgrove.data.recordings import tasks_in
from callgrove.data.replies import episode_of
from callgrove.data.splits import Splits
from callgrove.data.unused_columns import check_all_learned, check_all_shown
from callgrove.engine.rollouts.background import Background
from callgrove.engine.rollouts.rewarding import Scorer, functions_in
from callgrove.envs.rollouts import ASK_ONCE
from callgrove.errors import InputError
from callgrove.protocols import RewardFunction
from callgrove.records import Episode, Reply, Task, ToolCall
from callgrove.rewards.function_calls import calls_in, expected_calls
from callgrove.rewards.latex import expected_expressions
from callgrove.rewards.numbers import expected_number
from callgrove.rewards.text import accepted_texts
from callgrove.training.evaluation import wilson
from callgrove.training.setup.environments import brings_tasks
from callgrove.util.values import brief

SAMPLE = 256
"""How many tasks of each split are checked at the start. The rest are checked when drawn."""
_DRAWS = 100
_FOR_CALLS = (rewards.calls, rewards.schema)
_log = logging.getLogger(__name__)


def _right_for_calls(task: Task) -> str:
    return "" if expected_calls(task) else DECLINING


_RIGHT_TEXT: dict[Any, Callable[[Task], str]] = {
    rewards.calls: _right_for_calls,
    rewards.exact: lambda task: accepted_texts(task)[0],
    rewards.gsm8k: lambda task: f"#### {expected_number(task)}",
    rewards.math: lambda task: f"\\boxed{{{expected_expressions(task)[0]}}}",
}
"""What a right reply says beside its calls. Each raises for an answer of the wrong kind."""


class AnswerCheck:
    """`load_template` gives None where the model's format is not known."""

    def __init__(
        self,
        config: Config,
        functions: Mapping[str, Any],
        load_template: Callable[[], ChatTemplate | None],
        *,
        own_loop: bool = False,
    ) -> None:
        self._config, self._template = config, cache(load_template)
        is_built_in_task = not config.data.train and not brings_tasks(config)
        self._applies = config.limits.unwinnable < 1 and not is_built_in_task
        self._applies &= not config.trains_retriever  # It learns no reply.
        self._own_parser = functions["parser"] is not auto
        # Any other rollout may show more than the task's messages, and give the reward itself.
        rollout = _unbound(functions["rollout"])
        self._asks_once = not own_loop and rollout in ASK_ONCE
        scores = self._asks_once and config.plays
        components = functions_in(functions["reward"]) if scores else []
        self._built_in = [t for t in components if _unbound(t) in [*_RIGHT_TEXT, rewards.schema]]
        # Beside a component that checks the answer, the user's own are for the likes of style.
        self._own = [] if self._built_in else list(filter(_is_own_function, components))
        self.causes: dict[str, str | None] = {}
        """For each task that has been checked, by id: why it cannot be won."""
        self._total = 0
        self.too_long = 0
        """How many right replies have more tokens than `sampling.max_tokens`."""

    def cause(self, task: Task, name: str | None = None) -> str | None:
        """`name` tells a task from another with the same id."""
        if not self._applies:
            return None
        if (name := name or task.id) not in self.causes:
            self.causes[name] = self._find_cause(task)
        return self.causes[name]

    def check_start(self, splits: Splits) -> None:
        """Stop if too many tasks cannot be won, and else name them."""
        checked, total, failures = 0, 0, []
        self._total = len(splits.train) + len(splits.held_out)
        for side, tasks in (("train", splits.train), ("held-out", splits.held_out)):
            sample = random.Random(0).sample(range(len(tasks)), min(SAMPLE, len(tasks)))
            for task in (tasks[at] for at in sorted(sample)):
                name = task.id if side == "train" else f"{side}/{task.id}"
                if cause := self.cause(task, name):
                    failures.append(f"task {task.id!r}: {cause}")
            checked, total = checked + len(sample), total + len(tasks)
            if self._config.data.eval or side == "held-out":  # Two files are judged apart.
                self._report(failures, checked, total)
                checked, total, failures = 0, 0, []
        if self.too_long:
            _log.warning("%s", self.note_on_length())

    def draw(
        self, train: Sequence[Task], places: Iterable[int], shares: Sequence[Share], seed: int | str
    ) -> tuple[list[Task], int]:
        """The tasks at these places of the run's order, and how many others were left out.

        What takes a task's place depends only on the seed and that place, so a resume agrees.
        """
        tasks, left_out = [], 0
        for place in places:
            for attempt in range(_DRAWS):
                own_seed = f"{seed}+{attempt}" if attempt else seed
                (task,) = take(train, own_seed, [place], shares)
                is_new = task.id not in self.causes
                if not (cause := self.cause(task)):
                    break
                left_out += 1
                if is_new:
                    self._note_one_more(task, cause)
            else:
                raise InputError(self._refusal([f"task {task.id!r}: {cause}"], f"{_DRAWS} draws"))
            tasks.append(task)
        return tasks, left_out

    def is_too_many(self, failed: int, checked: int, total: int) -> bool:
        """A sample must show it beyond doubt."""
        if not failed:
            return False
        share = failed / checked if checked == total else wilson(failed / checked, checked)[0]
        return share > self._config.limits.unwinnable

    def note_on_length(self) -> str:
        return (
            f"The right reply to {self.too_long} of the {len(self.causes)} tasks that were checked "
            f"is longer than sampling.max_tokens={self._config.sampling.max_tokens}. Raise that."
        )

    def _report(self, failures: Sequence[str], checked: int, total: int) -> None:
        count = f"{len(failures)} of the {checked} tasks that were checked"
        if self.is_too_many(len(failures), checked, total):
            raise InputError(self._refusal(failures, count))
        if failures:
            listing = "\n".join(failures[:5])
            _log.warning("%s cannot be won, and are not trained on:\n%s", count, listing)

    def _note_one_more(self, task: Task, cause: str) -> None:
        failures = [f"task {name!r}: {why}" for name, why in self.causes.items() if why]
        if len(failures) > self._config.limits.unwinnable * self._total:
            raise InputError(self._refusal(failures, f"{len(failures)} of the {self._total} tasks"))
        _log.warning("Task %r cannot be won, and is not trained on: %s", task.id, cause)

    def _refusal(self, failures: Sequence[str], count: str) -> str:
        listing, limit = "\n".join(failures[:5]), self._config.limits.unwinnable
        return (
            f"{count} cannot be won, which is over limits.unwinnable={limit:g}:\n{listing}\nMend "
            "them, or raise that limit to leave them out. At 1, no task is checked."
        )

    def _find_cause(self, row: Task) -> str | None:
        try:
            if self._asks_once or not self._config.plays:
                check_all_shown(row, options=self._config.chat.options)
            if self._config.offline:
                check_all_learned(row)
            for task in () if self._config.on_pairs else tasks_in(row):
                _check_schemas(task)
                if self._config.plays:  # Offline replies are rendered when they are read.
                    self._check_reply(task)
        except InputError as error:
            return str(error)
        return None

    def _check_reply(self, task: Task) -> None:
        expected = calls_in(task.answer)
        calls = [c.first() if isinstance(c, AcceptedCall) else c for c in expected or ()]
        # With no tools, the prompt says how to call, and the user's reward may read that itself.
        written = self._written(task, "", calls) if calls and task.tools else None
        for reward in self._built_in:
            episode = written
            if _unbound(reward) in _FOR_CALLS and (needed := needed_arguments(task)):
                episode = self._written(task, question_for(needed), [])
            elif right_text := _RIGHT_TEXT.get(_unbound(reward)):
                check_makes_no_call(text := right_text(task), task.tools)
                episode = written or self._written(task, text, calls)
            if episode and (cause := self._why_unpaid(reward, task, episode)):
                raise InputError(cause)
        # These may read the reply's text or ids, so they need one that was really written.
        if self._own and written and written.tokens:
            causes = [self._why_unpaid(reward, task, written) for reward in self._own]
            if all(causes):
                raise InputError(causes[0])

    def _written(self, task: Task, text: str, calls: list[ToolCall]) -> Episode:
        """The reply in the model's own format, as a run would read it."""
        template = self._template()
        if (
            template is None
            or self._own_parser
            or (calls and template.can.tools and not template.can.calls)
        ):
            return episode_of(task, Reply(text, calls, text), "expected")
        # The question and the other tools have no bearing on how a reply is written.
        names = {call.name for call in calls}
        tools = [tool for tool in task.tools if tool_name(tool) in names] or task.tools[:1]
        _, ids = spell(template, [QUESTION], assistant_message(text, calls), tools)
        reply = template.read(template.render([QUESTION], tools), ids, stopped=True)
        if calls and not tools and not reply.tool_calls:
            raise InputError("it expects a call, and has no tools to show. Give the row `tools`")
        self.too_long += len(ids) > self._config.sampling.max_tokens
        return episode_of(task, reply, "expected", ids)

    def _why_unpaid(self, reward: RewardFunction, task: Task, episode: Episode) -> str | None:
        scored = self._scored(reward, task, episode)
        shown = brief(
            episode.reply.text or as_text([vars(c) for c in episode.reply.tool_calls], data=True)
        )
        if scored.reward is None:
            return f"its expected answer, {shown}, cannot be scored. {scored.error}"
        value, is_paid = scored.reward.value, scored.reward.correct
        if is_paid is None and value <= 0:  # With no verdict, it must differ from a wrong reply.
            turn = replace(episode.turns[0], reply=Reply(DECLINING, content=DECLINING))
            wrong = self._scored(reward, task, replace(episode, turns=(turn,))).reward
            is_paid = wrong is None or wrong.value != value
        if is_paid is False:
            return f"the reward gives its expected answer, {shown}, {value:g} and no pass"
        return None

    def _scored(self, reward: RewardFunction, task: Task, episode: Episode) -> Episode:
        limits = self._config.limits
        with Background(limits.rollout_seconds) as background:
            work = Scorer(reward, limits.reward_seconds).score(task, [episode])
            return background.wait(background.start(work), lambda: None)[0]


def _check_schemas(task: Task) -> None:
    """BFCL's accepted values are left to its own rules, by which a name may stand for a number."""
    for call in calls_in(task.answer) or ():
        schema = parameters_of(task.tools, call.name)
        try:
            flaw = schema and isinstance(call, ToolCall) and misfit_of_call(call.arguments, schema)
        except InputError:  # A model can still call a tool whose schema is not quite valid.
            continue
        if flaw:
            raise InputError(f"its expected call to {call.name} breaks that tool's schema: {flaw}")


def _unbound(function: Any) -> Any:
    return function.func if isinstance(function, partial) else function


def _is_own_function(function: Any) -> bool:
    """Not a coroutine's, which calls a service and may hold a client of the run's event loop."""
    inner = _unbound(inspect.unwrap(function))
    is_async = any(map(inspect.iscoroutinefunction, (function, inner, type(inner).__call__)))
    return not is_async and not str(getattr(inner, "__module__", "")).startswith("callgrove.")
