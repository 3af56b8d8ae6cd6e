"""An agent on AutoGen: `pip install autogen-agentchat 'autogen-ext[openai]'`."""

import asyncio
import os

import store
from autogen_agentchat.agents import AssistantAgent
from autogen_ext.models.openai import OpenAIChatCompletionClient

os.environ["AUTOGEN_DISABLE_RUNTIME_TRACING"] = "true"


async def run(prompt: str, base_url: str, api_key: str) -> str:
    model = OpenAIChatCompletionClient(model="gpt-4o-mini", base_url=base_url, api_key=api_key)
    clerk = AssistantAgent(
        "clerk", model, tools=store.TOOLS, system_message=store.INSTRUCTIONS, max_tool_iterations=3
    )
    try:
        return (await clerk.run(task=prompt)).messages[-1].to_text()
    finally:
        await model.close()


if __name__ == "__main__":
    store.main(lambda *given: asyncio.run(run(*given)))
