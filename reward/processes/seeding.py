"""Give each call of a user's function its own stream from the global random generators."""

import random
import sys
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any, NamedTuple


class _Generator(NamedTuple):
    seed: Callable[[int], Any]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]


def _generators() -> list[_Generator]:
    """List Python's global generator, and numpy's and torch's if the user's code has imported them."""
    generators = [_Generator(random.seed, random.getstate, random.setstate)]
    if numpy := sys.modules.get("numpy"):
        legacy = numpy.random
        generators.append(
            _Generator(lambda seed: legacy.seed(divmod(seed, 2**32)), legacy.get_state, legacy.set_state)
        )
    if torch := sys.modules.get("torch"):
        # Until CUDA starts, torch.manual_seed queues work for it, and takes a slow stack trace to do so.
        seed = torch.manual_seed if torch.cuda.is_initialized() else torch.default_generator.manual_seed
        generators.append(_Generator(seed, torch.get_rng_state, torch.set_rng_state))
    return generators


def seed_generators(seed: int) -> None:
    for generator in _generators():
        generator.seed(seed % 2**64)


@types.coroutine
def with_random_stream(call: Coroutine[Any, Any, Any], seed: int) -> Generator[Any, None, Any]:
    """Await `call` with its seed, restoring the generators' state each time that it resumes."""
    seed_generators(seed)
    thrown: BaseException | None = None
    while True:
        try:
            awaited = call.send(None) if thrown is None else call.throw(thrown)
        except StopIteration as finished:
            return finished.value
        states = [(generator, generator.get_state()) for generator in _generators()]
        try:
            thrown = yield awaited
        except BaseException as error:  # Such as a cancellation, which is the call's to handle.
            thrown = error
        for generator, state in states:
            generator.set_state(state)
