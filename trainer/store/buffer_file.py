"""A checkpoint's `buffer.json`. The names in the file are those of format version 1."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from trainer.base.secrets import scrub, scrub_tree
from trainer.rollout.buffer import BufferState
from workers.records import Response

_STATE = TypeAdapter(BufferState)


def write_buffer(file: Path, state: BufferState, secrets: Sequence[str]) -> None:
    rollouts = []
    for rollout in state.rollouts:
        fields = asdict(replace(rollout, responses=[]))
        rollouts.append(fields := {"row": fields.pop("prompt_number"), **fields})
        fields["responses"] = list(map(_fields, rollout.responses))
        for score in filter(None, fields["scores"] or ()):
            score["parts"] = scrub_tree(score["parts"], secrets)
    stats = asdict(state.stats)
    for failure in stats["failures"]:
        failure["message"] = scrub(failure["message"], secrets)
        if not failure["not_applicable"]:
            del failure["not_applicable"]
    file.write_text(json.dumps({"draws": rollouts, "tally": stats}), encoding="utf-8")


def read_buffer(file: Path, max_response_length: int) -> BufferState:
    if not file.exists():
        return BufferState()
    saved = json.loads(file.read_bytes())
    for fields in saved["draws"]:
        fields["prompt_number"] = fields.pop("row")
        fields["responses"] = [_response(response, max_response_length) for response in fields["responses"]]
    return _STATE.validate_python({"rollouts": saved["draws"], "stats": saved["tally"]})


def _fields(response: Response) -> dict[str, Any]:
    # The format has no place for further turns.
    (turn,) = response.turns
    return {
        "token_ids": list(turn.token_ids),
        "logprobs": list(turn.logprobs),
        "loss_mask": [True] * len(turn.token_ids),
        "ended": response.ended,
        "policy_version": turn.policy_version,
    }


def _response(fields: dict[str, Any], max_length: int) -> Response:
    token_ids = fields["token_ids"]
    reason: Any = "stop" if fields["ended"] else "length" if len(token_ids) >= max_length else None
    return Response.of(token_ids, fields["logprobs"], reason, fields["policy_version"])
