"""The update on a group of episodes as a prefix tree, beside each call as a sequence of its own.

    python -m benchmarks.episode_update

Both ways run on Cohort's kernels, so the ratio shows the sharing alone. An agent either appends to its
conversation, or rewrites it: it drops the first half of its last turn, as a template drops thinking.
"""

import random
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from benchmarks.gpu.models import ADAMW
from benchmarks.support.measuring import at_least, parser_for
from benchmarks.support.workloads import reduced_model
from trainer.algorithms.aggregation import Totals
from trainer.algorithms.objective import Objective
from trainer.algorithms.policy_losses import Clipping
from workers.model.policy import Policy
from workers.packing import TokenBudget
from workers.records import Batch, Group, Node, Response, Turn
from workers.sequences import Sequences
from workers.settings import HeadSettings
from workers.training.learner import Learner
from workers.training.optimizer import Optimizer

_TOLERANCE = 1e-4


class Sizes(NamedTuple):
    episodes: int = 8
    turns: int = 8
    prompt_tokens: int = 256
    turn_tokens: int = 48
    result_tokens: int = 32


def random_episodes(vocabulary: int, sizes: Sizes, rewrites: bool) -> Batch:
    draw = partial(random.Random(0).choices, range(1, vocabulary))

    def episode() -> Response:
        turns, context = list[Turn](), None
        for _ in range(sizes.turns):
            token_ids = draw(k=sizes.turn_tokens)
            turns.append(Turn(token_ids, context, logprobs=[0.0] * len(token_ids), policy_version=0))
            kept = Node(token_ids[len(token_ids) // 2 :], context) if rewrites else turns[-1]
            context = Node(draw(k=sizes.result_tokens), kept)
        return Response(turns, "stop")

    batch = Batch.of([Group(draw(k=sizes.prompt_tokens), [episode() for _ in range(sizes.episodes)])])
    advantages = torch.randn(sizes.episodes, generator=torch.Generator().manual_seed(0))
    return replace(batch, advantages=batch.to_tokens(advantages))


def as_single_calls(batch: Batch) -> Batch:
    groups = []
    for group in batch.groups:
        for sequences in (Sequences.of(group.prompt_ids, response) for response in group.responses):
            for token_ids, span in ((sequences.token_ids[index], span) for index, span in sequences.turns):
                groups.append(
                    Group(token_ids[: span.start], [Response.of(token_ids[span.start : span.stop])])
                )
    return replace(batch, groups=groups)


def _update(learner: Learner, batch: Batch) -> tuple[float, torch.Tensor]:
    """Return its seconds and its gradient. The weights stay as they are."""
    loss = partial(Objective(Clipping(0.2, 0.2, 3.0), "token-mean"), Totals.of(batch, 1))
    start = time.perf_counter()
    learner.backward(batch, loss)
    seconds = time.perf_counter() - start
    gradient = torch.cat([w.grad.flatten() for w in learner.optimizer.masters if w.grad is not None])
    start = time.perf_counter()
    learner.optimizer.step(0.0)
    return seconds + time.perf_counter() - start, gradient


def compare(model: str, sizes: Sizes) -> int:
    policy = Policy.load(model, torch.float32, torch.device("cpu"), False)
    optimizer = Optimizer(policy, ADAMW, torch.float32)
    learner, errors = Learner(policy, optimizer, TokenBudget(8192), HeadSettings(1.0, 512)), []
    for agent in ("appends", "rewrites"):
        batch = random_episodes(policy.model.config.vocab_size, sizes, agent == "rewrites")
        # The first update also allocates its memory.
        _update(learner, batch)
        (tree, gradient), (calls, expected) = (
            _update(learner, batch),
            _update(learner, as_single_calls(batch)),
        )
        errors.append(float((gradient - expected).norm() / expected.norm()))
        print(
            f"An agent that {agent}: {tree:.2f} s as a tree and {calls:.2f} s as single calls, "
            f"{calls / tree:.2f} times as fast. The gradients differ by {errors[-1]:.0e}."
        )
    return int(not all(error < _TOLERANCE for error in errors))


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument(
        "--layers", type=at_least(1), default=3, help="of a random model of SmolLM2-135M's shape (default 3)"
    )
    layers = parser.parse_args().layers
    with TemporaryDirectory() as folder:
        return compare(reduced_model(Path(folder), layers), Sizes())


if __name__ == "__main__":
    sys.exit(main())
