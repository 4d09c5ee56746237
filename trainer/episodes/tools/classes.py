"""An object of one of verl's tool classes as a tool."""

import asyncio
from copy import deepcopy
from typing import Any

from cohort_rl.tools import BaseTool
from data_prep.errors import excerpt
from reward.errors import describe
from trainer.episodes.agent import EpisodeError
from trainer.episodes.tools.threads import on_tools_loop
from trainer.episodes.tools.tool import EpisodeState, Tool, ToolResult


class ClassTool(Tool):
    def __init__(self, tool: BaseTool) -> None:
        super().__init__(tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True))
        self._tool = tool

    async def call(self, arguments: dict[str, Any], state: EpisodeState) -> ToolResult:
        response, reward, _ = await on_tools_loop(lambda: self._call(arguments, state))
        return self.result_of(response, reward)

    async def _call(self, arguments: dict[str, Any], state: EpisodeState) -> tuple[Any, ...]:
        create_kwargs = (state.tools_kwargs.get(self.name) or {}).get("create_kwargs") or {}
        try:
            instance_id, _ = await self._tool.create(create_kwargs=deepcopy(create_kwargs))
        except Exception as error:
            # It has not seen the policy's arguments, so they cannot be the cause.
            raise EpisodeError(f"The tool {self.name} failed in create: {describe(error)}") from error
        try:
            returned = await self._tool.execute(instance_id, arguments, agent_data=state)
        finally:
            await self._release(instance_id)
        if not (isinstance(returned, tuple) and len(returned) == 3):
            raise EpisodeError(
                f"The tool {self.name} returned {excerpt(returned)}, not (ToolResponse, reward, metrics)."
            )
        return returned

    async def _release(self, instance_id: str) -> None:
        release = asyncio.ensure_future(self._tool.release(instance_id))
        try:
            await asyncio.shield(release)
        except asyncio.CancelledError:
            await release
            raise
        except Exception as error:
            raise EpisodeError(f"The tool {self.name} failed in release: {describe(error)}") from error
