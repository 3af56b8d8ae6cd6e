"""The tools of an MCP server, through the official SDK."""

import asyncio
import json
import os
import shlex
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

from callgrove.chat.tools import as_tool
from callgrove.envs.adapters import library
from callgrove.envs.functions import BadCall, FunctionTool
from callgrove.envs.toolbox import as_text
from callgrove.errors import CallgroveError
from callgrove.util.threads import in_thread
from callgrove.util.tracebacks import describe

_PROTOCOL_ERRORS = range(-32768, -32000 + 1)
_INVALID_PARAMS, _RESOURCE_NOT_FOUND = -32602, -32002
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
                if isinstance(error, mcp.MCPError) and _blames_the_call(error.code):
                    raise BadCall(error.message) from None
                raise CallgroveError(f"The MCP server `{server}` failed: {error!r}") from None
            parts = _parts_of(result)
            text = "\n".join(part for part in parts if isinstance(part, str))
            if result.is_error:
                raise BadCall(text)
            return text if all(isinstance(part, str) for part in parts) else parts

        schemas = (
            {"name": t.name, "description": t.description, "parameters": t.input_schema}
            for t in listed
        )
        yield [FunctionTool(as_tool(schema), partial(call, schema["name"])) for schema in schemas]


def _blames_the_call(code: int) -> bool:
    """Whether an error is the model's mistake, and not the server's or the connection's fault."""
    # Some servers of the official SDK report a crash with the code 0.
    is_the_tools_own = code != 0 and code not in _PROTOCOL_ERRORS
    return is_the_tools_own or code in (_INVALID_PARAMS, _RESOURCE_NOT_FOUND)


def _parts_of(result: Any) -> list[Any]:
    """The texts and images of a result, and its structured content unless they repeat that."""
    parts = list(map(_part, result.content))
    if (structured := result.structured_content) is not None and not _repeat(parts, structured):
        parts.append(as_text(structured))
    return parts


def _part(block: Any) -> Any:
    if block.type == "text":
        return block.text
    if block.type in ("image", "audio"):
        return {"type": block.type, "data": block.data}
    if block.type == "resource_link":
        link = f"[{block.name}]({block.uri})"
        return f"{link}: {block.description}" if block.description else link
    if block.type != "resource":
        return f"[{block.type}]"
    resource = block.resource
    if hasattr(resource, "text"):
        return f"{resource.uri}:\n{resource.text}"
    if (resource.mime_type or "").startswith(("image/", "audio/")):
        return {"type": "image", "data": resource.blob}
    return f"[{resource.mime_type or 'binary data'} at {resource.uri}]"


def _repeat(parts: list[Any], structured: Any) -> bool:
    """Whether the parts hold the structured content as JSON text, as most servers send it."""
    forms = [parts]
    with suppress(ValueError, TypeError):
        forms.append([json.loads(part) for part in parts])
    # The SDK wraps what is not an object as `result`, and sends a list's items as one text each.
    is_wrapped = isinstance(structured, dict) and structured.keys() == {"result"}
    inner = structured["result"] if is_wrapped else structured
    return bool(parts) and any(form in ([structured], [inner], inner) for form in forms)
