"""Split groups into micro-batches, and lay each out as one unpadded row of tokens."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

from workers.records import Batch, Group, Image, Node, Response


@dataclass(frozen=True)
class TokenBudget:
    """The most that a micro-batch may hold. It counts input tokens, so a shared prompt counts once."""

    tokens: int | None = None
    sequences: int | None = None
    # verl's micro-batch size: the tokens of so many sequences that each have a copy of their prompt.
    # `for_groups` turns it into `tokens`.
    unshared_sequences: int | None = None

    def over(self, ranks: int) -> "TokenBudget":
        """Return the budget of so many ranks that split a micro-batch's tokens between them."""
        return replace(self, tokens=self.tokens and self.tokens * ranks)

    def for_groups(self, shapes: Iterable["GroupShape"]) -> "TokenBudget":
        """Return the budget in tokens: those of the largest micro-batch that verl makes of these groups.

        The length limits would allow more, but a script's size was tuned on its real lengths.
        """
        if not (size := self.unshared_sequences):
            return self
        lengths = [prompt + max(length - 1, 0) for prompt, responses in shapes for length in responses]
        sums = (sum(lengths[first : first + size]) for first in range(0, len(lengths), size))
        return TokenBudget(max(sums, default=1), self.sequences)

    def holds(self, tokens: int, sequences: int) -> bool:
        return (self.tokens is None or tokens <= self.tokens) and (
            self.sequences is None or sequences <= self.sequences
        )


def _branches(response: Response) -> list[list[tuple[Node, bool]]]:
    """Return the paths from the prompt to a response's leaves, and for each node whether it is a target.

    Turns that continue each other lie on one path. A turn after rewritten history starts another.
    """
    paths: list[list[tuple[Node, bool]]] = []
    previous = None
    for turn in response.turns:
        nodes: list[tuple[Node, bool]] = [(turn, True)]
        node = turn.parent
        while node and node is not previous:
            nodes, node = [(node, False), *nodes], node.parent
        if not node:
            paths.append([])
        paths[-1] += nodes
        previous = turn
    return paths


class GroupShape(NamedTuple):
    """A group's numbers of tokens. A response's last predicts nothing, so it is not an input."""

    prompt: int
    responses: Sequence[int]

    @classmethod
    def of(cls, group: Group) -> "GroupShape":
        lengths = [
            1 + sum(sum(len(node.token_ids) for node, _ in path) - 1 for path in _branches(response))
            for response in group.responses
        ]
        return cls(len(group.prompt_ids), lengths)


@dataclass
class MicroBatch:
    # Each piece is a group's index and the indices of those of its responses that are in this micro-batch.
    pieces: list[tuple[int, list[int]]] = field(default_factory=list)
    tokens: int = 0
    sequences: int = 0

    def rows_in(self, batch: Batch) -> list[int]:
        """Return its responses' indices among all of the batch's."""
        return [batch.rows[group][response] for group, responses in self.pieces for response in responses]


def cut_to_fit(prompt: int, inputs: Sequence[int], budget: TokenBudget) -> list[list[int]]:
    """Cut a group into few pieces, as each computes the prompt again. Returns each piece's responses.

    `inputs` are the responses' numbers of input tokens. Each goes to the first piece that holds it.
    """
    pieces, tokens = list[list[int]](), list[int]()
    for response, length in enumerate(inputs):
        fitting = (i for i, piece in enumerate(pieces) if budget.holds(tokens[i] + length, len(piece) + 1))
        if (place := next(fitting, len(pieces))) == len(pieces):
            pieces.append([])
            tokens.append(prompt)
        pieces[place].append(response)
        tokens[place] += length
    return pieces


def _pieces(index: int, shape: GroupShape, budget: TokenBudget) -> Iterator[MicroBatch]:
    inputs = [max(length - 1, 0) for length in shape.responses]
    for responses in cut_to_fit(shape.prompt, inputs, budget):
        yield MicroBatch(
            [(index, responses)], shape.prompt + sum(inputs[i] for i in responses), len(responses)
        )


def plan_micro_batches(shapes: dict[int, GroupShape], budget: TokenBudget) -> list[MicroBatch]:
    """Plan one rank's passes: first fit, largest first. A sequence over the budget gets a pass alone."""
    budget = budget.for_groups(shapes.values())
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
        for path in chain.from_iterable(map(_branches, responses)):
            token_ids = list(chain.from_iterable(node.token_ids for node, _ in path))
            predictors, end = [prompt[-1], *self.append(token_ids[:-1], prompt)], 0
            for node, is_target in path:
                start, end = end, end + len(node.token_ids)
                if is_target:
                    self.targets += node.token_ids
                    self.predictors += predictors[start:end]
        return prompt

    def append(self, token_ids: Sequence[int], prefix: range) -> range:
        """Append input tokens that follow `prefix`, and return where they lie."""
        tokens = range(len(self.token_ids), len(self.token_ids) + len(token_ids))
        self.token_ids += token_ids
        self.positions += range(len(prefix), len(prefix) + len(token_ids))
        if tokens:
            self.segments.append(Segment(tokens, prefix))
        return tokens
