"""Have each group's teacher read its responses, for training and for validation."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from reward.mix import NO_REWARD
from reward.records import Score
from trainer.algorithms.distillation import Distillation
from trainer.base.metric_names import TEACHER_KL
from trainer.loop.settings import TeacherChoice
from trainer.rollout.scoring import ScoredGroup
from workers.interfaces import ModelWorkers
from workers.records import Batch


def add_teacher_outputs(
    batch: Batch, scored: Sequence[ScoredGroup], choice: TeacherChoice, workers: ModelWorkers
) -> Batch:
    """Fill the batch's teacher fields that the loss reads. `scored` has its groups' rows."""
    chosen = [choice.index_for(item.prompt.data_row) for item in scored]
    rows = {
        teacher: batch.rows_of(group for group, index in enumerate(chosen) if index == teacher)
        for teacher in sorted(set(chosen))
    }
    tokens_only = Batch(batch.groups, batch.loss_mask)
    results = workers.teach({teacher: tokens_only.select(rows[teacher]) for teacher in rows})
    parts = {teacher: result.teacher_tensors() for teacher, result in results.items()}
    hidden = [part["teacher_hidden"] for part in parts.values() if "teacher_hidden" in part]
    if hidden and len(choice.keys) > 1:
        width = max(states.shape[1] for states in hidden)
        for (teacher, part), states in zip(parts.items(), hidden, strict=True):
            part["teacher_index"] = torch.full((len(states),), teacher, dtype=torch.int16)
            if states.shape[1] < width:
                part["teacher_hidden"] = pad(states, (0, width - states.shape[1]))
    if len(parts) == 1:
        return batch.with_tensors(*parts.values())
    fields: dict[str, Tensor] = {}
    for teacher, part in parts.items():
        batch.fill(fields, rows[teacher], part)
    return batch.with_tensors(fields)


def with_teacher_kl(
    distillation: Distillation,
    choice: TeacherChoice,
    workers: ModelWorkers,
    responses_at_once: int,
    scored: Sequence[ScoredGroup],
) -> list[ScoredGroup]:
    """Add each response's mean term to its score's parts. Without a reward, minus that is its score."""
    means: list[float] = []
    groups_at_once = max(1, responses_at_once // max(len(item.scores) for item in scored))
    for first in range(0, len(scored), groups_at_once):
        items = scored[first : first + groups_at_once]
        batch = Batch.of([replace(item.group, images=item.prompt.images()) for item in items])
        batch = add_teacher_outputs(batch, items, choice, workers)
        if batch.needs_comparison:
            # These terms do not read the sampled tokens' log-probs.
            batch, logprobs = (
                replace(batch, compared=workers.compare("actor", batch).compared),
                torch.empty(0),
            )
        else:
            logprobs = workers.score("actor", batch).logprobs
        means += batch.mean_by_response(distillation.terms(logprobs, batch)[0]).tolist()
    workers.release_memory()
    kls = iter(means)
    return [replace(item, scores=[_with_kl(score, next(kls)) for score in item.scores]) for item in scored]


def _with_kl(score: Score, kl: float) -> Score:
    if NO_REWARD in score.parts:
        return replace(score, value=-kl, parts={TEACHER_KL: kl})
    return replace(score, parts=score.parts | {TEACHER_KL: kl})
