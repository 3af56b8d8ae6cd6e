"""A taskset of verifiers, with a tool that keeps state."""

import verifiers.v1 as vf


class Tally(vf.State):
    total: int = 0


class Wanted(vf.TaskData):
    total: int


class Counter(vf.Toolset[vf.ToolsetConfig, Tally]):
    @vf.tool
    async def add(self, amount: int) -> int:
        """Add to the total."""
        self.state.total += amount
        return self.state.total


class Reach(vf.Task[Wanted, Tally]):
    @classmethod
    def toolsets(cls, config):
        return [Counter(vf.ToolsetConfig())]

    @vf.reward(weight=0.75)
    async def reached(self, trace) -> float:
        return float(trace.state.total == self.data.total)

    @vf.reward(weight=0.25)
    async def said(self, trace) -> float:
        return float(trace.last_reply == str(self.data.total))

    @vf.metric
    async def results(self, trace) -> float:
        return len(trace.tool_messages)


class InRuntime(Reach):
    @vf.reward
    async def built(self, trace, runtime) -> float:
        return 1.0


class Settings(vf.TasksetConfig):
    in_runtime: bool = False


class Tallies(vf.Taskset[Reach, Settings]):
    def load(self):
        kind = InRuntime if self.config.in_runtime else Reach
        for total in range(20):
            yield kind(
                Wanted(prompt=f"Reach {total}.", system_prompt="Count.", total=total),
                self.config.task,
            )


__all__ = ["Tallies"]
