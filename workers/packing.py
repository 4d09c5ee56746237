"""Split groups into micro-batches, and lay each out as one unpadded row of tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from workers.records import Batch, Group, Image, Node, Response


@dataclass(frozen=True)
class TokenBudget:
    """The most that a micro-batch may hold. It counts input tokens, so a shared prompt counts once."""

    tokens: int | None = None
    sequences: int | None = None

    def over(self, ranks: int) -> "TokenBudget":
        """Return the budget of so many ranks that split a micro-batch's tokens between them."""
        return TokenBudget(self.tokens and self.tokens * ranks, self.sequences)

    def holds(self, tokens: int, sequences: int) -> bool:
        return (self.tokens is None or tokens <= self.tokens) and (
            self.sequences is None or sequences <= self.sequences
        )


class Branch(NamedTuple):
    """A path from the prompt to a leaf of the tree."""

    token_ids: list[int]
    # The places of the generated tokens that this branch predicts.
    generated: list[int]


def branches(response: Response) -> list[Branch]:
    """Join turns that continue each other. A turn after rewritten history starts a further branch."""
    paths: list[Branch] = []
    previous = None
    for turn in response.turns:
        node: Node | None = turn
        token_ids: list[int] = []
        while node and node is not previous:
            token_ids, node = node.token_ids + token_ids, node.parent
        if not node:
            paths.append(Branch([], []))
        paths[-1].token_ids.extend(token_ids)
        end, previous = len(paths[-1].token_ids), turn
        paths[-1].generated.extend(range(end - len(turn.token_ids), end))
    return paths


class GroupShape(NamedTuple):
    """A group's numbers of tokens. A response's last predicts nothing, so it is not an input."""

    prompt: int
    responses: Sequence[int]

    @classmethod
    def of(cls, group: Group) -> "GroupShape":
        inputs = (sum(len(path.token_ids) - 1 for path in branches(response)) for response in group.responses)
        return cls(len(group.prompt_ids), [count + 1 for count in inputs])


@dataclass
class MicroBatch:
    # Each piece is a group's index and the indices of those of its responses that are in this micro-batch.
    pieces: list[tuple[int, list[int]]] = field(default_factory=list)
    tokens: int = 0
    sequences: int = 0

    def rows_in(self, batch: Batch) -> list[int]:
        """Return its responses' indices among all of the batch's."""
        return [batch.rows[group][response] for group, responses in self.pieces for response in responses]


def _pieces(index: int, shape: GroupShape, budget: TokenBudget) -> Iterator[MicroBatch]:
    """Cut a group to fit the budget, as little as possible: every piece computes the prompt again."""
    responses: list[int] = []
    tokens = shape.prompt
    for response, length in enumerate(shape.responses):
        inputs = max(length - 1, 0)
        if responses and not budget.holds(tokens + inputs, len(responses) + 1):
            yield MicroBatch([(index, responses)], tokens, len(responses))
            responses, tokens = [], shape.prompt
        responses.append(response)
        tokens += inputs
    if responses:
        yield MicroBatch([(index, responses)], tokens, len(responses))


def plan_micro_batches(shapes: dict[int, GroupShape], budget: TokenBudget) -> list[MicroBatch]:
    """First fit, largest first. A sequence that is over the budget by itself gets a micro-batch alone."""
    pieces = [piece for index, shape in shapes.items() for piece in _pieces(index, shape, budget)]
    batches: list[MicroBatch] = []
    for piece in sorted(pieces, key=lambda piece: -piece.tokens):
        for batch in batches:
            if budget.holds(batch.tokens + piece.tokens, batch.sequences + piece.sequences):
                batch.pieces += piece.pieces
                batch.tokens += piece.tokens
                batch.sequences += piece.sequences
                break
        else:
            batches.append(piece)
    return batches


@dataclass(frozen=True)
class Segment:
    """A run of tokens in a pack, which attends causally to itself and wholly to `prefix` before it."""

    tokens: range
    prefix: range = range(0)


@dataclass
class Pack:
    """The input of one forward pass: `[prompt, response 1, ..., response n]` for each group in turn.

    Every response continues the prompt's positions and attends to it, as if it alone followed it.
    The prompt [1, 2] with the responses [3, 4, 5] and [6, 7] becomes:

        token_ids   1 2 3 4 6      targets     3 4 5 6 7
        positions   0 1 2 3 2      predictors  1 2 3 1 4
    """

    token_ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    # For every generated token in order: its id, and the index of the input token that predicts it.
    targets: list[int] = field(default_factory=list)
    predictors: list[int] = field(default_factory=list)
    # By where their prompt lies.
    images: dict[range, Sequence[Image]] = field(default_factory=dict)

    @classmethod
    def of(cls, groups: Sequence[Group], micro_batch: MicroBatch) -> "Pack":
        pack = cls()
        for index, responses in micro_batch.pieces:
            group = groups[index]
            pack.add(group.prompt_ids, [group.responses[i] for i in responses], group.images)
        if not micro_batch.pieces:
            # An idle rank still needs an input. Two tokens, as a compiled layer would recompile for one.
            pack.add([0, 0], [Response.of([0])])
        return pack

    def add(
        self, prompt_ids: Sequence[int], responses: Sequence[Response] = (), images: Sequence[Image] = ()
    ) -> range:
        """Append a group, and return where its prompt lies."""
        prompt = self.append(prompt_ids, range(0))
        if images:
            self.images[prompt] = images
        for token_ids, generated in (path for response in responses for path in branches(response)):
            predictors = [prompt[-1], *self.append(token_ids[:-1], prompt)]
            self.targets += (token_ids[place] for place in generated)
            self.predictors += (predictors[place] for place in generated)
        return prompt

    def append(self, token_ids: Sequence[int], prefix: range) -> range:
        """Append input tokens that follow `prefix`, and return where they lie."""
        tokens = range(len(self.token_ids), len(self.token_ids) + len(token_ids))
        self.token_ids += token_ids
        self.positions += range(len(prefix), len(prefix) + len(token_ids))
        if tokens:
            self.segments.append(Segment(tokens, prefix))
        return tokens
