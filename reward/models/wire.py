"""What each kind of reward server is sent, and where its reply holds the scores."""

from collections.abc import Callable
from typing import Any, NamedTuple

from reward.errors import RewardError


class Wire(NamedTuple):
    route: str
    inputs_key: str
    fields: dict[str, Any]  # The rest of the request.
    # From the reply, its items; from an item, the score. Both may raise ValueError, LookupError or TypeError.
    items: Callable[[Any], Any]
    value: Callable[[Any], Any]

    def body(self, batch: list[Any]) -> dict[str, Any]:
        return self.fields | {self.inputs_key: batch}

    def read(self, reply: Any, count: int) -> list[float]:
        """The scores, finite or not. Raises ValueError, saying what is wrong, for any other reply."""
        try:
            items = self.items(reply)
            if not isinstance(items, list):
                raise TypeError
            if len(items) != count:
                raise ValueError(f"{len(items)} results for {count} inputs")
            if any(item.get("index", index) != index for index, item in enumerate(items)):
                raise ValueError("results that are out of order")
            values = list(map(self.value, items))
            if any(type(value) not in (int, float) for value in values):
                raise TypeError
            return list(map(float, values))
        except (AttributeError, LookupError, OverflowError, TypeError):
            raise ValueError("a reply without a number where this kind of server puts the score") from None


def classifier_wire(server_type: str, model: str | None, label: int | None, section: str) -> Wire:
    if server_type != "vllm":
        raise RewardError(
            f"{section}.remote.server_type={server_type} is for POLAR only. Serve a classifier with vLLM and "
            f"set it to vllm, or set {section}.reward_model.type=polar."
        )

    def logit(item: Any) -> Any:
        logits = item["probs"]
        if (label is None and len(logits) != 1) or not 0 <= (label or 0) < len(logits):
            raise ValueError(f"{len(logits)} labels, which does not fit {section}.reward_model.label={label}")
        return logits[label or 0]

    return Wire("/classify", "input", _naming(model) | {"use_activation": False}, _data, logit)


def polar_wire(server_type: str, model: str | None, model_path: str, section: str) -> Wire:
    if server_type == "lmdeploy":
        return Wire("/pooling", "input", _naming(model), _data, lambda item: item["data"])
    if server_type == "vllm":
        # The vLLM that POLAR was published for gave raw values. Newer ones squash them unless told not to.
        fields = _naming(model) | {"use_activation": False}
        return Wire("/pooling", "input", fields, _data, lambda item: _only(item["data"][-1]))
    if server_type == "sglang":
        fields = _naming((model or model_path).rstrip("/").rpartition("/")[2])
        return Wire("/classify", "text", fields, lambda reply: reply, lambda item: _only(item["embedding"]))
    raise RewardError(
        f"{section}.remote.server_type={server_type} is not a known server. Choose vllm, sglang or lmdeploy."
    )


def _naming(model: str | None) -> dict[str, Any]:
    return {"model": model} if model else {}


def _data(reply: Any) -> Any:
    return reply["data"]


def _only(values: Any) -> Any:
    # An embedding model answers on the same routes, and its first number is no score.
    if len(values) != 1:
        raise ValueError(f"{len(values)} values in place of one score")
    return values[0]
