"""Teachers' passes and the chunked comparison, against whole logits from plain transformers."""

import pickle
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.obvious import flat_gradient, plain_model, plain_scores, random_groups, relative_error
from tests.rank_processes import HEAD, rank_processes
from tests.teaching import distilled_gradient, plain_backward, summed_loss, taught, worker_with
from tests.tiny import FAMILIES, VOCABULARY, save_tiny_model
from tests.tiny_vision import our_prompt, picture, plain_inputs, plain_vision_model, plain_vision_scores
from workers import wire
from workers.model.layers import head
from workers.packing import TokenBudget
from workers.records import Batch, Group, ImageEncoding, Node, Response, Turn
from workers.settings import ImageSettings, Sharding

MODES = ["reverse_kl", "forward_kl", "forward_kl_topk", "k2"]
# The first has a prompt so long that one rank of two scores no token.
SHAPES = [(40, [3, 1]), (11, [7, 1, 12]), (2, [9, 3])]


@pytest.fixture(scope="module")
def folders(tmp_path_factory, model_folder):
    def save(**settings):
        return save_tiny_model(tmp_path_factory.mktemp("model"), **settings)

    return {
        # It caps its logits, and its head has rows of padding.
        "capped": save(**FAMILIES["gemma2"], hidden_size=48, vocab_size=VOCABULARY + 11),
        "biased": save(model_type="phi", hidden_size=16, head_dim=4),
        "llama": model_folder("llama"),
        "scaled": model_folder("granite"),
        "unpacked": model_folder("bloom"),
    }


def episodes():
    """Two that share a first turn, and then get different tool results."""

    def turn(token_ids, parent=None):
        return Turn(token_ids, parent, logprobs=[0.0] * len(token_ids), policy_version=0)

    first = turn([7, 8, 9])
    later = [turn([20, 21, 22], Node([11, result], first)) for result in (12, 13)]
    return Group([5, 6, 30], [Response([first, last], "stop") for last in later])


def assert_equals_whole_logits(student, teachers, mode, groups, budget=TokenBudget(30), **role):  # noqa: B008
    model, terms = plain_backward(student, teachers, mode, groups)
    worker = worker_with(student, teachers, mode, budget, **role)
    batch, learner = taught(worker, groups, len(teachers)), worker.roles.learners["actor"]
    metrics, _, _ = learner.backward(batch, summed_loss(mode, groups))
    assert metrics["loss"] == pytest.approx(terms.sum().item(), rel=1e-4)
    assert metrics["distillation/loss:max"] == pytest.approx(terms.max().item(), rel=1e-4)
    assert (
        relative_error(flat_gradient(learner.policy.parameters()), flat_gradient(model.parameters())) < 1e-4
    )
    if mode in ("reverse_kl", "forward_kl"):
        assert relative_error(worker.compare("actor", batch).compared[:, 0], terms) < 1e-4


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("student", "teachers"),
    [
        ("scaled", ["capped", "biased"]),
        ("capped", ["scaled"]),
        ("biased", ["llama"]),
        ("unpacked", ["capped"]),
    ],
    ids=["two teachers", "a larger head", "a head with a bias", "an unpacked student"],
)
def test_the_loss_and_its_gradient_equal_those_of_whole_logits(folders, student, teachers, mode):
    groups = [*random_groups(SHAPES), episodes()]
    assert_equals_whole_logits(folders[student], [folders[name] for name in teachers], mode, groups)


@pytest.mark.parametrize("mode", ["forward_kl_topk", "k2"])
def test_a_teacher_that_cannot_share_the_prompt_teaches_too(folders, mode):
    assert_equals_whole_logits(folders["llama"], [folders["unpacked"]], mode, random_groups(SHAPES))


def test_an_offloaded_teachers_head_stays_for_the_exact_kl(folders):
    models, groups = (folders["llama"], [folders["scaled"]]), random_groups(SHAPES)
    assert_equals_whole_logits(*models, "reverse_kl", groups, TokenBudget(), offloads_weights=True)


@pytest.mark.parametrize("mode", MODES)
def test_a_teacher_equal_to_the_student_gives_a_loss_of_zero(folders, mode):
    worker = worker_with(folders["capped"], [folders["capped"]], mode, temperature=1.0)
    groups = random_groups(SHAPES)
    metrics, _, _ = worker.roles.learners["actor"].backward(taught(worker, groups), summed_loss(mode, groups))
    assert metrics["loss"] == 0


def test_a_sampled_row_of_padding_that_the_teacher_lacks_is_read_as_its_last(folders):
    worker = worker_with(folders["capped"], [folders["llama"]], "k2")
    batch = taught(worker, [Group([5, 6], [Response.of([VOCABULARY + 3, 9])])])
    expected, _ = plain_scores(plain_model(folders["llama"]), [5, 6], [VOCABULARY - 1, 9])
    assert relative_error(batch.teacher_logprobs, expected) < 1e-5


class _MostRowsOfLogits(TorchDispatchMode):
    most = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for leaf in tree_leaves(result):
            # The heads' weights are 32 wide.
            if isinstance(leaf, torch.Tensor) and leaf.shape[1:] == (VOCABULARY,) and len(leaf) != 32:
                self.most = max(self.most, len(leaf))
        return result


@pytest.mark.parametrize("mode", ["reverse_kl", "forward_kl_topk"])
def test_no_more_than_a_chunk_of_logits_ever_exists(folders, mode, torch_kernels):
    worker, groups = worker_with(folders["llama"], [folders["scaled"]], mode), random_groups([(3, [40, 40])])
    with _MostRowsOfLogits() as seen:
        worker.roles.learners["actor"].backward(taught(worker, groups), summed_loss(mode, groups))
    assert seen.most == HEAD.chunk_size


@pytest.mark.parametrize("mode", ["reverse_kl", "forward_kl", "forward_kl_topk"])
def test_on_a_gpu_each_step_after_the_head_is_one_graph(folders, mode, monkeypatch):
    """The compiler traces them, and torch's own operations run the trace."""
    monkeypatch.setattr(head, "_is_fused", lambda _: True)
    monkeypatch.setattr(head, "as_one_kernel", partial(torch.compile, backend="eager", fullgraph=True))
    assert_equals_whole_logits(folders["capped"], [folders["scaled"]], mode, random_groups([(3, [5])]))


def test_a_teacher_reads_images_with_its_own_tower(vision_folder):
    student, teacher, text, pictures = (
        vision_folder("qwen2_5_vl"),
        vision_folder("qwen3_vl"),
        "<image>?",
        [picture()],
    )
    worker = worker_with(student, [teacher], "k2", images=ImageSettings(teacher, {}, is_frozen=False))
    ids, images = our_prompt(student, text, pictures)
    of_the_policy = [replace(image, encoded=ImageEncoding(torch.zeros(1, 6, 128), None)) for image in images]
    batch = taught(worker, [Group(ids, [Response.of([7, 8, 9])], of_the_policy)])
    inputs = plain_inputs(teacher, text, pictures)
    expected, _ = plain_vision_scores(plain_vision_model(teacher), inputs, [7, 8, 9])
    assert relative_error(batch.teacher_logprobs, expected) < 1e-4


def test_hidden_states_in_bfloat16_reach_a_worker_unchanged():
    wire.register()
    batch = replace(Batch.of(random_groups([(2, [3])])), teacher_hidden=torch.randn(3, 8).bfloat16())
    arrived = pickle.loads(pickle.dumps(batch)).teacher_hidden
    assert arrived.dtype == torch.bfloat16 and torch.equal(arrived, batch.teacher_hidden)


def test_ranks_that_split_sequences_or_have_no_work_give_the_same_gradient(folders, tmp_path):
    student, teachers = folders["llama"], [folders["capped"], folders["biased"]]
    split, one_response = (Sharding(sequence_parallel=2), random_groups(SHAPES)), random_groups([(3, [4])])
    with rank_processes(2, tmp_path) as everywhere:
        for mode, sharding, groups in (
            ("reverse_kl", *split),
            ("forward_kl_topk", *split),
            ("forward_kl", Sharding(), one_response),
        ):
            worker = worker_with(student, teachers, mode)
            kl, batch = worker.roles.models["actor"].exact_kl, taught(worker, groups, len(teachers))
            sent = pickle.dumps((batch, kl, summed_loss(mode, groups)))
            gradient = torch.from_numpy(everywhere(distilled_gradient, student, sharding, sent)[0])
            model, _ = plain_backward(student, teachers, mode, groups)
            assert relative_error(gradient, flat_gradient(model.parameters())) < 1e-4
