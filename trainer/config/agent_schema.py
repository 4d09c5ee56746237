"""The keys that choose and set up the agents of a run, and their tools."""

from typing import Literal

from pydantic import FiniteFloat, PositiveFloat, PositiveInt

from trainer.config.fields import FreeForm, Section, Text

SINGLE_TURN = "single_turn_agent"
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


class FunctionKeys(Section):
    path: Text | None
    name: Text
    kwargs: FreeForm
    full_context_reward: FiniteFloat


class EnvironmentKeys(Section):
    path: Text | None


class VerifiersKeys(Section):
    id: Text | None
    args: FreeForm
    max_tasks: PositiveInt | None
    allow_hosted: bool
    allow_shell: bool


class AgentKeys(Section):
    default_agent_loop: Text
    timeout: PositiveFloat | None
    max_concurrency: PositiveInt | None
    function: FunctionKeys
    environment: EnvironmentKeys
    verifiers: VerifiersKeys

    @property
    def given(self) -> list[str]:
        """The agents that have a section of their own, and whose code is named there."""
        code = {
            "function": self.function.path,
            "environment": self.environment.path,
            "verifiers": self.verifiers.id,
        }
        return [name for name, value in code.items() if value]
