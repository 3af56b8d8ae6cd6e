"""A model that cannot do its tasks at all learns faster from guides alone, with no sampling.

So the first step finds out whether it can, and if not, goes on to imitate more guides. One that
already calls tools is left to its own samples, since imitation makes such a model forget.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

from callgrove.advantages import with_guides
from callgrove.engine.rollouts.worker import UNSAMPLED
from callgrove.protocols import Rollout
from callgrove.records import Example, Group
from callgrove.rewards.function_calls import calls_in
from callgrove.training import console
from callgrove.training.engine import Engine
from callgrove.training.progress import progress
from callgrove.training.setup.prepare import Setup
from callgrove.training.step_log import StepState
from callgrove.training.updater import with_model_outputs

_GUIDED_SHARE = 0.75
_LEARNED = 0.8
"""The chance of writing a new task's guide at which RL takes over, with something left to learn."""
_CHECK_EVERY = 4
"""Each check costs a forward pass."""


def is_at_a_loss(groups: Sequence[Group]) -> bool:
    """Judged by the tasks that expect calls, since a model that never calls gets the others right.

    A model that thinks is left out, since each guide would wait for its thinking.
    """
    groups = [group for group in groups if calls_in(group.task.answer)] or groups
    replies = (t.reply for group in groups for e in group.episodes for t in e.trained_turns)
    guided = sum(group.guide is not None for group in groups)
    return guided >= _GUIDED_SHARE * len(groups) > 0 and not any(r.reasoning for r in replies)


def warm_start(
    engine: Engine, setup: Setup, rollout: Rollout, step: StepState, check_stop: Callable[[], None]
) -> Iterator[list[Example]]:
    """The guides of up to `warm_start` batches of tasks, for as long as the model needs them."""
    config = engine.config
    if not step.began_weak:
        return
    console.say(
        f"The model gets almost nothing right, so step 1 also learns up to {config.warm_start} "
        "batches of guides alone (warm_start)."
    )
    with step.timing("time/warm_start"), progress("Learning guides", config.warm_start) as advance:
        for number in range(1, config.warm_start + 1):
            tasks = setup.tasks_at(step.take_places(config.tasks_per_step), step.metrics)
            # With no samples, it is not known whether an answer in words would teach guessing.
            tasks = [task for task in tasks if calls_in(task.answer) is not None]
            with step.timing("time/rollouts"):
                groups = engine.collector.collect(
                    rollout, tasks, batch=f"1.{number}{UNSAMPLED}", poll=lambda done: check_stop()
                )
            if guided := [group for group in groups if group.guide]:
                examples = with_guides(guided, [])
                if number % _CHECK_EVERY == 0 and _chance_of(examples, engine) >= _LEARNED:
                    return
                step.groups += guided
                yield examples
            advance(number)


def _chance_of(examples: Sequence[Example], engine: Engine) -> float:
    """The mean chance that the model would write a guide exactly."""
    scored = with_model_outputs(engine, examples, ["old"])
    return fmean(math.exp(sum(sum(t.old_logprobs or ()) for t in e.turns)) for e in scored)
