"""The tools of an MCP server, through the official SDK."""

import asyncio
import os
import shlex
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from callgrove.chat.tools import as_tool
from callgrove.envs.adapters import library
from callgrove.envs.functions import BadCall, FunctionTool
from callgrove.errors import CallgroveError, describe
from callgrove.threads import in_thread

_CONNECTION_CLOSED = -32000
_START_SECONDS = 120.0


@asynccontextmanager
async def mcp_server(server: Any) -> AsyncIterator[Sequence[FunctionTool]]:
    """`server` is a command to start, a URL, or anything else that the SDK's `Client` takes."""
    mcp, target = await in_thread(lambda: library("mcp", "mcp")), server
    if isinstance(server, str) and not server.startswith(("http://", "https://")):
        program, *words = shlex.split(server) or [""]
        # A notebook's own standard error is no file.
        started = mcp.StdioServerParameters(command=program, args=words, env=dict(os.environ))
        target = mcp.stdio_client(started, errlog=sys.__stderr__)
    async with AsyncExitStack() as stack:
        try:
            async with asyncio.timeout(_START_SECONDS):
                client = await stack.enter_async_context(mcp.Client(target))
            listed = list((page := await client.list_tools()).tools)
            while page.next_cursor:
                listed += (page := await client.list_tools(cursor=page.next_cursor)).tools
        except Exception as error:
            late = f"it gave no answer in {_START_SECONDS:g} s"
            cause = late if isinstance(error, TimeoutError) else describe(error).partition("\n")[0]
            raise CallgroveError(f"The MCP server `{server}` did not start: {cause}") from None

        async def call(name: str, /, **arguments: Any) -> Any:
            try:
                result = await client.call_tool(name, arguments)
            except Exception as error:
                if isinstance(error, mcp.MCPError) and error.code != _CONNECTION_CLOSED:
                    raise BadCall(error.message) from None
                raise CallgroveError(f"The MCP server `{server}` failed: {error!r}") from None
            text = "\n".join(getattr(part, "text", f"[{part.type}]") for part in result.content)
            if result.is_error:
                raise BadCall(text)
            if any(part.type == "image" for part in result.content):
                return [
                    {"type": "image", "data": part.data}
                    if part.type == "image"
                    else getattr(part, "text", f"[{part.type}]")
                    for part in result.content
                ]
            return text or result.structured_content or ""

        schemas = (
            {"name": t.name, "description": t.description, "parameters": t.input_schema}
            for t in listed
        )
        yield [FunctionTool(as_tool(schema), partial(call, schema["name"])) for schema in schemas]
