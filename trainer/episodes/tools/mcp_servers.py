"""Tools that MCP servers offer, through the official client."""

import asyncio
import sys
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any, Literal

import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import (
    INVALID_PARAMS,
    CallToolResult,
    EmbeddedResource,
    ResourceLink,
    TextContent,
    TextResourceContents,
)
from pydantic import BaseModel, ConfigDict, model_validator

from cohort_rl.tools import ToolError
from reward.errors import describe
from trainer.base.errors import UserError
from trainer.episodes.agent import EpisodeError
from trainer.episodes.tools.threads import on_tools_loop, submit
from trainer.episodes.tools.tool import EpisodeState, Tool, ToolResult

# A server may install itself on its first start.
_START_SECONDS = 120


class ServerEntry(BaseModel):
    """One of a file's `mcpServers`. MCP's hosts each add fields of their own, which are passed over."""

    # A variable or a header may hold a secret.
    model_config = ConfigDict(coerce_numbers_to_str=True, hide_input_in_errors=True)

    command: str | None = None
    args: list[str] = []
    env: dict[str, str] | None = None
    cwd: str | None = None
    url: str | None = None
    type: Literal["stdio", "http", "streamable-http", "sse"] | None = None
    headers: dict[str, str] = {}
    auth_token: str | None = None
    disabled: bool = False

    @model_validator(mode="after")
    def _has_one_address(self) -> "ServerEntry":
        if bool(self.command) == bool(self.url):
            raise ValueError("give either a command or a url")
        return self


class McpServer:
    """One connection, which all episodes share. It is open inside `async with`."""

    def __init__(self, name: str, entry: ServerEntry) -> None:
        self.name, self._entry = name, entry
        self._client: Client | None = None

    def list_tools(self) -> list["McpTool"]:
        """Connect for a moment. Prompts need the schemas before any episode runs."""
        return submit(self._list_tools).result()

    async def _list_tools(self) -> list["McpTool"]:
        listed, cursor = [], None
        try:
            async with asyncio.timeout(_START_SECONDS), self._connected() as client:
                while True:
                    page = await client.list_tools(cursor=cursor)
                    listed += page.tools
                    if not (cursor := page.next_cursor):
                        break
        except Exception as error:
            raise self._unreachable(error) from error
        return [McpTool(self, tool.name, tool.description or "", tool.input_schema) for tool in listed]

    async def __aenter__(self) -> "McpServer":
        opened: Future[None] = Future()
        self._closing: Future[None] = Future()
        self._holder = submit(lambda: self._hold(opened))
        try:
            await asyncio.wait_for(asyncio.wrap_future(opened), _START_SECONDS)
        except BaseException as error:
            self._holder.cancel()
            raise self._unreachable(error) if isinstance(error, Exception) else error from None
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closing.set_result(None)
        # A connection that broke has already failed the calls that needed it.
        await asyncio.wait([asyncio.wrap_future(self._holder)], timeout=10)

    async def _hold(self, opened: Future[None]) -> None:
        """The client must be entered and left by one task, which it cancels if the connection breaks."""
        try:
            async with self._connected() as self._client:
                opened.set_result(None)
                await asyncio.shield(asyncio.wrap_future(self._closing))
        except Exception as error:
            if not opened.done():
                opened.set_exception(error)
        finally:
            self._client = None

    async def call(self, name: str, arguments: dict[str, Any]) -> CallToolResult:
        if (client := self._client) is None:
            raise EpisodeError(f"The connection to the MCP server {self.name} is closed.")
        return await on_tools_loop(lambda: client.call_tool(name, arguments))

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[Client]:
        entry = self._entry
        headers = entry.headers | (
            {"Authorization": f"Bearer {entry.auth_token}"} if entry.auth_token else {}
        )
        if entry.command:
            program = StdioServerParameters(
                command=entry.command, args=entry.args, env=entry.env, cwd=entry.cwd
            )
            # In a notebook, sys.stderr is no file that a process can write to.
            async with Client(stdio_client(program, sys.__stderr__ or sys.stderr)) as client:
                yield client
        elif entry.type == "sse":
            async with Client(sse_client(str(entry.url), headers=headers)) as client:
                yield client
        else:
            # Calls have the loop's time limit.
            async with httpx2.AsyncClient(headers=headers, timeout=None) as http:
                transport = streamable_http_client(
                    str(entry.url), http_client=http, keep_open_on_network_error=True
                )
                async with Client(transport) as client:
                    yield client

    def _unreachable(self, error: BaseException) -> UserError:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return UserError(
            f"Cannot connect to the MCP server {self.name} ({describe(error)}). Check its entry in the file "
            "that mcp_servers_config_path names."
        )


class McpTool(Tool):
    def __init__(self, server: McpServer, name: str, description: str, parameters: dict[str, Any]) -> None:
        function = {"name": name, "description": description, "parameters": parameters}
        super().__init__({"type": "function", "function": function})
        self.server = server

    async def call(self, arguments: dict[str, Any], state: EpisodeState) -> ToolResult:
        try:
            result = await self.server.call(self.name, arguments)
        except EpisodeError:
            raise
        except Exception as error:
            if isinstance(error, MCPError) and error.code == INVALID_PARAMS:
                raise ToolError(error.message) from error
            raise EpisodeError(
                f"The MCP server {self.server.name} failed in {self.name}: {describe(error)}"
            ) from error
        texts = list(map(self._text, result.content))
        # The official Python server says no more of a crash, and adds its text to a deliberate error.
        if result.is_error and texts == [f"Error executing tool {self.name}"]:
            raise RuntimeError(f"it crashed in the MCP server {self.server.name}")
        response = "\n".join(texts) if texts else result.structured_content or ""
        return ToolResult(self.result_of(response, None).text, is_error=result.is_error)

    def _text(self, part: object) -> str:
        if isinstance(part, TextContent):
            return part.text
        if isinstance(part, EmbeddedResource) and isinstance(part.resource, TextResourceContents):
            return part.resource.text
        if isinstance(part, ResourceLink):
            return str(part.uri)
        raise UserError(
            f"The tool {self.name} of the MCP server {self.server.name} returned {type(part).__name__}, but "
            "a result can only be text. Leave the tool out of mcp.tool_selected_list."
        )
