"""A real MCP server. With an argument, it serves HTTP on the listening socket of that number."""

import os
import socket
import sys

import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("sums", log_level="CRITICAL")


@server.tool()
def total(numbers: list[int]) -> str:
    """Add numbers."""
    if not numbers:
        raise ToolError("Give a number.")
    if 13 in numbers:
        raise ConnectionError("The database is away.")
    return f"{sum(numbers)} {os.environ['UNIT']}"


@server.tool()
def crash() -> str:
    """End the server."""
    os._exit(1)


@server.tool()
def unselected() -> str:
    """Do nothing."""
    return ""


def with_token(application):
    async def checked(scope, receive, send):
        if scope["type"] == "http" and (b"authorization", b"Bearer token") not in scope["headers"]:
            await send({"type": "http.response.start", "status": 401})
            return await send({"type": "http.response.body"})
        return await application(scope, receive, send)

    return checked


if __name__ == "__main__" and sys.argv[1:]:
    config = uvicorn.Config(with_token(server.streamable_http_app()), log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
elif __name__ == "__main__":
    server.run()
