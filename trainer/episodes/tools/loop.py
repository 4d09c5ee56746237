"""verl's `tool_agent`: the policy writes, its calls run, and it reads their results, until it calls none."""

import asyncio
import json
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal

from cohort_rl.tools import ToolError
from data_prep.errors import DataError, excerpt
from data_prep.rows.fields import structure
from data_prep.rows.messages import Message
from data_prep.rows.tools import function_of
from reward.errors import describe
from reward.records import DataRow
from trainer.base.errors import UserError
from trainer.config.keys import ROLLOUT
from trainer.episodes.agent import Agent, ContextFull, Ending, EpisodeError, EpisodeResult, Session
from trainer.episodes.tools.threads import wait_for_cancelled
from trainer.episodes.tools.tool import EpisodeState, Tool, ToolResult

_KEYS = f"{ROLLOUT}.multi_turn"
_RELEASE_SECONDS = 5


@dataclass(frozen=True)
class LoopSettings:
    """None sets no limit."""

    max_assistant_turns: int | None = None
    # Rounds of results.
    max_user_turns: int | None = None
    # A turn's further calls do not run.
    max_parallel_calls: int | None = None
    max_result_characters: int | None = None
    # The part of a long result that is removed.
    truncate_side: Literal["left", "middle", "right"] = "middle"
    # Seconds for one call.
    timeout: float | None = None
    # Whether a tool's exception on valid arguments fails the episode, or is shown to the policy.
    on_exception: Literal["fail", "show"] = "fail"


class ToolAgent(Agent):
    def __init__(
        self,
        tools: Sequence[Tool],
        settings: LoopSettings,
        servers: Sequence[AbstractAsyncContextManager[Any]] = (),
    ) -> None:
        """`servers` are the connections that the tools need, and are open from `start` to `close`."""
        names = [tool.name for tool in tools]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise UserError(f"Several tools are named {' and '.join(repeated)}. Give each its own name.")
        self._tools, self._settings, self._servers = dict(zip(names, tools, strict=True)), settings, servers
        self._open = AsyncExitStack()

    def prepare(self, row: DataRow) -> DataRow:
        if isinstance(row.prompt, str):
            raise UserError(f"{row.where}: a prompt with tools must be a list of messages, not plain text.")
        self._refuse_unknown(row, "its tools", [function_of(tool)["name"] for tool in row.tools or ()])
        self._tools_kwargs(row)
        return replace(row, tools=[tool.schema for tool in self._selected(row)])

    async def start(self) -> None:
        for server in self._servers:
            await self._open.enter_async_context(server)

    async def close(self) -> None:
        await wait_for_cancelled(_RELEASE_SECONDS)
        await self._open.aclose()

    async def run(self, session: Session, row: DataRow) -> EpisodeResult:
        assert not isinstance(row.prompt, str)
        state = EpisodeState(session.id, tools_kwargs=self._tools_kwargs(row))
        return await run_tool_loop(session, row.prompt, self._selected(row), self._settings, state)

    def _selected(self, row: DataRow) -> list[Tool]:
        names = _field(row, "tool_selection", list) or list(self._tools)
        self._refuse_unknown(row, "extra_info.tool_selection", names)
        return [self._tools[name] for name in dict.fromkeys(names)]

    def _tools_kwargs(self, row: DataRow) -> dict[str, Any]:
        # Parquet gives every row the keys of all rows, with null for those that it lacks.
        given = {name: value for name, value in _field(row, "tools_kwargs", dict).items() if value}
        self._refuse_unknown(row, "extra_info.tools_kwargs", list(given))
        for name, value in given.items():
            if not (isinstance(value, dict) and isinstance(value.get("create_kwargs") or {}, dict)):
                raise UserError(
                    f"{row.where}: extra_info.tools_kwargs.{name} is {excerpt(value)}. It must be like "
                    '{"create_kwargs": {...}}.'
                )
        return given

    def _refuse_unknown(self, row: DataRow, field: str, names: Sequence[Any]) -> None:
        if unknown := [name for name in names if not (isinstance(name, str) and name in self._tools)]:
            raise UserError(
                f"{row.where}: {excerpt(unknown[0])} in {field} is none of the run's tools "
                f"({', '.join(self._tools)}). Correct the row, or add the tool to {_KEYS}.tool_config_path."
            )


def _field(row: DataRow, name: str, kind: type) -> Any:
    try:
        value = structure(row.extra_info.get(name) or kind(), row.where, f"extra_info.{name}")
    except DataError as error:
        raise UserError(str(error)) from error
    if not isinstance(value, kind):
        wanted = "a list of tools' names" if kind is list else "an object with an entry for each tool"
        raise UserError(f"{row.where}: extra_info.{name} is {excerpt(value)}. It must be {wanted}.")
    return value


async def run_tool_loop(
    session: Session,
    messages: Sequence[Message],
    tools: Sequence[Tool],
    settings: LoopSettings,
    state: EpisodeState | None = None,
) -> EpisodeResult:
    """Run one episode. Raises `EpisodeError` if a tool is broken."""
    state = state or EpisodeState(session.id)
    state.messages = history = list(messages)
    by_name, schemas = {tool.name: tool for tool in tools}, [tool.schema for tool in tools]
    results: list[ToolResult] = []
    ending: Ending | None = None
    turns, seconds, read = 0, 0.0, len(history)
    while True:
        try:
            reply = await session.chat(history, schemas)
        except ContextFull:
            # The policy never read the last results.
            ending, history = "length", history[:read]
            break
        history.append(reply.message)
        turns, read = turns + 1, len(history)
        calls = reply.message.get("tool_calls", [])[: settings.max_parallel_calls]
        if not calls or reply.finish_reason == "length":
            break
        if turns == settings.max_assistant_turns or turns - 1 == settings.max_user_turns:
            ending = "turn_limit"
            break
        started = time.monotonic()
        latest = await _run_calls(calls, by_name, settings, state)
        seconds += time.monotonic() - started
        results += latest
        history += [
            {
                "role": "tool",
                "tool_call_id": call["id"],
                "name": call["function"]["name"],
                "content": one.text,
            }
            for call, one in zip(calls, latest, strict=True)
        ]
    return EpisodeResult(
        tool_rewards=[result.reward for result in results if result.reward is not None],
        extra_fields=state.extra_fields,
        ending=ending,
        messages=history,
        tool_calls=len(results),
        tool_errors=sum(result.is_error for result in results),
        tool_seconds=seconds,
    )


async def _run_calls(
    calls: list[dict[str, Any]], tools: Mapping[str, Tool], settings: LoopSettings, state: EpisodeState
) -> list[ToolResult]:
    tasks = [asyncio.create_task(_run_call(call["function"], tools, settings, state)) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def _run_call(
    call: dict[str, str], tools: Mapping[str, Tool], settings: LoopSettings, state: EpisodeState
) -> ToolResult:
    if (tool := tools.get(call["name"])) is None:
        return _error(f"there is no tool {excerpt(call['name'])}. The tools are: {', '.join(tools)}.")
    try:
        async with asyncio.timeout(settings.timeout) as limit:
            result = await tool.call(json.loads(call["arguments"]), state)
    except (EpisodeError, UserError):
        raise
    except Exception as error:
        if limit.expired():
            raise EpisodeError(
                f"The tool {tool.name} gave no result in {settings.timeout:g} s, for the arguments "
                f"{excerpt(call['arguments'])}. If it needs longer, raise {_KEYS}.tool_timeout."
            ) from None
        result = _after_exception(error, tool, json.loads(call["arguments"]), settings)
    return replace(result, text=truncate(result.text, settings.max_result_characters, settings.truncate_side))


def _after_exception(
    error: Exception, tool: Tool, arguments: dict[str, Any], settings: LoopSettings
) -> ToolResult:
    """Decide whose fault it is. The schema is read only now, since many tools accept more than it says."""
    if isinstance(error, ToolError):
        return _error(str(error))
    if mistake := tool.mistake_in(arguments):
        return _error(f"bad arguments for {tool.name}: {mistake}")
    if settings.on_exception == "show":
        return _error(describe(error))
    frame = traceback.extract_tb(error.__traceback__)[-1]
    raise EpisodeError(
        f"The tool {tool.name} raised {describe(error)} ({frame.filename}, line {frame.lineno}), for the "
        f"arguments {excerpt(arguments)}. If that is the model's mistake, raise cohort_rl.tools.ToolError, "
        f"or set {_KEYS}.on_tool_exception=show."
    ) from error


def _error(text: str) -> ToolResult:
    return ToolResult(f"Error: {text}", is_error=True)


def truncate(text: str, limit: int | None, side: str) -> str:
    """Keep `limit` characters, and put verl's marker where the rest was."""
    if limit is None or len(text) <= limit:
        return text
    if side == "left":
        return f"(truncated)...{text[len(text) - limit :]}"
    if side == "right":
        return f"{text[:limit]}...(truncated)"
    return f"{text[: limit // 2]}...(truncated)...{text[len(text) - limit // 2 :]}"
