"""Split groups into micro-batches, and lay each out as one unpadded row of tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from workers.records import Image


@dataclass(frozen=True)
class TokenBudget:
    """The most that a micro-batch may hold. Tokens are counted as fed, so a shared prompt counts once."""

    tokens: int | None = None
    sequences: int | None = None

    def over(self, ranks: int) -> "TokenBudget":
        """For so many ranks that split a micro-batch's tokens between them."""
        return TokenBudget(self.tokens and self.tokens * ranks, self.sequences)

    def holds(self, tokens: int, sequences: int) -> bool:
        return (self.tokens is None or tokens <= self.tokens) and (
            self.sequences is None or sequences <= self.sequences
        )


@dataclass(frozen=True)
class GroupShape:
    prompt: int
    responses: Sequence[int]


@dataclass
class MicroBatch:
    # Each piece is a group's index and the indices of those of its responses that are in this micro-batch.
    pieces: list[tuple[int, list[int]]] = field(default_factory=list)
    tokens: int = 0
    sequences: int = 0

    @property
    def rows(self) -> list[tuple[int, int]]:
        return [(group, response) for group, responses in self.pieces for response in responses]


def _pieces(index: int, shape: GroupShape, budget: TokenBudget) -> Iterator[MicroBatch]:
    """A group stays whole if it fits, since every further piece computes the prompt again."""
    responses: list[int] = []
    tokens = shape.prompt
    for response, length in enumerate(shape.responses):
        fed = max(length - 1, 0)
        if responses and not budget.holds(tokens + fed, len(responses) + 1):
            yield MicroBatch([(index, responses)], tokens, len(responses))
            responses, tokens = [], shape.prompt
        responses.append(response)
        tokens += fed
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
    """`[prompt, response 1, ..., response n]` for each group in turn, with positions restarting.

    A response's last token predicts nothing, so it is not fed. Its first is predicted by the
    prompt's last.
    """

    token_ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    # For every response token in order: its id, and the index of the fed token that predicts it.
    targets: list[int] = field(default_factory=list)
    predictors: list[int] = field(default_factory=list)
    # By where their prompt lies.
    images: dict[range, Sequence[Image]] = field(default_factory=dict)

    def add(
        self, prompt_ids: Sequence[int], responses: Sequence[Sequence[int]] = (), images: Sequence[Image] = ()
    ) -> range:
        """Append a group, and return where its prompt lies."""
        prompt = self.append(prompt_ids, range(0))
        if images:
            self.images[prompt] = images
        for response_ids in responses:
            if response_ids:
                self.targets += response_ids
                self.predictors += [prompt[-1], *self.append(response_ids[:-1], prompt)]
        return prompt

    def append(self, token_ids: Sequence[int], prefix: range) -> range:
        """Feed tokens that follow `prefix`, and return where they lie."""
        tokens = range(len(self.token_ids), len(self.token_ids) + len(token_ids))
        self.token_ids += token_ids
        self.positions += range(len(prefix), len(prefix) + len(token_ids))
        if tokens:
            self.segments.append(Segment(tokens, prefix))
        return tokens
