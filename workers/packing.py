"""Split groups into micro-batches, and lay each out as one unpadded row of tokens."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from workers.records import Batch, Group, Image, Response
from workers.sequences import Sequences, distinct_tokens, shared_length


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


class GroupShape(NamedTuple):
    """A group's numbers of tokens. A response's last predicts nothing, so it is not an input."""

    prompt: int
    responses: Sequence[int]

    @classmethod
    def of(cls, group: Group) -> "GroupShape":
        """For episodes, `prompt` is what all of their sequences begin with.

        Tokens that only some episodes share count for each of those, so a pack may turn out shorter.
        """
        if all(response.is_one_turn for response in group.responses):
            return cls(len(group.prompt_ids), [len(response.token_ids) for response in group.responses])
        inputs = [_inputs(Sequences.of(group.prompt_ids, response)) for response in group.responses]
        common = shared_length(min(map(min, inputs)), max(map(max, inputs)))
        return cls(common, [1 + distinct_tokens(sequences) - common for sequences in inputs])


def _inputs(sequences: Sequences) -> list[list[int]]:
    return [token_ids[:-1] for token_ids in sequences.token_ids]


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
    # The indices of its ancestors in order: a range where they lie side by side, and else a tuple.
    prefix: Sequence[int] = range(0)


@dataclass
class Pack:
    """The input of one forward pass: `[prompt, response 1, ..., response n]` for each group in turn.

    Every response continues the prompt's positions and attends to it, as if it alone followed it.
    The prompt [1, 2] with the responses [3, 4, 5] and [6, 7] becomes:

        token_ids   1 2 3 4 6      targets     3 4 5 6 7
        positions   0 1 2 3 2      predictors  1 2 3 1 4

    Episodes of several turns form a prefix tree: each sequence adds only the tokens after the longest
    prefix that it has in common with any other of its group. A token's position is its depth.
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
        """Append a group, and return where its prompt lies, if it is there in one piece."""
        if not all(response.is_one_turn for response in responses):
            return self._add_tree(prompt_ids, responses, images)
        # Plain replies seldom share more than a few tokens, and the kernels read a prompt where it lies.
        prompt = self.append(prompt_ids, range(0))
        if images:
            self.images[prompt] = images
        for token_ids in (response.token_ids for response in responses):
            self.targets += token_ids
            self.predictors += [prompt[-1], *self.append(token_ids[:-1], prompt)][: len(token_ids)]
        return prompt

    def append(self, token_ids: Sequence[int], prefix: Sequence[int]) -> range:
        """Append input tokens that follow `prefix`, and return where they lie."""
        tokens = range(len(self.token_ids), len(self.token_ids) + len(token_ids))
        self.token_ids += token_ids
        self.positions += range(len(prefix), len(prefix) + len(token_ids))
        if tokens:
            self.segments.append(Segment(tokens, prefix))
        return tokens

    def sequences(self) -> list[list[int]]:
        """Return the indices of each whole sequence's tokens, from a root to a leaf."""
        continued = {segment.prefix[-1] for segment in self.segments if segment.prefix}
        return [[*s.prefix, *s.tokens] for s in self.segments if s.tokens[-1] not in continued]

    def _add_tree(
        self, prompt_ids: Sequence[int], responses: Sequence[Response], images: Sequence[Image]
    ) -> range:
        episodes = [Sequences.of(prompt_ids, response) for response in responses]
        # Each segment's tokens, by the index of the token before them (-1 at a root) and their first id.
        branches: dict[tuple[int, int], range] = {}
        prompt = range(0)
        if images:
            if any(ids[: len(prompt_ids)] != prompt_ids for e in episodes for ids in e.token_ids):
                raise ValueError("A prompt with images cannot be rewritten")
            prompt = branches[-1, prompt_ids[0]] = self.add(prompt_ids, (), images)
        inputs = [_inputs(episode) for episode in episodes]
        # The longest first, so that a sequence which another continues adds no segment.
        ordered = sorted((ids for sequences in inputs for ids in sequences), key=len, reverse=True)
        paths = {id(token_ids): self._insert(token_ids, branches) for token_ids in ordered}
        for episode, sequences in zip(episodes, inputs, strict=True):
            for index, span in episode.turns:
                self.targets += episode.token_ids[index][span.start : span.stop]
                self.predictors += paths[id(sequences[index])][span.start - 1 : span.stop - 1]
        return prompt

    def _insert(self, token_ids: list[int], branches: dict[tuple[int, int], range]) -> list[int]:
        """Append those of a sequence's tokens that the tree lacks. Returns where each of them all lies."""
        path: list[int] = []
        while rest := token_ids[len(path) :]:
            fork = (path[-1] if path else -1, rest[0])
            if run := branches.get(fork):
                path += run[: shared_length(self.token_ids[run.start : run.stop], rest)]
            else:
                whole = range(path[0], path[-1] + 1) if path else range(0)
                branches[fork] = self.append(rest, whole if len(whole) == len(path) else tuple(path))
                path += branches[fork]
        return path
