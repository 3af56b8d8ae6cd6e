"""An agent on LangChain: `pip install langchain langchain-openai`."""

import store
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langsmith import tracing_context


def run(prompt: str, base_url: str, api_key: str) -> str:
    model = ChatOpenAI(model="gpt-4o-mini", base_url=base_url, api_key=api_key)
    clerk = create_agent(model, store.TOOLS, system_prompt=store.INSTRUCTIONS)
    with tracing_context(enabled=False):
        state = clerk.invoke({"messages": [("user", prompt)]}, {"recursion_limit": 8})
    return state["messages"][-1].text


if __name__ == "__main__":
    store.main(run)
