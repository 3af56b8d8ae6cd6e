"""An agent on the OpenAI Agents SDK: `pip install openai-agents`."""

import asyncio

import store
from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

set_tracing_disabled(True)
clerk = Agent(
    name="Clerk", instructions=store.INSTRUCTIONS, tools=list(map(function_tool, store.TOOLS))
)


async def run(prompt: str, base_url: str, api_key: str) -> str:
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        config = RunConfig(model_provider=OpenAIProvider(openai_client=client))
        return (await Runner.run(clerk, prompt, max_turns=3, run_config=config)).final_output


if __name__ == "__main__":
    store.main(lambda *given: asyncio.run(run(*given)))
