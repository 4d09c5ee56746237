"""What a tool is to the loop, whatever implements it."""

import json
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from referencing import Registry

from cohort_rl.tools import ToolResponse
from data_prep.errors import excerpt
from data_prep.rows.messages import Message
from trainer.base.errors import UserError
from trainer.episodes.agent import EpisodeError


@dataclass
class EpisodeState:
    """What one episode's calls share. A tool class gets it as `agent_data`, with verl's names."""

    request_id: str = ""
    messages: list[Message] = field(default_factory=list)
    # By tool, from the row.
    tools_kwargs: dict[str, Any] = field(default_factory=dict)
    # The tools' own. The reward function gets them in `extra_info`.
    extra_fields: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ToolResult:
    text: str
    # None adds nothing to the episode's tool rewards.
    reward: float | None = 0.0
    # Whether the text tells the policy of a mistake.
    is_error: bool = False


class Tool(ABC):
    def __init__(self, schema: dict[str, Any]) -> None:
        """`schema` is in OpenAI's form, as the chat template gets it."""
        self.schema, self.name = schema, str(schema["function"]["name"])
        parameters = schema["function"].get("parameters") or {}
        try:
            Draft202012Validator.check_schema(parameters)
        except SchemaError as error:
            raise UserError(
                f"The parameters of the tool {self.name} are no JSON Schema: at {error.json_path}, "
                f"{error.message}. Correct its schema."
            ) from error
        # With an empty registry, a reference to another document is never fetched.
        self._validator = Draft202012Validator(parameters, registry=Registry())

    @abstractmethod
    async def call(self, arguments: dict[str, Any], state: EpisodeState) -> ToolResult:
        """Run one call, without blocking the event loop. It is cancelled at its time limit."""

    def mistake_in(self, arguments: dict[str, Any]) -> str | None:
        """Say how the arguments depart from the schema, if they do."""
        if (error := best_match(self._validator.iter_errors(arguments))) is None:
            return None
        return f"{'.'.join(map(str, error.path))}: {error.message}" if error.path else error.message

    def result_of(self, response: Any, reward: Any) -> ToolResult:
        """Check and convert what a user's code returned."""
        if reward is not None and not (isinstance(reward, Real) and math.isfinite(reward)):
            raise EpisodeError(f"The tool {self.name} returned the reward {excerpt(reward)}, not a number.")
        if isinstance(response, ToolResponse):
            if response.image or response.video:
                raise UserError(f"The tool {self.name} returned an image or a video. Return only text.")
            response = response.text or ""
        elif isinstance(response, dict):
            response = json.dumps(response, ensure_ascii=False, default=str)
        # Half a character, as in an undecodable file name, could be neither tokenised nor saved.
        text = str(response).encode(errors="replace").decode()
        return ToolResult(text, None if reward is None else float(reward))
