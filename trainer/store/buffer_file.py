"""A checkpoint's `buffer.json`. The names in the file are those of format version 1, but for episodes."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from trainer.base.secrets import scrub, scrub_rows, scrub_state, scrub_tree
from trainer.rollout.buffer import BufferState
from trainer.rollout.episodes.records import Episode, PartialEpisode, Summary
from workers.records import Node, Response, Turn

_STATE = TypeAdapter(BufferState)


def write_buffer(file: Path, state: BufferState, secrets: Sequence[str]) -> None:
    rollouts = []
    for rollout in state.rollouts:
        fields = asdict(replace(rollout, responses=[]))
        rollouts.append(fields := {"row": fields.pop("prompt_number"), **fields})
        fields["responses"] = [
            _fields(_to_retry(r) if rollout.scores is None else r, secrets) for r in rollout.responses
        ]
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
    responses = [draw.pop("responses") for draw in saved["draws"]]
    for fields in saved["draws"]:
        fields["prompt_number"] = fields.pop("row")
    state = _STATE.validate_python({"rollouts": saved["draws"], "stats": saved["tally"]})
    for rollout, of_group in zip(state.rollouts, responses, strict=True):
        rollout.responses = [_response(response, max_response_length) for response in of_group]
    return state


def _to_retry(response: Response) -> Response:
    """A saved failure would stop every resumed run again, also once its cause is gone."""
    if isinstance(response, Episode) and response.summary.failure:
        return PartialEpisode.of_replies(response.replies)
    return response


def _fields(response: Response, secrets: Sequence[str]) -> dict[str, Any]:
    if isinstance(response, Episode):
        summary = scrub_rows(vars(response.summary), secrets)
        summary |= {name: scrub_tree(summary[name], secrets) for name in ("failure", "reward_parts")}
        summary["extra_info"] = scrub_state(summary["extra_info"])
        return {"nodes": _nodes(response), "ended": response.ended, "summary": summary}
    if isinstance(response, PartialEpisode):
        replies = response.replies.items()
        return {"replies": {key: _fields(r, ()) | {"finish_reason": r.finish_reason} for key, r in replies}}
    (turn,) = response.turns
    return {
        "token_ids": list(turn.token_ids),
        "logprobs": list(turn.logprobs),
        "loss_mask": [True] * len(turn.token_ids),
        "ended": response.ended,
        "policy_version": turn.policy_version,
    }


def _nodes(episode: Episode) -> list[dict[str, Any]]:
    """List its tree with parents first, and its turns in their order. A parent is an index in the list."""
    nodes, places = list[dict[str, Any]](), dict[int, int]()
    for turn in episode.turns:
        new: list[Node] = [turn]
        while (parent := new[-1].parent) and id(parent) not in places:
            new.append(parent)
        for node in reversed(new):
            places[id(node)] = len(nodes)
            fields: dict[str, Any] = {
                "token_ids": list(node.token_ids),
                "parent": places.get(id(node.parent)),
                "is_root": node.is_root,
            }
            if isinstance(node, Turn):
                fields |= {"logprobs": list(node.logprobs), "policy_version": node.policy_version}
            nodes.append(fields)
    return nodes


def _episode(fields: dict[str, Any]) -> Episode:
    nodes: list[Node] = []
    for node in fields["nodes"]:
        parent = None if node["parent"] is None else nodes[node["parent"]]
        nodes.append((Turn if "logprobs" in node else Node)(**node | {"parent": parent}))
    turns = [node for node in nodes if isinstance(node, Turn)]
    return Episode(turns, "stop" if fields["ended"] else "length", Summary(**fields["summary"]))


def _response(fields: dict[str, Any], max_length: int) -> Response:
    if "nodes" in fields:
        return _episode(fields)
    if "replies" in fields:
        replies = fields["replies"].items()
        return PartialEpisode.of_replies({int(key): _response(reply, max_length) for key, reply in replies})
    token_ids = fields["token_ids"]
    reason: Any = "stop" if fields["ended"] else "length" if len(token_ids) >= max_length else None
    # An episode's turn has a limit of its own, so it states its reason.
    return Response.of(
        token_ids, fields["logprobs"], fields.get("finish_reason", reason), fields["policy_version"]
    )
