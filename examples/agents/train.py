"""Train one of the agents in this folder, which stay as they are.

python examples/agents/train.py examples/agents/with_openai_agents.py:run
"""

import re
import sys
from itertools import product
from typing import Any

import store

import callgrove as cg

ITEMS = """apples pears plums grapes lemons limes melons peaches cherries bananas carrots onions
potatoes tomatoes peppers beans peas lentils rice pasta flour sugar salt honey jam butter cheese
milk yogurt eggs bread cake cookies coffee tea juice water soap shampoo towels candles batteries
pencils paper tape glue nails screws paint brushes gloves socks hats scarves boots plates cups forks
spoons knives pans bowls lamps pillows blankets mirrors clocks baskets ropes seeds""".split()
QUESTIONS = {
    "price": ["How much are the {}?", "What do you charge for {}?", "Tell me the cost of {}."],
    "stock": ["How many {} are left?", "What quantity of {} is there?", "Count the {} for me."],
    "aisle": ["Where can I find {}?", "Which aisle has {}?", "Show me the way to the {}."],
}


def tasks() -> list[dict[str, Any]]:
    """By `split_key`, no held-out item is ever trained on."""
    return [
        {"prompt": q.format(item), "answer": tool(item), "tool": tool.__name__, "split_key": item}
        for item, tool in product(ITEMS, store.TOOLS)
        for q in QUESTIONS[tool.__name__]
    ]


def reward(task: cg.Task, episode: cg.Episode) -> cg.Reward:
    """Right is to end with that number and no other. A small model needs credit on the way."""
    first = [call.name for call in episode.turns[0].reply.tool_calls]
    found = any(
        m["role"] == "tool" and m["content"] == task.answer for m in episode.turns[-1].messages
    )
    said = set(re.findall(r"\d+", episode.reply.text))
    right = said == {task.answer} and not episode.reply.tool_calls
    steps = [bool(first), first == [task.extra["tool"]], found]
    return cg.Reward(0.5 * sum(steps) / len(steps) + 0.5 * right, right)


def settings(function: str) -> dict[str, Any]:
    rollout = {"use": "agent", "function": function, "failure": 0}
    sampling = {"max_tokens": 20, "temperature": 0.8}
    data = {"train": tasks(), "held_out": 207}
    return {"rollout": rollout, "reward": reward, "data": data, "sampling": sampling, "steps": 20}


if __name__ == "__main__":
    cg.train(settings(sys.argv[1]))
