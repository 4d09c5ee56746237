"""The tool of the task that `cohort prep directory` generates. Each row brings its own directory."""

import json
from typing import Any

from cohort_rl.tools import BaseTool, OpenAIFunctionToolSchema, ToolError, ToolResponse


class LookUp(BaseTool):
    def __init__(self, config: dict[str, Any], tool_schema: OpenAIFunctionToolSchema) -> None:
        super().__init__(config, tool_schema)
        self._people: dict[str, list[dict[str, Any]]] = {}

    async def create(self, instance_id: str | None = None, **kwargs: Any) -> tuple[str, ToolResponse]:
        instance_id, response = await super().create(instance_id)
        self._people[instance_id] = kwargs["create_kwargs"]["people"]
        return instance_id, response

    async def execute(
        self, instance_id: str, parameters: dict[str, Any], **kwargs: Any
    ) -> tuple[ToolResponse, float, dict[str, Any]]:
        for person in self._people[instance_id]:
            if person["name"].lower() == parameters["name"].lower():
                record = {field: person[field] for field in ("manager", "phone")}
                return ToolResponse(text=json.dumps(record)), 0.0, {}
        raise ToolError(f"nobody is called {parameters['name']}")

    async def release(self, instance_id: str, **kwargs: Any) -> None:
        del self._people[instance_id]
