"""verl's keys for tools."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from trainer.config.fields import Section, Text

TOOL_AGENT = "tool_agent"


class MultiTurn(Section):
    enable: bool
    tool_config_path: Text | None
    function_tool_path: Text | None
    format: Literal["hermes", "qwen3_coder", "glm", "gpt-oss"]
    max_assistant_turns: PositiveInt | None
    max_user_turns: PositiveInt | None
    max_parallel_calls: PositiveInt | None
    max_tool_response_length: PositiveInt | None
    tool_response_truncate_side: Literal["left", "middle", "right"]
    tool_timeout: PositiveFloat | None
    on_tool_exception: Literal["fail", "show"]
