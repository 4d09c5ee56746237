"""The obvious way, plain transformers on one sequence at a time, that the fast paths are compared with."""

import random

import torch
from transformers import AutoModelForCausalLM

from tests.tiny import VOCABULARY
from workers.records import Batch, Group, Response, TokenOutputs


def plain_model(folder, device="cpu", dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    return model.to(device).eval()


def plain_scores(model, prompt_ids, response_ids, temperature=1.0):
    """The log-prob and entropy of each response token."""
    ids = torch.tensor([prompt_ids + response_ids], device=model.device)
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0, len(prompt_ids) - 1 : -1]
    distribution = torch.distributions.Categorical(logits=logits.float() / temperature)
    return distribution.log_prob(ids[0, len(prompt_ids) :]), distribution.entropy()


def random_groups(shapes, seed=0):
    """`shapes` lists a prompt length and response lengths for each group. Special ids occur too."""
    rng = random.Random(seed)

    def ids(length):
        return [rng.randrange(VOCABULARY) for _ in range(length)]

    return [Group(ids(prompt), [Response.of(ids(n)) for n in lengths]) for prompt, lengths in shapes]


def by_response(batch, outputs):
    """A model's outputs for a batch, as a list for each group with the outputs of each response."""
    parts = list(map(TokenOutputs, *(tensor.split(batch.lengths) for tensor in outputs)))
    return [[parts[row] for row in rows] for rows in batch.rows]


def scores_of(policy, groups, budget, head):
    batch = Batch.of(groups)
    return by_response(batch, policy.score(batch, budget, head))


def flat(tensors):
    return torch.cat([tensor.detach().float().flatten().cpu() for tensor in tensors])


def flat_gradient(weights):
    return flat(torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights)


def relative_error(actual, expected):
    assert expected.norm() > 0
    return ((actual - expected).norm() / expected.norm()).item()
