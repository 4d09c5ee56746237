"""An episode as plain sequences of tokens: what the policy read, and which of it it generated."""

from collections.abc import Sequence
from typing import NamedTuple

from workers.records import Node, Response


class Sequences(NamedTuple):
    """Turns that continue each other lie in one sequence. A turn after rewritten history starts another."""

    # Each with the prompt, unless it begins at a root node.
    token_ids: list[list[int]]
    # For each of the response's turns, in order: the index of its sequence, and its place there.
    turns: list[tuple[int, range]]

    @classmethod
    def of(cls, prompt_ids: Sequence[int], response: Response) -> "Sequences":
        sequences = cls([], [])
        # By identity, the turns that a sequence ends with so far.
        ends: dict[int, int] = {}
        for turn in response.turns:
            nodes: list[Node] = [turn]
            while (parent := nodes[-1].parent) and id(parent) not in ends:
                nodes.append(parent)
            if parent:
                index = ends.pop(id(parent))
            else:
                index = len(sequences.token_ids)
                sequences.token_ids.append([] if nodes[-1].is_root else list(prompt_ids))
            token_ids, ends[id(turn)] = sequences.token_ids[index], index
            for node in reversed(nodes):
                token_ids.extend(node.token_ids)
            if (start := len(token_ids) - len(turn.token_ids)) == 0:
                raise ValueError("A turn needs a token before it")
            sequences.turns.append((index, range(start, len(token_ids))))
        return sequences

    def loss_masks(self) -> list[list[int]]:
        """For each sequence, 1 on the tokens that were generated in it, and 0 on their context."""
        masks = [[0] * len(token_ids) for token_ids in self.token_ids]
        for index, span in self.turns:
            masks[index][span.start : span.stop] = [1] * len(span)
        return masks


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    """How many tokens two sequences begin with alike."""
    low, high = 0, min(len(one), len(other))
    # Slices compare many times faster than a loop over the tokens.
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low


def distinct_tokens(sequences: Sequence[list[int]]) -> int:
    """Count the tokens of the sequences' prefix tree."""
    ordered = sorted(sequences)
    return sum(map(len, ordered)) - sum(map(shared_length, ordered, ordered[1:]))
