"""A reward server that speaks OpenRLHF's protocol."""

import asyncio
import json
import time
import urllib.error
import urllib.request
from http.client import HTTPException
from typing import Any

from callgrove.errors import InputError
from callgrove.protocols import RewardFunction
from callgrove.records import Episode, Reward, Task
from callgrove.rewards.peers import openrlhf_inputs, openrlhf_reward
from callgrove.rewards.unseen import note_unseen_images

_PAUSES = (0.5, 2.0)


def remote(url: str, seconds: float) -> RewardFunction:
    async def reward(task: Task, episode: Episode) -> Reward | None:
        note_unseen_images(episode, "The reward server")
        body = dict(
            zip(("query", "prompts", "labels"), openrlhf_inputs(task, episode), strict=True)
        )
        return openrlhf_reward(await asyncio.to_thread(_post, url, body, seconds))

    return reward


def _post(url: str, body: dict[str, Any], seconds: float) -> Any:
    data, headers = json.dumps(body, default=str).encode(), {"Content-Type": "application/json"}
    for pause in (*_PAUSES, None):
        try:
            request = urllib.request.Request(url, data, headers)
            with urllib.request.urlopen(request, timeout=seconds) as response:
                return json.load(response)
        except (OSError, HTTPException, ValueError) as error:
            status = error.code if isinstance(error, urllib.error.HTTPError) else 500
            lasting = isinstance(error, ValueError | TimeoutError) or (
                status < 500 and status != 429
            )
            if pause is None or lasting:
                raise InputError(
                    f"The reward server at {url} gave no answer in JSON ({error}). Check that it "
                    "is running, and that the address has its path, such as /get_reward."
                ) from None
            time.sleep(pause)
