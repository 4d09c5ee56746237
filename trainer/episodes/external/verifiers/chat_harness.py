"""verifiers' plain chat loop, with a task's own tools and no shell, run in this process.

Its `null` harness downloads an installer, and then starts a Python process for each turn of a simulated user.
"""

from argparse import Namespace
from contextlib import AsyncExitStack
from contextvars import ContextVar
from functools import cache
from types import ModuleType
from typing import Any

import httpx
from openai import AsyncOpenAI
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.null import NullHarness
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
from verifiers.v1.runtimes import ProgramResult

from trainer.episodes.external.verifiers.agent import note_tool_exception

__all__ = ["ChatHarness"]

# Loading the certificates takes longer than a small model's turn.
_ssl_context = cache(httpx.create_ssl_context)
# The loop's modules import none of each other's names, and work only as the one program that they form.
_program = ModuleType(__name__)
exec(compile(CHAT_PROGRAM_SOURCE, "verifiers' chat program", "exec"), vars(_program))
_call_mcp, _schemas = _program.call_mcp, ContextVar[dict[str, dict[str, Any]]]("schemas")


async def _call_tool(servers: Any, dispatch: Any, name: str, arguments: dict[str, Any]) -> Any:
    content = await _call_mcp(servers, dispatch, name, arguments)
    # This is how a task's server reports an exception.
    if isinstance(content, str) and content.startswith(prefix := f"Error executing tool {dispatch[name][1]}"):
        cause = content.removeprefix(prefix).lstrip(": ")
        note_tool_exception(name, _schemas.get()[name], arguments, f"an exception ({cause})")
    return content


vars(_program)["call_mcp"] = _call_tool


class ChatHarness(NullHarness):
    async def setup(self, runtime: Any) -> None:
        """There is nothing to install."""

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
        tool_interception_url: str | None = None,
    ) -> Any:
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        messages += (
            [{"role": "user", "content": prompt}]
            if isinstance(prompt, str)
            else map(message_to_wire, prompt or ())
        )
        urls = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
        options = Namespace(
            tool_interception_url=tool_interception_url, api_key=secret, bash=False, edit=False, search=False
        )
        async with AsyncExitStack() as stack:
            http = httpx.AsyncClient(timeout=None, verify=_ssl_context(), trust_env=False)
            await stack.enter_async_context(http)
            client = AsyncOpenAI(base_url=endpoint, api_key=secret, http_client=http, timeout=None)
            tools, dispatch, servers = await _program.connect_mcp({"mcpServers": urls}, stack)
            _schemas.set({tool["function"]["name"]: tool["function"]["parameters"] for tool in tools})
            compactor = _program.Compactor(client, ctx.model, tools, enabled=False, threshold=None)
            try:
                await _program.run_chat_loop(options, compactor, messages, dispatch, servers, http)
            except (Exception, SystemExit) as error:
                # verifiers decides whether that is a fault: it also refuses a turn in order to stop.
                return ProgramResult(exit_code=1, stdout="", stderr=repr(error))
        return ProgramResult(exit_code=0, stdout="", stderr="")
