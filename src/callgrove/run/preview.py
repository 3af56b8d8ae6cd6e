"""A dry run: every check that needs no weights, and the first prompt as the model would see it."""

from dataclasses import dataclass

from callgrove.protocols import Completion, Request
from callgrove.rollouts.background import Background
from callgrove.rollouts.collector import Collector
from callgrove.rollouts.context import Policy
from callgrove.run.setup import Setup

_TASKS_TRIED = 16


@dataclass
class _Asked(Exception):
    request: Request


class _Listener:
    """A sampler that ends the rollouts at their first call."""

    async def generate(self, request: Request) -> Completion:
        raise _Asked(request)

    def publish(self, version: int) -> None:
        pass

    def release(self) -> None:
        pass


def first_prompt(setup: Setup) -> tuple[str, int]:
    """The first prompt that the configured rollout sends, and its length in tokens."""
    from callgrove.run.engine import load_chat  # Imports torch.

    config, tasks = setup.config.updated({"group_size": 1}), setup.splits.train[:_TASKS_TRIED]
    template, context_length = load_chat(config.model)
    with Background(config.limits.rollout_seconds) as background:
        policy = Policy(_Listener(), template, context_length)
        collector = Collector(policy, setup.functions["reward"], config, background)
        try:
            collector.collect(setup.functions["rollout"], tasks, batch="preview")
        except _Asked as asked:
            return template.decode(asked.request.prompt_ids), len(asked.request.prompt_ids)
    return "", 0
