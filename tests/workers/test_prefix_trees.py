"""Tokens that episodes share are computed once, with the result of running each turn after its history."""

import pickle
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForTokenClassification

from tests.obvious import flat_gradient, plain_model, plain_scores, relative_error
from tests.tiny import save_tiny_model
from tests.tiny_vision import our_prompt, picture
from tests.workers.test_policy import CPU, HEAD, backward_through, ours
from workers import wire
from workers.model import attention
from workers.model.policy import Policy
from workers.model.value_model import ValueModel
from workers.packing import GroupShape, Pack, TokenBudget
from workers.records import Batch, Group, Node, Response, Turn
from workers.sequences import Sequences
from workers.settings import ImageSettings


def random_group(seed, episodes=3, prompt=(5, 6, 7, 6, 5, 5, 7), may_drop_prompt=True):
    """Agents that append, branch, rewrite and start afresh. With three ids, many tokens are alike."""
    rng = random.Random(seed)

    def ids():
        return rng.choices((5, 6, 7), k=rng.randint(1, 5))

    def episode():
        turns = []
        for _ in range(rng.randint(1, 5)):
            contexts = [None, Node(ids()), *(Node(ids(), turn) for turn in turns + turns[-1:] * 4)]
            if may_drop_prompt:
                contexts.append(Node([*prompt[: rng.randint(0, 7)], *ids()], is_root=True))
            token_ids = ids()
            turns.append(Turn(token_ids, rng.choice(contexts), logprobs=token_ids, policy_version=0))
        return Response(turns, "stop")

    return Group(list(prompt), [episode() for _ in range(episodes)])


def calls_of(group):
    """Each turn's context and tokens."""

    def history(node):
        if node is None:
            return group.prompt_ids
        return ([] if node.is_root else history(node.parent)) + list(node.token_ids)

    return [(history(turn.parent), list(turn.token_ids)) for r in group.responses for turn in r.turns]


def contexts_of(calls):
    return [(*context, *token_ids[:end]) for context, token_ids in calls for end in range(len(token_ids))]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(), st.integers(1, 4))
def test_each_target_has_its_context_and_no_prefix_is_there_twice(seed, episodes):
    group, pack = random_group(seed, episodes), Pack()
    pack.add([9, 9], [Response.of([9])])
    pack.add(group.prompt_ids, group.responses)
    seen = {
        index: tuple(pack.token_ids[i] for i in (*segment.prefix, *segment.tokens[: place + 1]))
        for segment in pack.segments
        for place, index in enumerate(segment.tokens)
    }
    contexts = contexts_of(calls_of(group))
    assert [seen[index] for index in pack.predictors[1:]] == contexts
    assert pack.targets[1:] == [token for response in group.responses for token in response.token_ids]
    assert pack.positions == [len(seen[index]) - 1 for index in range(len(pack.token_ids))]
    tokens, shape = len(pack.token_ids) - 2, GroupShape.of(group)
    planned = shape.prompt + sum(length - 1 for length in shape.responses)
    assert tokens == planned if episodes == 1 else tokens <= planned
    if not all(response.is_one_turn for response in group.responses):
        assert tokens == len({context[: end + 1] for context in contexts for end in range(len(context))})


@settings(derandomize=True, deadline=None)
@given(st.integers())
def test_sequences_hold_each_generated_token_once_after_its_context(seed):
    wire.register()
    group = random_group(seed, 1)
    (arrived,) = pickle.loads(pickle.dumps(Batch.of([group]))).groups
    sequences = Sequences.of(arrived.prompt_ids, arrived.responses[0])
    trained = [
        tuple(token_ids[: place + 1])
        for token_ids, mask in zip(sequences.token_ids, sequences.loss_masks(), strict=True)
        for place, is_trained in enumerate(mask)
        if is_trained
    ]
    expected = [(*context, *ids[: end + 1]) for context, ids in calls_of(group) for end in range(len(ids))]
    assert sorted(trained) == sorted(expected)


def test_interleaved_conversations_are_two_sequences():
    def turn(token, parent):
        return Turn([token], parent, logprobs=[0], policy_version=0)

    one, other = turn(3, None), turn(4, Node([9], is_root=True))
    response = Response([one, other, turn(5, Node([8], one)), turn(6, Node([8], other))], "stop")
    sequences = Sequences.of([1, 2], response)
    assert sequences.token_ids == [[1, 2, 3, 8, 5], [9, 4, 8, 6]]
    assert sequences.loss_masks() == [[0, 0, 1, 0, 1], [0, 1, 0, 1]]


GROUPS = [random_group(1), random_group(2, 4)]


def assert_as_each_call_alone(folder, device):
    policy, model = Policy.load(folder, torch.float32, device, False), plain_model(folder, device)
    policy.enable_gradient_checkpointing()
    rows = [plain_scores(model, *call, HEAD.temperature) for group in GROUPS for call in calls_of(group)]
    expected = tuple(map(torch.cat, zip(*rows, strict=True)))
    backward_through(*expected)
    *scores, gradient = ours(policy, GROUPS)
    torch.testing.assert_close(scores, [tensor.detach().cpu() for tensor in expected], atol=1e-4, rtol=0)
    assert relative_error(gradient, flat_gradient(model.parameters())) < 2e-5


@pytest.mark.parametrize(
    "family", ["llama", "gemma2", "gpt_oss", "llama4_text", "qwen3_5_text", "nemotron_h", "bloom"]
)
def test_trees_train_as_each_call_alone(model_folder, family, device):
    assert_as_each_call_alone(model_folder(family), device)


def test_trees_on_torchs_kernel_for_a_cpu(model_folder, torch_kernels):
    pack = Pack()
    pack.add(GROUPS[0].prompt_ids, GROUPS[0].responses)
    assert len(attention.PackedAttention(pack.segments, CPU)._gathered[1])
    assert_as_each_call_alone(model_folder("llama"), CPU)


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_a_critic_gives_each_call_its_values(tmp_path, model_type):
    folder = save_tiny_model(tmp_path, model_type, auto_class=AutoModelForTokenClassification, num_labels=1)
    model = AutoModelForTokenClassification.from_pretrained(folder).eval()
    expected = [
        model(torch.tensor([context + token_ids])).logits[0, len(context) - 1 : -1, 0]
        for context, token_ids in calls_of(GROUPS[0])
    ]
    critic = ValueModel.load(folder, torch.float32, CPU, False)
    values = critic.score(Batch.of(GROUPS[:1]), TokenBudget(), HEAD).values
    torch.testing.assert_close(values, torch.cat(expected).detach(), atol=1e-4, rtol=0)


def test_every_branch_follows_the_positions_of_the_prompts_images(vision_folder):
    folder = vision_folder("qwen2_vl")
    prompt_ids, images = our_prompt(folder, "What is <image> this?", [picture()])
    group = random_group(3, 4, prompt_ids, may_drop_prompt=False)
    policy = Policy.load(folder, torch.float32, CPU, False).read_images(ImageSettings(folder, {}, False))
    alone = [Group(context, [Response.of(token_ids)], images) for context, token_ids in calls_of(group)]
    tree, expected = (
        policy.score(Batch.of(groups), TokenBudget(), HEAD).logprobs
        for groups in ([Group(prompt_ids, group.responses, images)], alone)
    )
    torch.testing.assert_close(tree, expected, atol=1e-4, rtol=0)
