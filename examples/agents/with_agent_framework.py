"""An agent on Microsoft Agent Framework: `pip install agent-framework-openai`."""

import asyncio
import os

import store
from agent_framework import Agent
from agent_framework.openai import OpenAIChatClient

os.environ |= {"ENABLE_INSTRUMENTATION": "false", "AGENT_FRAMEWORK_USER_AGENT_DISABLED": "true"}


async def run(prompt: str, base_url: str, api_key: str) -> str:
    client = OpenAIChatClient(model="gpt-4o-mini", base_url=base_url, api_key=api_key)
    client.function_invocation_configuration["max_iterations"] = 3
    clerk = Agent(client=client, instructions=store.INSTRUCTIONS, tools=store.TOOLS)
    return (await clerk.run(prompt)).text


if __name__ == "__main__":
    store.main(lambda *given: asyncio.run(run(*given)))
