"""A real MCP server, over standard input and output."""

import os

from mcp.server.mcpserver import MCPServer

server, notes = MCPServer("notes"), []


@server.tool()
def note(text: str) -> str:
    """Keep a note."""
    notes.append(text)
    return f"{len(notes)} in {os.getpid()}"


@server.tool()
def die() -> None:
    os._exit(1)


server.run()
