"""What a tool file imports. The names and signatures are verl's. See docs/agents.md."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar
from uuid import uuid4

from pydantic import BaseModel, ConfigDict

__all__ = [
    "BaseTool",
    "OpenAIFunctionParametersSchema",
    "OpenAIFunctionPropertySchema",
    "OpenAIFunctionSchema",
    "OpenAIFunctionToolSchema",
    "ToolError",
    "ToolResponse",
    "function_tool",
    "rollout_trace_op",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])


class ToolError(Exception):
    """Raise it for the model's own mistake. The model reads the message, and the episode goes on."""


class _Schema(BaseModel):
    # Keeps `items`, nested properties and the rest of JSON Schema.
    model_config = ConfigDict(extra="allow")


class OpenAIFunctionPropertySchema(_Schema):
    type: str | list[str] | None = None
    description: str | None = None
    enum: list[Any] | None = None


class OpenAIFunctionParametersSchema(_Schema):
    type: str = "object"
    properties: dict[str, OpenAIFunctionPropertySchema] = {}
    required: list[str] = []


class OpenAIFunctionSchema(_Schema):
    name: str
    description: str = ""
    parameters: OpenAIFunctionParametersSchema = OpenAIFunctionParametersSchema()
    strict: bool = False


class OpenAIFunctionToolSchema(_Schema):
    type: str
    function: OpenAIFunctionSchema


class ToolResponse(BaseModel):
    """A call's result. The model reads its text. One with an image or a video is refused."""

    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None

    def is_empty(self) -> bool:
        return not (self.text or self.image or self.video)

    def is_text_only(self) -> bool:
        return bool(self.text) and not (self.image or self.video)


class BaseTool:
    """One object serves all episodes. Each call awaits `create`, `execute` and `release`, in that order."""

    def __init__(self, config: dict[str, Any], tool_schema: OpenAIFunctionToolSchema | None) -> None:
        self.config = config
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> OpenAIFunctionToolSchema:
        """Override it in a tool whose entry has no `tool_schema`."""
        if not hasattr(self, "tool_schema"):
            raise ValueError("its entry has no tool_schema, and it does not define get_openai_tool_schema")
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **kwargs: Any) -> tuple[str, ToolResponse]:
        """Return an id for the call. `kwargs["create_kwargs"]` comes from the row's `tools_kwargs`."""
        return instance_id or str(uuid4()), ToolResponse()

    async def execute(
        self, instance_id: str, parameters: dict[str, Any], **kwargs: Any
    ) -> tuple[ToolResponse, float | None, dict[str, Any]]:
        """Return the result, a tool reward, and metrics, which are not read.

        `kwargs["agent_data"].extra_fields` lasts through the episode, and reaches the reward function.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define execute")

    async def release(self, instance_id: str, **kwargs: Any) -> None:
        """Free what `create` took. It also runs after an exception, a time limit or a cancellation."""


class MarkedFunction(NamedTuple):
    function: Callable[..., Any]
    name: str | None
    schema: OpenAIFunctionToolSchema | dict[str, Any] | None


# All that this process has marked, in order. Loading a file reads the file's own from it.
marked_functions: list[MarkedFunction] = []


def function_tool(
    name: str | Callable[..., Any] | None = None,
    *,
    schema: OpenAIFunctionToolSchema | dict[str, Any] | None = None,
) -> Any:
    """Mark a plain or async function as a tool: `@function_tool`, or `@function_tool("name", schema=...)`.

    Without a schema, the function needs type hints and a Google-style docstring. It returns text, a
    dictionary, a `ToolResponse`, or a tuple of one of those and a tool reward.
    """

    def mark(function: _Function) -> _Function:
        marked_functions.append(MarkedFunction(function, None if callable(name) else name, schema))
        return function

    return mark(name) if callable(name) else mark


def rollout_trace_op(function: _Function) -> _Function:
    """Return the method as it is. verl's tools are traced through this; Cohort's dumps hold every call."""
    return function
