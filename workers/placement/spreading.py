"""Which rollout engine generates each response."""

import heapq
from collections.abc import Sequence

from workers.placement.handle import distribute


def spread_groups(
    prompt_tokens: Sequence[int], sizes: Sequence[int], response_tokens: int, loads: Sequence[float]
) -> list[list[int]]:
    """Return, for each group, the engine of each of its `sizes[group]` responses.

    Groups stay whole while there is one for every engine, since a group shares its prompt's prefill and
    cache. The groups that are left over are cut, into as few pieces as evens out the engines, unless every
    engine has a group's work already. `loads` is that work in tokens, of which a response counts for
    `response_tokens`.
    """
    costs = [prompt + size * response_tokens for prompt, size in zip(prompt_tokens, sizes, strict=True)]
    by_cost = sorted(range(len(costs)), key=lambda group: -costs[group])
    has_idle_engine = min(loads) < max(costs, default=0)
    whole_count = len(costs) - len(costs) % len(loads) if has_idle_engine else len(costs)
    whole, to_cut = by_cost[:whole_count], by_cost[whole_count:]

    assigned: list[list[int]] = [[] for _ in sizes]
    loads = list(loads)
    for engine, places in enumerate(distribute([costs[group] for group in whole], len(loads), loads)):
        for group in (whole[place] for place in places):
            assigned[group] = [engine] * sizes[group]
            loads[engine] += costs[group]

    # Sorted, so that each group gets a run of neighbouring places, on few engines.
    engines = iter(sorted(least_loaded(sum(sizes[group] for group in to_cut), response_tokens, loads)))
    for group in to_cut:
        assigned[group] = [next(engines) for _ in range(sizes[group])]
    return assigned


def least_loaded(count: int, cost: float, loads: Sequence[float]) -> list[int]:
    """Give `count` equal items, one by one, to the engine with the least load. Returns their engines."""
    heap, engines = sorted((load, engine) for engine, load in enumerate(loads)), []
    for _ in range(count):
        load, engine = heap[0]
        engines.append(engine)
        heapq.heapreplace(heap, (load + cost, engine))
    return engines
