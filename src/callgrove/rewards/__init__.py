"""Built-in rewards. A reward is any function of a task and an episode."""

from callgrove.rewards.checker import command
from callgrove.rewards.function_calls import calls, calls_if_expected, schema
from callgrove.rewards.judges import judge, judge_group
from callgrove.rewards.killable import killable
from callgrove.rewards.latex import math
from callgrove.rewards.lengths import length, truncated
from callgrove.rewards.numbers import gsm8k
from callgrove.rewards.text import exact, format, regex

__all__ = [
    "calls",
    "calls_if_expected",
    "command",
    "exact",
    "format",
    "gsm8k",
    "judge",
    "judge_group",
    "killable",
    "length",
    "math",
    "regex",
    "schema",
    "truncated",
]
