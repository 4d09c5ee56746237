"""A worker with teachers, and the obvious distillation loss from whole logits to compare it with."""

import pickle
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch

from tests.obvious import flat, plain_model
from tests.rank_processes import ADAMW, HEAD, local_part, sharded_actor
from trainer.algorithms.aggregation import Totals
from trainer.algorithms.distillation import Distillation
from trainer.algorithms.objective import Objective
from trainer.algorithms.policy_losses import Clipping
from trainer.loop.settings import TeacherChoice
from trainer.loop.teaching import add_teacher_outputs
from workers.model.files.loading import load_config
from workers.packing import TokenBudget
from workers.placement.worker import ModelWorker
from workers.ranks import Ranks, whole
from workers.records import Batch
from workers.sequences import Sequences
from workers.settings import (
    EngineSettings,
    RoleSpec,
    Sharding,
    TeacherReading,
    TeacherSpec,
    WorkerSettings,
)

TOP_K = 4
_KINDS = {"k2": "logprobs", "forward_kl_topk": "top_k"}


def worker_with(student, teachers, mode, budget=TokenBudget(), temperature=HEAD.temperature, **role):  # noqa: B008
    def spec(path, **more):
        return RoleSpec(path, False, Sharding(), budget, budget, **more)

    rows = load_config(student, False).get_text_config().vocab_size
    settings = WorkerSettings(
        {"actor": spec(student, optimizer=ADAMW)},
        torch.device("cpu"),
        torch.float32,
        torch.float32,
        replace(HEAD, temperature=temperature),
        EngineSettings("torch", "", torch.float32, 1, 1, 1.0, False),
        frozenset([2]),
        colocated=False,
        bucket_bytes=2**20,
        teachers=[TeacherSpec("", spec(path, **role), None) for path in teachers],
        teacher_reading=TeacherReading(_KINDS.get(mode, mode), TOP_K, rows, HEAD.chunk_size),
    )
    return ModelWorker(settings, Ranks())


def taught(worker, groups, teachers=1):
    """The groups as a batch that their teachers have read. Groups take turns among the teachers."""
    rows = (SimpleNamespace(data_source=str(index % teachers)) for index in range(len(groups)))
    scored = [SimpleNamespace(prompt=SimpleNamespace(data_row=row)) for row in rows]
    choice = TeacherChoice("data_source", list(map(str, range(teachers))))
    return add_teacher_outputs(Batch.of(groups), scored, choice, worker)


def summed_loss(mode, groups):
    objective = Objective(Clipping(0.2, 0.2, 3.0), "token-sum", distillation=Distillation(mode))
    return partial(objective, Totals.of(Batch.of(groups), 1))


def distilled_gradient(folder, sharding, sent):
    """On each rank. Tensors come pickled, since a pool would send them as shared memory."""
    actor = sharded_actor(folder, sharding, TokenBudget(25))
    batch, actor.policy.exact_kl, loss = pickle.loads(sent)
    rows, _, planned = local_part(batch.groups, actor)
    actor.backward(batch.select(rows), loss, planned)
    return flat(whole(weight.grad) for weight in actor.policy.parameters()).numpy()


def plain_logits(model, group, response):
    """[the response's tokens, vocabulary], from each of its sequences alone."""
    sequences = Sequences.of(group.prompt_ids, response)
    logits = [model(input_ids=torch.tensor([ids])).logits[0] for ids in sequences.token_ids]
    return torch.cat([logits[index][span.start - 1 : span.stop - 1] for index, span in sequences.turns])


def plain_terms(mode, student, teacher, token_ids):
    """From both models' whole logits."""
    shared = min(student.shape[1], teacher.shape[1])
    if mode in ("reverse_kl", "forward_kl"):
        q, p = (torch.distributions.Categorical(logits=logits[:, :shared]) for logits in (student, teacher))
        return torch.distributions.kl_divergence(*((q, p) if mode == "reverse_kl" else (p, q)))
    q, p = student.log_softmax(-1), teacher.log_softmax(-1)
    if mode == "k2":
        return (q[:, :shared] - p[:, :shared])[range(len(q)), list(token_ids)].square() / 2
    top, ids = p[:, :shared].topk(TOP_K)
    return (top.exp() * (top - q.gather(1, ids))).sum(-1).clamp_min(0)


def plain_backward(student, teachers, mode, groups):
    """Return the student with the summed loss's gradient, and each token's term."""
    model, teachers, terms = plain_model(student), list(map(plain_model, teachers)), []
    for index, group in enumerate(groups):
        for response in group.responses:
            of_teacher = plain_logits(teachers[index % len(teachers)], group, response).detach()
            logits = plain_logits(model, group, response) / HEAD.temperature
            terms.append(plain_terms(mode, logits, of_teacher, response.token_ids))
    torch.cat(terms).sum().backward()
    return model, torch.cat(terms).detach()
