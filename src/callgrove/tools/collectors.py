"""Collectors for tools that run rollouts outside training, with or without a loaded model."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from callgrove.chat.api_model import ApiModel
from callgrove.config import Config
from callgrove.data.splits import Splits
from callgrove.engine.rollouts.api_context import ApiContext
from callgrove.engine.rollouts.background import Background
from callgrove.engine.rollouts.collector import Collector
from callgrove.engine.rollouts.context import EpisodeContext
from callgrove.engine.rollouts.requests import SamplingParams
from callgrove.engine.rollouts.runtime import EpisodeRuntime
from callgrove.engine.rollouts.worker import RolloutWorker
from callgrove.protocols import Context
from callgrove.records import MAIN, Turn
from callgrove.training.engine import Engine
from callgrove.training.setup.prepare import load_functions, load_splits
from callgrove.training.setup.resolving import with_reward_for

_MOST_WRITTEN = 8192
"""For a model that is loaded here, which may never stop."""


def load_tasks_and_functions(
    config: Config, trained_before: Collection[str] | None = None
) -> tuple[Config, Splits, dict[str, Any]]:
    """Load what rollouts need besides a model. The config gains the data's default reward."""
    splits = load_splits(config, trained_before=trained_before)
    config = with_reward_for(config, splits.reward)
    return config, splits, load_functions(config, ["rollout", "reward", "parser", "load_model"])


async def write_freely(ctx: Context, request: str, temperature: float) -> Turn:
    """A turn that is no policy's, so `sampling.max_tokens` must not cut it or its thinking off."""
    assert isinstance(ctx, EpisodeContext)
    params = SamplingParams(_MOST_WRITTEN, temperature, fit_context=True)
    return (await ctx.sample([{"role": "user", "content": request}], (), MAIN, None, params))[0]


def collector_for(
    config: Config, functions: Mapping[str, Any], api: ApiModel | None, stack: ExitStack
) -> Collector:
    """A collector on the model behind `api`, or without one, on a model that is loaded here."""
    if api is None:
        return stack.enter_context(closing(Engine(config, functions, trainable=False))).collector
    # An ApiContext needs neither a sampler nor a chat template.
    chats, context = {MAIN: (None, None)}, partial(ApiContext, api)
    return stand_in_collector(config, lambda _: None, chats, functions["reward"], stack, context)


def stand_in_collector(
    config: Config,
    make_sampler: Callable[[Background], Any],
    chats: Mapping[str, Any],
    reward: Any,
    stack: ExitStack,
    context: Callable[..., EpisodeContext] = EpisodeContext,
) -> Collector:
    """A collector that loads no model, and samples from a stand-in. `stack` closes it."""
    background = stack.enter_context(Background(config.limits.rollout_seconds))
    runtime = EpisodeRuntime(make_sampler(background), chats, config)
    stack.callback(runtime.resources.close_on, background)
    return Collector(RolloutWorker(runtime, reward, context), config, background)
