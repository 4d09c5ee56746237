"""A plain or async Python function as a tool."""

import inspect
from collections.abc import Callable
from typing import Any

from transformers.utils import get_json_schema

from cohort_rl.tools import OpenAIFunctionToolSchema
from data_prep.rows.tools import with_function
from trainer.base.errors import UserError
from trainer.episodes.tools.threads import call_user
from trainer.episodes.tools.tool import EpisodeState, Tool, ToolResult


class FunctionTool(Tool):
    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None = None,
        schema: OpenAIFunctionToolSchema | dict[str, Any] | None = None,
    ) -> None:
        try:
            if isinstance(schema, OpenAIFunctionToolSchema):
                schema = schema.model_dump(exclude_unset=True, exclude_none=True)
            schema = schema or get_json_schema(function)
            OpenAIFunctionToolSchema.model_validate(schema)
        except Exception as error:  # transformers' own errors have no common base.
            raise UserError(
                f"The tool {name or getattr(function, '__name__', function)} has no valid schema: {error}\n"
                "Give it type hints and a docstring that describes each argument under 'Args:', or a schema."
            ) from error
        super().__init__(with_function(schema, name=name) if name else schema)
        self._function = function
        parameters = inspect.signature(function).parameters.values()
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)

    async def call(self, arguments: dict[str, Any], state: EpisodeState) -> ToolResult:
        returned = await call_user(self._function, **arguments)
        # verl's form is (response, reward, metrics), of which the last two are optional.
        if isinstance(returned, tuple) and 1 <= len(returned) <= 3:
            reward = returned[1] if len(returned) > 1 else None
            return self.result_of(returned[0], 0.0 if reward is None else reward)
        return self.result_of(returned, 0.0)

    def mistake_in(self, arguments: dict[str, Any]) -> str | None:
        known = self.schema["function"].get("parameters", {}).get("properties", {})
        if not self._takes_any and (unknown := [name for name in arguments if name not in known]):
            return f"there is no parameter {unknown[0]!r}"
        return super().mistake_in(arguments)
