"""Something to run a rollout on: a model loaded here, or one behind an API."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, cast

from callgrove.api_model import ApiModel
from callgrove.config import Config
from callgrove.records import MAIN
from callgrove.rollouts.api_context import ApiContext
from callgrove.rollouts.background import Background
from callgrove.rollouts.collector import Collector
from callgrove.rollouts.context import Stage
from callgrove.rollouts.player import Player
from callgrove.run.engine import Engine


def collector_for(
    config: Config, functions: Mapping[str, Any], api: ApiModel | None, stack: ExitStack
) -> Collector:
    if api is None:
        return stack.enter_context(closing(Engine(config, functions, trainable=False))).collector
    background = stack.enter_context(Background(config.limits.rollout_seconds))
    absent = cast(Any, None)  # Its context needs neither a sampler nor a template.
    stage = Stage(absent, {MAIN: (absent, None)}, config)
    stack.callback(stage.resources.close_on, background)
    return Collector(
        Player(stage, functions["reward"], partial(ApiContext, api)), config, background
    )
