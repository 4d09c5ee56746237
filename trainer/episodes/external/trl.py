"""TRL's `tools` and `environment_factory`, on the tool loop."""

import asyncio
import copy
import inspect
import json
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any

from data_prep.errors import DataError, excerpt
from data_prep.rows.messages import content_text
from data_prep.rows.tools import function_of
from reward.errors import describe
from reward.functions.returned import finite_number
from reward.functions.trl import ENVIRONMENT
from reward.records import DataRow
from trainer.base.errors import UserError
from trainer.episodes.agent import Agent, EpisodeError, EpisodeResult, Session
from trainer.episodes.tools.function import FunctionTool
from trainer.episodes.tools.loop import LoopSettings, run_tool_loop
from trainer.episodes.tools.threads import on_tools_loop
from trainer.episodes.tools.tool import EpisodeState, ToolResult

Factory = Callable[[], Any]
# An attribute goes into every dump and checkpoint of its episode.
_MAX_ATTRIBUTE_CHARACTERS = 20_000


class _Caller:
    """Calls plain functions one after another on one thread, as TRL does. SQLite, for one, needs that."""

    def __init__(self) -> None:
        self._calls = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()
        # A function that is stuck must not keep the process from ending.
        Thread(target=self._serve, args=[self._calls], name="environment", daemon=True).start()
        weakref.finalize(self, self._calls.put, None)

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        self._calls.put((call, future := Future[Any]()))
        return future

    async def __call__(self, function: Callable[..., Any], /, **keywords: Any) -> Any:
        if inspect.iscoroutinefunction(function):
            return await on_tools_loop(partial(function, **keywords))
        return await asyncio.wrap_future(self.submit(partial(function, **keywords)))

    @staticmethod
    def _serve(calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]) -> None:
        for call, future in iter(calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    # asyncio cannot pass on the others.
                    is_plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
                    future.set_exception(error if is_plain else RuntimeError(repr(error)))
            del call, future  # Waiting must not keep an environment alive.


class _Tool(FunctionTool):
    def __init__(self, function: Callable[..., Any], caller: _Caller) -> None:
        super().__init__(function)
        self._run = partial(caller, function)

    async def call(self, arguments: dict[str, Any], state: EpisodeState) -> ToolResult:
        returned = await self._run(**arguments)
        is_content = isinstance(returned, list) and returned and all(map(_is_part, returned))
        return self.result_of(_text(returned, self.name) if is_content else str(returned), None)


class _Instance:
    """An environment, if there is one, with its tools and its thread. It runs one episode at a time."""

    def __init__(self, environment: Any, tools: Sequence[Callable[..., Any]], call: _Caller) -> None:
        self.environment, self.call = environment, call
        names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
        if environment is not None and "reset" not in names:
            raise UserError(f"The environment {type(environment).__name__} needs a method reset.")
        self.gives_reward = "get_reward" in names
        names = [name for name in names if name not in ("reset", "get_reward") and not name.startswith("_")]
        self.tools = [_Tool(tool, call) for tool in (*tools, *map(partial(getattr, environment), names))]
        names = [tool.name for tool in self.tools]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise UserError(f"Several tools are named {' and '.join(repeated)}. Give each its own name.")


class TrlAgent(Agent):
    def __init__(
        self,
        tools: Sequence[Callable[..., Any]],
        factory: Factory | Mapping[str, Factory] | None,
        settings: LoopSettings,
        adds_reward: bool,
    ) -> None:
        """With `adds_reward`, the run has a reward of its own, and `get_reward` is added to that."""
        self._tools, self._settings, self._adds_reward = tools, settings, adds_reward
        self._factories: dict[str | None, Factory] = (
            dict(factory.items()) if isinstance(factory, Mapping) else {None: factory or type(None)}
        )
        # As in TRL, an environment is built once and reset often.
        self._idle = {name: [self._first(name)] for name in self._factories}
        self._schemas = {name: [tool.schema for tool in idle[0].tools] for name, idle in self._idle.items()}
        self.reads_columns = factory is not None
        self.gives_reward = all(idle[0].gives_reward for idle in self._idle.values())

    def prepare(self, row: DataRow) -> DataRow:
        if isinstance(row.prompt, str):
            raise UserError(
                f"{row.where}: a prompt with tools must be a list of messages, not plain text. Set "
                "data.text_as_user_message=true."
            )
        schemas = self._schemas[self._name_in(row)]
        offered = {function_of(schema)["name"] for schema in schemas}
        if unknown := {function_of(tool)["name"] for tool in row.tools or ()} - offered:
            raise UserError(
                f"{row.where}: its tools include {excerpt(min(unknown))}, which is neither among `tools` "
                "nor a method of its environment. Add it, or ignore the column with data.tools_key=null."
            )
        return replace(row, tools=schemas or None)

    async def run(self, session: Session, row: DataRow) -> EpisodeResult:
        if idle := self._idle[name := self._name_in(row)]:
            instance = idle.pop()
        else:
            call = _Caller()
            instance = _Instance(await call(self._factories[name]), self._tools, call)
        result = await self._play(instance, session, row)
        # One that failed or was cancelled is dropped, since a call may still be changing it.
        idle.append(instance)
        return result

    async def _play(self, instance: _Instance, session: Session, row: DataRow) -> EpisodeResult:
        assert not isinstance(row.prompt, str)
        environment, messages = instance.environment, copy.deepcopy(row.prompt)
        if environment is None:
            return await run_tool_loop(session, messages, instance.tools, self._settings)
        columns = row.columns | {"prompt": row.prompt}
        if None not in self._factories:
            del columns["environment"]
        if (observation := await instance.call(environment.reset, **columns)) is not None:
            messages[-1]["content"] = _text(messages[-1]["content"], "reset") + _text(observation, "reset")
        result = await run_tool_loop(session, messages, instance.tools, self._settings)
        if instance.gives_reward and (returned := await instance.call(environment.get_reward)) is not None:
            if (reward := finite_number(returned)) is None:
                raise EpisodeError(f"get_reward returned {excerpt(returned)}, and not a finite number.")
            parts = {type(environment).__name__: reward}
            result = replace(result, reward=reward, reward_parts=parts, reward_is_added=self._adds_reward)
        if not self._adds_reward:
            return result
        return replace(
            result, extra_fields={ENVIRONMENT: await instance.call(partial(_attributes, environment))}
        )

    def _first(self, name: str | None) -> _Instance:
        call = _Caller()
        try:
            environment = call.submit(self._factories[name]).result()
        except Exception as error:
            raise UserError(
                f"environment_factory could not build an environment: {describe(error)}."
            ) from error
        return _Instance(environment, self._tools, call)

    def _name_in(self, row: DataRow) -> str | None:
        if None in self._factories:
            return None
        if not isinstance(name := row.columns.get("environment"), str) or name not in self._factories:
            raise UserError(
                f"{row.where}: its column `environment` is {excerpt(name)}. It must be one of the names in "
                f"environment_factory: {', '.join(map(str, self._factories))}."
            )
        return name


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in ("text", "image")


def _text(content: Any, source: str) -> str:
    try:
        return content_text(content, source, "the result")
    except DataError as error:
        raise UserError(str(error)) from error


def _attributes(environment: Any) -> dict[str, Any]:
    """Copy the attributes and properties that JSON can hold. A reward runs in another process."""
    copied: dict[str, Any] = {}
    for name in dir(environment):
        # A property may raise in a state in which no reward reads it.
        with suppress(Exception):
            if not name.startswith("__"):
                text = json.dumps(getattr(environment, name), default=_as_list)
                copied |= {name: json.loads(text)} if len(text) <= _MAX_ATTRIBUTE_CHARACTERS else {}
    return copied


def _as_list(value: Any) -> Any:
    return sorted(value, key=repr) if isinstance(value, set | frozenset) else value.tolist()
