"""Put results that arrive in any order back in the order of their answers."""

from collections.abc import Generator
from contextlib import closing

from reward.errors import RewardError
from reward.records import Failure, Score

# Each result with its answer's index. Closing the generator ends the work that is under way.
Outcomes = Generator[tuple[int, Score | Failure], None, None]


def collect(outcomes: Outcomes, fail_fast: bool) -> list[Score | Failure]:
    results = {}
    with closing(outcomes):
        for index, result in outcomes:
            if fail_fast and isinstance(result, Failure):
                raise RewardError(result.message)
            results[index] = result
    return [results[index] for index in range(len(results))]
