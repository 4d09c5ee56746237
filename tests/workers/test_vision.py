"""Models that read images, against their own processors and plain transformers."""

import io
from dataclasses import replace

import PIL.Image
import pytest
import torch

from tests.engine_probe import generate
from tests.obvious import flat_gradient, random_groups, relative_error, scores_of
from tests.tiny import VOCABULARY
from tests.tiny_vision import (
    VISION_FAMILIES,
    our_prompt,
    picture,
    plain_inputs,
    plain_vision_model,
    plain_vision_scores,
)
from trainer.rollout.groups import GroupRequest
from workers.model.families import IMAGE_TYPES
from workers.model.files.state import as_in_a_file
from workers.model.images import decode
from workers.model.parts import tower_of
from workers.model.policy import Policy
from workers.packing import Pack, TokenBudget
from workers.records import Batch, Group, Response
from workers.requests import SamplingParams
from workers.rollout.torch_engine.engine import EngineLimits, TorchEngine
from workers.settings import HeadSettings, ImageSettings

HEAD = HeadSettings(0.7, 5)
ROWS = [
    ("<image>What is it?", [picture()]),
    ("No image", []),
    ("Is <image> like <image><image>?", [picture(16, 40, 1), picture(40, 24, 2, "JPEG"), picture(16, 40, 1)]),
]


def load(folder, device="cpu", frozen=False, options=None):
    policy = Policy.load(folder, torch.float32, torch.device(device), False)
    return policy.read_images(ImageSettings(folder, options or {}, frozen))


def groups_of(folder, rows=ROWS, options=None):
    responses = [group.responses for group in random_groups([(1, [6, 1, 4]), (1, [3]), (1, [2, 5])])]
    prompts = (our_prompt(folder, *row, options) for row in rows)
    return [Group(ids, replies, images) for (ids, images), replies in zip(prompts, responses, strict=False)]


def count_encodings(policy):
    calls = []
    tower_of(policy.model)[0].register_forward_hook(lambda *_: calls.append(1))
    return calls


def test_every_type_is_compared():
    assert VISION_FAMILIES.keys() == set(IMAGE_TYPES)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_ids_scores_and_gradient_equal_plain_transformers(vision_folder, family, device):
    folder = vision_folder(family)
    policy, model, groups = load(folder, device), plain_vision_model(folder, device), groups_of(folder)
    policy.enable_gradient_checkpointing()
    calls, (batch,) = count_encodings(policy), policy.micro_batches(dict(enumerate(groups)), TokenBudget())
    ours = torch.stack(policy(Pack.of(groups, batch), HEAD))
    assert len(calls) == sum(len(pictures) for _, pictures in ROWS)

    inputs = [plain_inputs(folder, *row) for row in ROWS]
    assert [group.prompt_ids for group in groups] == [plain["input_ids"][0].tolist() for plain in inputs]
    rows = [
        plain_vision_scores(model, inputs[g], groups[g].responses[i].token_ids, HEAD.temperature)
        for g, responses in batch.pieces
        for i in responses
    ]
    theirs = torch.cat(list(map(torch.stack, rows)), dim=1)
    torch.testing.assert_close(ours, theirs, atol=5e-5, rtol=0)
    for scores in (ours, theirs):
        scores.sin().sum().backward()
    for part, plain in zip((*tower_of(policy.model), policy), (*tower_of(model), model), strict=True):
        assert relative_error(flat_gradient(part.parameters()), flat_gradient(plain.parameters())) < 5e-5


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_the_engine_agrees_with_the_actor_also_after_a_pause(vision_folder, family, device):
    folder = vision_folder(family)
    policy = load(folder, device)
    # Few rows at a time, so that a slot serves several prompts.
    engine = TorchEngine(policy, frozenset(), EngineLimits(4, 64, 2**28))
    requests = [GroupRequest(g.prompt_ids, (i,), images=g.images) for i, g in enumerate(groups_of(folder))]
    calls = count_encodings(policy)
    partial = generate(engine, requests, SamplingParams(3, 4, HEAD.temperature))
    assert len(calls) == sum(len(pictures) for _, pictures in ROWS)
    requests = [
        replace(request, responses=group.responses) for request, group in zip(requests, partial, strict=True)
    ]
    sampled = generate(engine, requests, SamplingParams(3, 9, HEAD.temperature))
    groups = [replace(group, images=request.images) for group, request in zip(sampled, requests, strict=True)]
    batch = Batch.of(groups)
    drawn, scored = batch.rollout_logprobs, policy.score(batch, TokenBudget(), HEAD).logprobs
    assert len(drawn) == 3 * 3 * 9
    torch.testing.assert_close(drawn, scored, atol=5e-5, rtol=0)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_a_frozen_towers_features_stand_in_for_it(vision_folder, family, device):
    folder = vision_folder(family)
    policy, groups = load(folder, device, frozen=True), groups_of(folder)
    assert not any(weight.requires_grad for part in tower_of(policy.model) for weight in part.parameters())
    expected = scores_of(policy, groups, TokenBudget(), HEAD)
    encoded = [
        replace(
            g,
            images=[
                replace(i, encoded=e) for i, e in zip(g.images, policy.encode_images(g.images), strict=True)
            ],
        )
        for g in groups
    ]
    calls = count_encodings(policy)
    torch.testing.assert_close(scores_of(policy, encoded, TokenBudget(), HEAD), expected, atol=0, rtol=0)
    assert not calls
    # A tower that trains must not read what another made.
    calls = count_encodings(trained := load(folder, device))
    scores_of(trained, encoded, TokenBudget(), HEAD)
    assert len(calls) == 4


def test_a_response_may_hold_the_image_token(vision_folder):
    folder = vision_folder("qwen2_5_vl")
    policy, (group, *_) = load(folder), groups_of(folder)
    first = group.responses[0]
    odd = replace(group, responses=[Response.of([*first.token_ids[:3], VOCABULARY, 7, 7]), first])
    ((changed, usual),) = scores_of(policy, [odd], TokenBudget(), HEAD)
    torch.testing.assert_close(changed.logprobs[:3], usual.logprobs[:3])
    assert changed.logprobs.isfinite().all()


def test_the_processors_settings_reach_tokens_and_pixels(vision_folder):
    for family, options in (
        ("idefics3", {"do_image_splitting": False}),
        ("qwen2_vl", {"size": {"shortest_edge": 64, "longest_edge": 128}}),
    ):
        folder = vision_folder(family)
        (group,), (usual,) = groups_of(folder, ROWS[:1], options), groups_of(folder, ROWS[:1])
        assert len(group.prompt_ids) < len(usual.prompt_ids)
        ((ours, *_),) = scores_of(load(folder, options=options), [group], TokenBudget(), HEAD)
        inputs, ids = plain_inputs(folder, *ROWS[0], **options), group.responses[0].token_ids
        theirs, _ = plain_vision_scores(plain_vision_model(folder), inputs, ids, HEAD.temperature)
        torch.testing.assert_close(ours.logprobs, theirs, atol=5e-5, rtol=0)


@pytest.mark.hub
@pytest.mark.stack
def test_smolvlm_equals_plain_transformers_and_its_engine(device):
    name, options = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}
    row, head = ("<image>What is this?", [picture(200, 120)]), HeadSettings(1.0, 64)
    policy, (ids, (image,)) = load(name, device, True, options), our_prompt(name, *row, options)
    inputs = plain_inputs(name, *row, **options)
    assert ids == inputs["input_ids"][0].tolist()
    images = [replace(image, encoded=policy.encode_images([image])[0])]
    engine = TorchEngine(policy, frozenset(), EngineLimits(4, 256, 2**30))
    (group,) = generate(engine, [GroupRequest(ids, (0,), images=images)], SamplingParams(2, 8))
    (scores,) = scores_of(policy, [replace(group, images=images)], TokenBudget(), head)
    for outputs, response in zip(scores, group.responses, strict=True):
        torch.testing.assert_close(outputs.logprobs, torch.tensor(response.logprobs), atol=2e-4, rtol=5e-5)
    with torch.no_grad():
        plain, _ = plain_vision_scores(plain_vision_model(name, device), inputs, group.responses[1].token_ids)
    torch.testing.assert_close(scores[1].logprobs, plain.cpu(), atol=2e-4, rtol=5e-5)


def saved(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def test_an_image_is_decoded_as_a_viewer_shows_it():
    assert decode(saved(PIL.Image.new("RGBA", (2, 2), (0, 0, 0, 0)))).getpixel((0, 0)) == (255, 255, 255)
    assert decode(saved(PIL.Image.new("L", (2, 2), 7))).getpixel((0, 0)) == (7, 7, 7)
    assert decode(saved(PIL.Image.new("I;16", (2, 2), 2**15))).getpixel((0, 0)) == (128, 128, 128)
    (turned := PIL.Image.Exif())[274] = 6
    assert decode(saved(PIL.Image.new("RGB", (8, 2)), "JPEG", exif=turned)).size == (2, 8)


def test_qwen3_vl_moes_experts_go_out_as_its_published_files_hold_them(vision_folder):
    model = plain_vision_model(vision_folder("qwen3_vl_moe"))
    sent, experts = (
        dict(as_in_a_file(model, model.named_parameters())),
        "model.language_model.layers.0.mlp.experts",
    )
    assert sent[f"{experts}.gate_up_proj"].shape == (4, 128, 64)
    assert torch.equal(sent[f"{experts}.down_proj"].mT, model.get_parameter(f"{experts}.down_proj"))
