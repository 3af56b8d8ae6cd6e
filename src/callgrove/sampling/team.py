"""The samplers of a run's policies, as one."""

from callgrove.protocols import Completion, Request, Sampler


class Samplers(dict[str, Sampler]):
    """By the name of the policy."""

    async def generate(self, request: Request) -> Completion:
        return await self[request.policy].generate(request)

    def release(self) -> None:
        for sampler in self.values():
            sampler.release()

    def sleep(self) -> None:
        for sampler in self.values():
            sampler.sleep()
