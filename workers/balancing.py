"""Plan the micro-batches of all ranks together, so that no rank waits for another.

FSDP gathers weights in every layer, so a pass lasts as long as on its slowest rank. The plan therefore evens
out each pass, and cuts a group into pieces where that pays. A piece is some of a group's responses, under a
copy of its prompt. A response is never cut, and losses are sums over responses, so gradients stay the same.
"""

import bisect
import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from workers.packing import GroupShape, MicroBatch, TokenBudget, cut_to_fit, plan_micro_batches
from workers.records import Batch

# Attending to so many keys costs as much as the rest of a token's pass, at a hidden size of 4,096.
_KEYS_PER_TOKEN = 24_576
# Groups are cut only to save at least this share of the time.
_LEAST_GAIN = 0.02
# The search for the lowest even cost stops within this share of it.
_PRECISION = 0.005
# How many pieces are tried for responses that fill the rest of a micro-batch.
_PIECES_TRIED = 8
_by_cost = attrgetter("cost")


class Share(NamedTuple):
    """One rank's part of a batch. Its micro-batches refer to `batch.select(rows)`."""

    rows: list[int]
    micro_batches: list[MicroBatch]


def share_out(batch: Batch, budget: TokenBudget, ranks: int) -> list[Share]:
    """Divide a batch among ranks, as `plan_passes` plans it."""
    shares = []
    for passes in plan_passes(list(map(GroupShape.of, batch.groups)), budget, ranks):
        held: dict[int, list[int]] = {}
        for group, responses in sorted(piece for micro_batch in passes for piece in micro_batch.pieces):
            held[group] = sorted(held.get(group, []) + responses)
        places = {group: place for place, group in enumerate(held)}
        for micro_batch in passes:
            micro_batch.pieces = [
                (places[group], [bisect.bisect_left(held[group], response) for response in responses])
                for group, responses in micro_batch.pieces
            ]
        shares.append(Share([batch.rows[group][i] for group in held for i in held[group]], passes))
    return shares


def plan_passes(shapes: Sequence[GroupShape], budget: TokenBudget, ranks: int) -> list[list[MicroBatch]]:
    """Return each rank's micro-batches. All ranks have equally many, of which some may be empty.

    Three plans compete: groups as whole as the budget allows, the same with only the last pass evened out,
    and every pass evened out. A later one wins only if it is clearly faster.
    """
    if ranks == 1:
        return [plan_micro_batches(dict(enumerate(shapes)), budget)]
    budget = budget.for_groups(shapes)
    pieces = [_Piece.of(group, shape) for group, shape in enumerate(shapes) if shape.responses]
    best = whole = _without_cuts([part for piece in pieces for part in piece.within(budget)], budget, ranks)
    ideal = sum(piece.cost for piece in pieces) / ranks

    def is_faster(cost: float) -> bool:
        return cost < (1 - _LEAST_GAIN) * _duration(best, ranks)

    if budget.sequences != 1:
        if len(whole) > ranks and is_faster(ideal):
            last = [piece for load in whole[-ranks:] for piece in load.pieces]
            plan = _sorted([*whole[:-ranks], *_evened(last, budget, ranks)], ranks)
            best = plan if is_faster(_duration(plan, ranks)) else best
        if is_faster(ideal):
            plan = _evened(pieces, budget, ranks)
            best = plan if is_faster(_duration(plan, ranks)) else best
    return [[load.micro_batch() for load in best[rank::ranks]] for rank in range(ranks)]


def _cost(tokens: int, before: int = 0) -> float:
    """The arithmetic for a run of input tokens that follows `before` others, in tokens."""
    return tokens * (1 + (before + tokens / 2) / _KEYS_PER_TOKEN)


class _Response(NamedTuple):
    cost: float
    tokens: int
    number: int


class _Piece:
    """Some of a group's responses, the longest first, with their prompt."""

    def __init__(self, group: int, prompt: int, responses: list[_Response]) -> None:
        self.group, self.prompt, self.responses = group, prompt, responses
        self.cost = _cost(prompt) + sum(response.cost for response in responses)
        self.tokens = prompt + sum(response.tokens for response in responses)

    @classmethod
    def of(cls, group: int, shape: GroupShape) -> "_Piece":
        inputs = enumerate(max(length - 1, 0) for length in shape.responses)
        responses = (_Response(_cost(tokens, shape.prompt), tokens, number) for number, tokens in inputs)
        return cls(group, shape.prompt, sorted(responses, reverse=True))

    def holding(self, responses: list[_Response]) -> "_Piece":
        return _Piece(self.group, self.prompt, responses)

    def within(self, budget: TokenBudget) -> list["_Piece"]:
        """Cut it only as far as the budget demands."""
        if budget.holds(self.tokens, len(self.responses)):
            return [self]
        parts = cut_to_fit(self.prompt, [response.tokens for response in self.responses], budget)
        return [self.holding([self.responses[place] for place in places]) for places in parts]


@dataclass
class _Load:
    """A micro-batch that is being filled."""

    pieces: list[_Piece] = field(default_factory=list)
    cost: float = 0
    tokens: int = 0
    sequences: int = 0

    def holds(self, piece: _Piece, budget: TokenBudget) -> bool:
        return budget.holds(self.tokens + piece.tokens, self.sequences + len(piece.responses))

    def add(self, piece: _Piece) -> None:
        self.pieces.append(piece)
        self.cost += piece.cost
        self.tokens += piece.tokens
        self.sequences += len(piece.responses)

    def take_from(self, piece: _Piece, limit: float, budget: TokenBudget) -> list[_Response]:
        """Add those of a piece's responses that fit, the longest first. Returns the others."""
        cost, tokens = self.cost + _cost(piece.prompt), self.tokens + piece.prompt
        taken, left = list[_Response](), list[_Response]()
        for response in piece.responses:
            sequences = self.sequences + len(taken) + 1
            # A sequence that is over the budget by itself gets a micro-batch alone.
            fits = sequences == 1 or budget.holds(tokens + response.tokens, sequences)
            if fits and cost + response.cost <= limit:
                taken.append(response)
                cost, tokens = cost + response.cost, tokens + response.tokens
            else:
                left.append(response)
        if taken:
            self.add(piece.holding(taken))
        return left

    def micro_batch(self) -> MicroBatch:
        pieces = [(piece.group, sorted(r.number for r in piece.responses)) for piece in self.pieces]
        return MicroBatch(sorted(pieces), self.tokens, self.sequences)


def _sorted(loads: list[_Load], ranks: int) -> list[_Load]:
    """Put micro-batches in order, so that each run of `ranks` is one pass of similar ones."""
    filled = sorted((load for load in loads if load.pieces), key=_by_cost, reverse=True)
    return filled + [_Load() for _ in range(-len(filled) % ranks)]


def _duration(loads: list[_Load], ranks: int) -> float:
    return sum(load.cost for load in loads[::ranks])


def _without_cuts(pieces: list[_Piece], budget: TokenBudget, ranks: int) -> list[_Load]:
    """The most expensive piece goes first, to the emptiest micro-batch. If that is full, a pass is added."""
    least = sum(piece.tokens for piece in pieces) / (budget.tokens or math.inf)
    loads = [_Load() for _ in range(ranks * max(1, math.ceil(least / ranks)))]
    emptiest = [(0.0, place) for place in range(len(loads))]
    for piece in sorted(pieces, key=_by_cost, reverse=True):
        load = loads[emptiest[0][1]]
        if load.pieces and not load.holds(piece, budget):
            for _ in range(ranks):
                heapq.heappush(emptiest, (0.0, len(loads)))
                loads.append(_Load())
        place = emptiest[0][1]
        loads[place].add(piece)
        heapq.heapreplace(emptiest, (loads[place].cost, place))
    return _sorted(loads, ranks)


def _evened(pieces: list[_Piece], budget: TokenBudget, ranks: int) -> list[_Load]:
    """Fill as few passes as the budget allows, up to the lowest cost that still holds every response."""
    pieces = sorted(pieces, key=_by_cost)
    best = _sorted(_filled(pieces, math.inf, budget), ranks)
    longest = max(_cost(piece.prompt) + piece.responses[0].cost for piece in pieces)
    count, high = len(best), best[0].cost
    low = max(longest, sum(piece.cost for piece in pieces) / count)
    while high > (1 + _PRECISION) * low:
        # The answer usually lies just above the mean, far below a micro-batch with no limit.
        limit = min((low + high) / 2, 1.2 * low)
        if len(loads := _filled(pieces, limit, budget)) > count:
            low = limit
        else:
            loads = _sorted(loads, ranks)
            best, high = min(best, loads, key=lambda plan: _duration(plan, ranks)), loads[0].cost
    return best


def _filled(ascending: list[_Piece], limit: float, budget: TokenBudget) -> list[_Load]:
    """Fill one micro-batch after another up to a cost of `limit`, which must hold any one sequence.

    Each begins with the largest piece. It goes on with the largest that fits whole, or else a part of one.
    """
    waiting, loads = list(ascending), []

    def cut_into(load: _Load) -> bool:
        for place in range(len(waiting) - 1, max(-1, len(waiting) - 1 - _PIECES_TRIED), -1):
            piece = waiting[place]
            if len(left := load.take_from(piece, limit, budget)) < len(piece.responses):
                del waiting[place]
                if left:
                    bisect.insort(waiting, piece.holding(left), key=_by_cost)
                return True
        return False

    def add_whole(load: _Load) -> bool:
        room = limit - load.cost
        if budget.tokens:
            # A piece's cost is at least its tokens.
            room = min(room, budget.tokens - load.tokens)
        place = bisect.bisect(waiting, room, key=_by_cost) - 1
        if fits := place >= 0 and load.holds(waiting[place], budget):
            load.add(waiting.pop(place))
        return fits

    while waiting:
        loads.append(load := _Load())
        cut_into(load)
        while add_whole(load) or cut_into(load):
            pass
    return loads
