"""What each kind of reward server is sent, and where its reply holds the scores."""

from collections.abc import Callable
from typing import Any, NamedTuple

from reward.errors import RewardError
from reward.remote.server import Remote

# vLLM now applies an activation unless told not to. The version that POLAR was published for did not.
_RAW_OUTPUT = {"use_activation": False}


class Wire(NamedTuple):
    """One server's request and reply formats."""

    route: str
    inputs_key: str
    fields: dict[str, Any]  # The rest of the request.
    # From the reply, its items; from an item, the score. Both may raise ValueError, LookupError or TypeError.
    items: Callable[[Any], Any]
    value: Callable[[Any], Any]

    def body(self, batch: list[Any]) -> dict[str, Any]:
        return self.fields | {self.inputs_key: batch}

    def read(self, reply: Any, count: int) -> list[float]:
        """Return the reply's `count` scores, finite or not. Raises ValueError for any other reply."""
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


def classifier_wire(remote: Remote, label: int | None, section: str) -> Wire:
    if remote.server_type != "vllm":
        raise RewardError(
            f"{section}.remote.server_type={remote.server_type} is for POLAR only. Serve a classifier with "
            f"vLLM and set it to vllm, or set {section}.reward_model.type=polar."
        )

    def logit(item: Any) -> Any:
        logits = item["probs"]
        if (label is None and len(logits) != 1) or not 0 <= (label or 0) < len(logits):
            raise ValueError(f"{len(logits)} labels, which does not fit {section}.reward_model.label={label}")
        return logits[label or 0]

    return Wire("/classify", "input", _model_field(remote.model) | _RAW_OUTPUT, _data, logit)


def polar_wire(remote: Remote, model_path: str) -> Wire:
    fields = _model_field(remote.model)
    if remote.server_type == "lmdeploy":
        return Wire("/pooling", "input", fields, _data, lambda item: item["data"])
    if remote.server_type == "vllm":
        return Wire("/pooling", "input", fields | _RAW_OUTPUT, _data, lambda item: _only(item["data"][-1]))
    # SGLang knows the model by the last part of its path.
    fields = _model_field((remote.model or model_path).rstrip("/").rpartition("/")[2])
    return Wire("/classify", "text", fields, lambda reply: reply, lambda item: _only(item["embedding"]))


def _model_field(model: str | None) -> dict[str, Any]:
    return {"model": model} if model else {}


def _data(reply: Any) -> Any:
    return reply["data"]


def _only(values: Any) -> Any:
    # An embedding model answers on the same routes, and its first number is no score.
    if len(values) != 1:
        raise ValueError(f"{len(values)} values in place of one score")
    return values[0]
