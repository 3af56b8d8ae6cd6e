"""Ready rewards. A reward is any function of a task and an episode."""

from callgrove.rewards.function_calls import calls
from callgrove.rewards.killable import killable

__all__ = ["calls", "killable"]
