"""Model folders as other tools leave them: the model that is meant loads, or the refusal names the cause."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForSequenceClassification

from tests.engine_probe import generate
from tests.obvious import flat, plain_model, plain_scores, random_groups
from tests.tiny import FAMILIES, VOCABULARY, save_tiny_model, tiny_config, tiny_tokenizer
from tests.tiny_vision import VISION_FAMILIES
from trainer.base.errors import UserError
from trainer.rollout.groups import GroupRequest
from trainer.setup import model_checks
from workers.errors import WorkerError
from workers.model import lora
from workers.model.files.layout import layout_of
from workers.model.files.loading import SavedModel, load_config, load_meta_model
from workers.model.files.mapping import named_weights
from workers.model.files.state import (
    DESCRIPTION,
    as_in_a_file,
    blank_model,
    fingerprint,
    write_description,
    write_pretrained,
    write_tensors,
)
from workers.model.policy import Policy
from workers.model.value_model import ValueModel
from workers.packing import TokenBudget
from workers.records import Batch
from workers.requests import SamplingParams
from workers.reward_model.config import RewardModel
from workers.reward_model.worker import RewardSettings
from workers.rollout.torch_engine.engine import EngineLimits, TorchEngine
from workers.rollout.vllm_engine import _config_changes
from workers.settings import EngineSettings, HeadSettings
from workers.training.export import export_checkpoint, export_merged
from workers.training.sharding import load_unconverted

CPU, HEAD = torch.device("cpu"), HeadSettings(temperature=1.0, chunk_size=64)
GROUPS = random_groups([(5, [6])])
WEIGHTS, EMBEDDING, Q = "model.safetensors", "model.embed_tokens.weight", "model.layers.0.self_attn.q_proj"
CLASSIFIER = {"auto_class": AutoModelForSequenceClassification, "num_labels": 1}
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
LOADERS = {
    "whole": lambda path: Policy.load(str(path), torch.float32, CPU, False),
    "for sharding": lambda path: load_unconverted(str(path), torch.float32, False),
}
load = LOADERS["whole"]
either_way = pytest.mark.parametrize("loader", LOADERS.values(), ids=LOADERS)


@pytest.fixture
def folder(tmp_path, model_folder):
    return Path(shutil.copytree(model_folder(), tmp_path / "model"))


def configure(folder, **settings):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def rewrite(folder, change):
    tensors = change({name: tensor.clone() for name, tensor in load_file(Path(folder, WEIGHTS)).items()})
    Path(folder, WEIGHTS).unlink()
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, Path(folder, WEIGHTS))


def put(folder, tensors):
    """None takes a tensor out."""
    rewrite(folder, lambda saved: saved | tensors)


def in_shards(folder, keep_single=False):
    plain_model(folder).save_pretrained(folder / "shards", max_shard_size="60KB")
    for file in (folder / "shards").glob("model*"):
        file.rename(folder / file.name)
    shutil.rmtree(folder / "shards")
    if not keep_single:
        (folder / WEIGHTS).unlink()
    return sorted(folder.glob("model-*"))


def adapter_of(folder, target):
    get_peft_model(plain_model(folder), LoraConfig(r=2, init_lora_weights=False)).save_pretrained(target)


def warnings_on(path, adapter=None):
    config = SimpleNamespace(
        actor_rollout_ref=SimpleNamespace(model=SimpleNamespace(lora_adapter_path=adapter))
    )
    saved = SavedModel(str(path), False)
    model_checks.check_kind(str(path), saved.config)
    return model_checks.check_policy(config, saved)


def assert_scores_as(policy, model):
    (group,) = GROUPS
    expected, _ = plain_scores(model, group.prompt_ids, group.responses[0].token_ids)
    actual = policy.score(Batch.of(GROUPS), TokenBudget(), HEAD).logprobs
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def assert_same_weights(model, expected):
    ours, theirs = dict(named_weights(model)), dict(expected.named_parameters())
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name].float(), theirs[name]) for name in ours)


@pytest.mark.parametrize("family", [*FAMILIES, *VISION_FAMILIES])
def test_a_model_as_transformers_saves_it_passes_without_a_word(
    model_folder, vision_folder, no_weights, family
):
    path = (model_folder if family in FAMILIES else vision_folder)(family)
    assert warnings_on(path) == [] and SavedModel(path, False).changes == {}


@either_way
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_head_of_its_own_is_kept_whatever_the_config_says(tmp_path, model_folder, family, loader):
    path, meant = shutil.copytree(model_folder(family), tmp_path / "model"), plain_model(model_folder(family))
    configure(path, tie_word_embeddings=True)
    assert "head of its own" in warnings_on(path)[0]
    model = loader(path).model
    assert fingerprint(model) == fingerprint(plain_model(path))
    assert_same_weights(model, meant)
    # As the final model is written.
    blank = blank_model(model.config, torch.float32, False)
    write_pretrained(
        blank, named_weights(model), model.generation_config, tmp_path / "final", layout_of(model)
    )
    assert not load_config(str(tmp_path / "final"), False).tie_word_embeddings
    assert_same_weights(plain_model(tmp_path / "final"), meant)
    # As vLLM is started and filled.
    assert _config_changes(SavedModel(str(path), False), type(model).__name__, 9) == {
        "tie_word_embeddings": False
    }
    synced = list(as_in_a_file(load_meta_model(str(path), False), meant.named_parameters()))
    (head,) = (weight for name, weight in synced if name == "lm_head.weight")
    assert torch.equal(head, meant.lm_head.weight)


@pytest.mark.parametrize("says_tied", [False, True], ids=["as written now", "as the release wrote it"])
def test_a_checkpoint_exports_a_head_of_its_own(tmp_path, folder, says_tied):
    configure(folder, tie_word_embeddings=True)
    model = load(folder).model
    write_tensors(
        {"model": {name: tensor.detach() for name, tensor in model.named_parameters()}}, tmp_path / "role"
    )
    model.config.tie_word_embeddings |= says_tied
    write_description(model, tmp_path / "role" / DESCRIPTION)
    export_checkpoint(tmp_path / "role", tmp_path / "out", torch.float32, torch.float32, False)
    assert_same_weights(plain_model(tmp_path / "out"), model)


def test_an_adapter_is_merged_into_a_model_with_a_head_of_its_own(tmp_path, folder):
    adapted = get_peft_model(plain_model(folder), LoraConfig(r=2, init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "role" / lora.ADAPTER)
    configure(folder, tie_word_embeddings=True)
    base = load(folder).model
    write_description(base, tmp_path / "role" / DESCRIPTION)
    export_merged(tmp_path / "role", base, tmp_path / "out", torch.float32)
    assert_scores_as(load(tmp_path / "out"), adapted)


@either_way
@pytest.mark.parametrize("keeps_embedding", [True, False])
def test_a_tied_weight_may_be_stored_under_either_name_or_both(tmp_path, loader, keeps_embedding):
    meant = plain_model(save_tiny_model(tmp_path, tie_word_embeddings=True))
    table = meant.lm_head.weight.detach()
    put(tmp_path, {"lm_head.weight": table.clone(), EMBEDDING: table.clone() if keeps_embedding else None})
    assert warnings_on(tmp_path) == []
    assert_same_weights(loader(tmp_path).model, meant)


@either_way
def test_a_head_that_is_a_rounded_copy_of_the_embedding_is_tied(tmp_path, loader):
    meant = plain_model(save_tiny_model(tmp_path, tie_word_embeddings=True))
    put(tmp_path, {"lm_head.weight": meant.lm_head.weight.detach().bfloat16()})
    assert warnings_on(tmp_path) == []
    model = loader(tmp_path).model
    assert model.config.tie_word_embeddings and model.lm_head.weight is model.get_input_embeddings().weight
    assert model.all_tied_weights_keys == meant.all_tied_weights_keys
    assert_same_weights(model, meant)


def test_a_base_model_is_a_policy_if_its_head_is_tied(tmp_path):
    path = save_tiny_model(tmp_path, auto_class=AutoModel, tie_word_embeddings=True)
    assert warnings_on(path) == []
    assert_scores_as(load(path), plain_model(path))
    changes = _config_changes(SavedModel(path, False), "LlamaForCausalLM", 9)
    assert changes == {"architectures": ["LlamaForCausalLM"]}


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_critic_needs_no_output_head(tmp_path, family):
    path = save_tiny_model(tmp_path, auto_class=AutoModel, **FAMILIES[family])
    assert model_checks.check_critic(path, False, tiny_config(), tiny_tokenizer()) == []
    expected = AutoModel.from_pretrained(path)
    for critic in (
        ValueModel.load(path, torch.float32, CPU, False),
        load_unconverted(path, torch.float32, False, ValueModel),
    ):
        del critic.model.value_head
        assert_same_weights(critic.model, expected)


@either_way
@pytest.mark.parametrize(
    "wrap",
    [
        "_orig_mod.{}".format,
        "module.{}".format,
        "module._orig_mod.{}".format,
        "base_model.model.{}".format,
        "pretrained_model.{}".format,
        lambda name: name.replace(".self_attn.", "._checkpoint_wrapped_module.self_attn."),
    ],
)
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_the_names_of_wrappers_are_taken_off(tmp_path, model_folder, family, wrap, loader):
    path = shutil.copytree(model_folder(family), tmp_path / "model")
    names = load_file(path / WEIGHTS).keys()
    rewrite(path, lambda tensors: {wrap(name): tensor for name, tensor in tensors.items()})
    assert warnings_on(path) == []
    model = loader(path).model
    assert_same_weights(model, plain_model(model_folder(family)))
    assert dict(as_in_a_file(model, model.named_parameters())).keys() == names


@pytest.mark.parametrize(
    ("name", "settings", "warns"),
    [
        ("v_head.summary.weight", {}, True),
        ("model.vision_tower.layers.0.weight", {}, True),
        ("mtp.layers.0.mlp.up_proj.weight", {}, True),
        ("model.layers.2.eh_proj.weight", {}, True),
        ("model.layers.2.mlp.up_proj.weight", {"num_nextn_predict_layers": 1}, True),
        (f"{Q}.bias", {}, True),
        ("model.layers.0.self_attn.rotary_emb.inv_freq", {}, False),
    ],
)
def test_tensors_that_change_no_result_are_left_out(folder, model_folder, name, settings, warns):
    put(folder, {name: torch.zeros(32) if name.endswith("bias") else torch.ones(32)})
    configure(folder, **settings)
    assert [name in warning for warning in warnings_on(folder)] == [True] * warns
    assert_same_weights(load(folder).model, plain_model(model_folder()))


@either_way
@pytest.mark.parametrize("tied", [False, True])
def test_a_resized_embedding_decides_the_vocabulary(tmp_path, loader, tied):
    meant = plain_model(save_tiny_model(tmp_path, vocab_size=VOCABULARY + 3, tie_word_embeddings=tied))
    configure(tmp_path, vocab_size=VOCABULARY)
    assert f"{VOCABULARY + 3} rows" in warnings_on(tmp_path)[0]
    model = loader(tmp_path).model
    assert model.config.vocab_size == VOCABULARY + 3
    assert_same_weights(model, meant)


@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen2_moe"])
def test_no_weight_of_a_file_in_two_precisions_is_rounded_for_sharding(tmp_path, model_folder, family):
    path = shutil.copytree(model_folder(family), tmp_path / "model")
    rewrite(
        path,
        lambda tensors: {n: tensor if n == EMBEDDING else tensor.bfloat16() for n, tensor in tensors.items()},
    )
    assert_same_weights(LOADERS["for sharding"](path).model, plain_model(path))


def as_bin(folder, change=lambda tensor: tensor):
    tensors = {name: change(tensor.clone()) for name, tensor in load_file(folder / WEIGHTS).items()}
    torch.save(tensors, folder / "pytorch_model.bin")


def as_hub_cache(folder, others=(), current="abc"):
    files = list(folder.iterdir())
    for name in ("blobs", "refs", "snapshots/abc", *(f"snapshots/{other}" for other in others)):
        (folder / name).mkdir(parents=True)
    for file in files:
        (folder / "snapshots/abc" / file.name).symlink_to(file.rename(folder / "blobs" / file.name))
    if current:
        (folder / "refs/main").write_text(current)


def empty(folder, *files, keep=()):
    for file in folder.iterdir():
        if file.name not in keep:
            file.unlink()
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


CLEAR = {
    "shards": in_shards,
    "a file and shards of one save": lambda f: in_shards(f, keep_single=True),
    "an index left over": lambda f: [shard.unlink() for shard in in_shards(f, keep_single=True)],
    "a shard left over": lambda f: (in_shards(f), (f / "model-00001-of-00009.safetensors").touch()),
    "only a .bin": lambda f: (as_bin(f), (f / WEIGHTS).unlink()),
    "a .bin in another precision": lambda f: as_bin(f, torch.Tensor.half),
    "a .bin that was never fetched": lambda f: (f / "pytorch_model.bin").write_text(LFS_POINTER),
    "other formats beside it": lambda f: [(f / n).touch() for n in ("a.gguf", "consolidated.safetensors")],
    "the hub's cache": lambda f: as_hub_cache(f, ["000", "fff"]),
    "the hub's cache of one commit": lambda f: as_hub_cache(f, current=None),
    "a wrong precision in the config": lambda f: configure(f, dtype=None, torch_dtype="float16"),
    "dropout": lambda f: configure(f, attention_dropout=0.5),
    "another machine's kernel": lambda f: configure(f, attn_implementation="flash_attention_2"),
    "another trainer's outputs": lambda f: configure(f, return_dict=False, use_cache=False),
    "both spellings of rope, alike": lambda f: configure(f, rope_theta=10000, rope_scaling=None),
}


@either_way
@pytest.mark.parametrize("case", CLEAR)
def test_a_folder_with_one_reading_loads_as_that_model(folder, model_folder, case, loader):
    CLEAR[case](folder)
    assert warnings_on(folder) == []
    assert_scores_as(loader(folder), plain_model(model_folder()))


def test_a_mixture_that_was_trained_with_a_balancing_loss_samples(tmp_path):
    path = save_tiny_model(tmp_path, **FAMILIES["qwen2_moe"])
    meant = plain_model(path)
    configure(path, output_router_logits=True, use_cache=False)
    engine = TorchEngine(load(path), frozenset(), EngineLimits(4, 64, 2**30))
    engine.load_weights(meant.named_parameters(), 0)
    (response,) = generate(engine, [GroupRequest([5, 6, 7], (0,))], SamplingParams(1, 4))[0].responses
    expected, _ = plain_scores(meant, [5, 6, 7], response.token_ids)
    torch.testing.assert_close(torch.tensor(response.logprobs), flat([expected]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("beside_the_new", [False, True])
def test_the_old_spelling_of_rope_gives_the_same_model(tmp_path, beside_the_new):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
    meant = plain_model(save_tiny_model(tmp_path, rope_parameters=rope))
    new = {"rope_type": "default", "rope_theta": 500.0} if beside_the_new else None
    configure(tmp_path, rope_parameters=new, rope_theta=500.0, rope_scaling={"type": "linear", "factor": 4.0})
    assert_scores_as(load(tmp_path), meant)


def unmerged(folder):
    tensors = get_peft_model(plain_model(folder), LoraConfig(r=2)).state_dict()
    rewrite(folder, lambda _: {name: tensor.clone() for name, tensor in tensors.items()})


def from_verls_merger(folder):
    adapter_of(folder, folder / "lora_adapter")
    file = folder / "lora_adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": None}))


def twice(folder):
    first, last, *_ = in_shards(folder)
    name, tensor = load_file(first).popitem()
    save_file({n: tensor.clone() for n, tensor in load_file(last).items()} | {name: tensor + 1}, last)


ONES = torch.ones(32)
REFUSED = {
    "no head": (lambda f: put(f, {"lm_head.weight": None}), "without its output head.*tie_word_embeddings"),
    "a base model": (lambda f: save_tiny_model(f, auto_class=AutoModel), "without its output head"),
    "a classifier": (lambda f: save_tiny_model(f, **CLASSIFIER), "scores and not text"),
    "a tied classifier": (
        lambda f: save_tiny_model(f, tie_word_embeddings=True, **CLASSIFIER),
        "scores and not text",
    ),
    "an adapter": (lambda f: (adapter_of(f, f), empty(f, keep=["adapter_config.json"])), "is an adapter"),
    "an adapter and a config": (lambda f: (adapter_of(f, f), (f / WEIGHTS).unlink()), "lora_adapter_path"),
    "an adapter beside weights": (lambda f: adapter_of(f, f), "may or may not have the adapter merged"),
    "PEFT's layers": (unmerged, "PEFT's layers.*merge_and_unload"),
    "verl's LoRA export": (from_verls_merger, "still apart in lora_adapter"),
    "an unknown prefix": (
        lambda f: rewrite(f, lambda tensors: {f"net.{name}": tensor for name, tensor in tensors.items()}),
        r"lacks 21 .* holds 21 others, such as net\.",
    ),
    "more layers": (lambda f: configure(f, num_hidden_layers=1), r"model\.layers\.1\..* no place"),
    "fewer layers": (lambda f: configure(f, num_hidden_layers=3), r"lacks 9 .* model\.layers\.2\."),
    "a bias": (lambda f: put(f, {f"{Q}.bias": ONES}), r"q_proj\.bias, .* no place"),
    "a head's bias": (lambda f: put(f, {"lm_head.bias": ONES}), r"lm_head\.bias, .* no place"),
    "another family": (
        lambda f: put(f, {"model.layers.0.self_attn.q_norm.weight": ONES}),
        r"q_norm\.weight, .* no place",
    ),
    "another width": (lambda f: configure(f, intermediate_size=64), r"as \[32, 48\], but .* \[32, 64\]"),
    "only the embedding resized": (
        lambda f: put(f, {EMBEDDING: torch.ones(300, 32)}),
        r"embed_tokens\.weight as \[300, 32\]",
    ),
    "an expert too few": (
        lambda f: (
            save_tiny_model(f, **FAMILIES["olmoe"]),
            put(f, {"model.layers.0.mlp.experts.5.down_proj.weight": None}),
        ),
        "experts that do not make up",
    ),
    "ZeRO-3": (lambda f: put(f, {f"{Q}.weight": torch.ones(0)}), "without gathering"),
    "a quantised config": (lambda f: configure(f, quantization_config={"quant_method": "awq"}), "quantised"),
    "fp8": (lambda f: put(f, {f"{Q}.weight": torch.ones(32, 32).to(torch.float8_e4m3fn)}), "quantised"),
    "bitsandbytes": (lambda f: put(f, {f"{Q}.weight": torch.ones(512, 1).byte()}), "quantised"),
    "GPTQ or AWQ": (lambda f: put(f, {f"{Q}.weight": None, f"{Q}.qweight": ONES.int()}), "quantised"),
    "a file and shards of two saves": (
        lambda f: (in_shards(f, keep_single=True), put(f, {"model.norm.weight": 2 * ONES})),
        "model.safetensors and model.safetensors.index.json are from different saves",
    ),
    "a .bin of another save": (
        lambda f: as_bin(f, lambda tensor: tensor * 1.001),
        "bin are from different saves",
    ),
    "a tensor in two shards": (twice, "hold different values"),
    "a missing shard": (lambda f: in_shards(f)[1].unlink(), "missing, such as model-00002"),
    "no index": (lambda f: (in_shards(f), (f / f"{WEIGHTS}.index.json").unlink()), "index .* is missing"),
    "a cut shard": (
        lambda f: (file := in_shards(f)[1]).write_bytes(file.read_bytes()[:-9]),
        "model-00002.* is damaged or incomplete",
    ),
    "an LFS pointer": (lambda f: (f / WEIGHTS).write_text(LFS_POINTER), "git lfs pull"),
    "a dead link": (lambda f: (as_hub_cache(f), (f / "blobs" / WEIGHTS).unlink()), "file that is gone"),
    "several snapshots": (lambda f: as_hub_cache(f, ["fff"], current=None), "2 snapshots"),
    "no weights": (lambda f: (f / WEIGHTS).unlink(), "holds no weights"),
    "GGUF": (lambda f: empty(f, "model-Q4.gguf"), "GGUF"),
    "GGUF and a config": (lambda f: empty(f, "model-Q4.gguf", keep=["config.json"]), "GGUF"),
    "verl's step": (lambda f: empty(f, "actor/model_world_size_2_rank_0.pt"), "verl.model_merger"),
    "verl's description": (
        lambda f: ((f / WEIGHTS).unlink(), (f.parent / "model_world_size_2_rank_0.pt").touch()),
        "verl.model_merger",
    ),
    "our checkpoint": (lambda f: empty(f, "checkpoint.json"), "cohort export"),
    "our run": (lambda f: empty(f, "final_model/config.json"), "Its model is .*final_model"),
    "DeepSpeed's": (lambda f: empty(f, "zero_to_fp32.py", keep=["config.json"]), "DeepSpeed"),
    "a trainer's output": (lambda f: empty(f, "checkpoint-50/config.json"), "such as .*checkpoint-50"),
    "two bases of rope": (lambda f: configure(f, rope_theta=5e5), "rope_theta=500000.0, but 10000.0"),
    "YaRN added in the old spelling": (
        lambda f: configure(
            f,
            rope_parameters={"rope_type": "default", "rope_theta": 1e6},
            rope_scaling={"type": "yarn", "factor": 4.0},
        ),
        "rope_scaling, which would undo rope_theta",
    ),
}
# The others are about what a policy must be, which only the plan knows.
_ALSO_AT_LOADING = REFUSED.keys() - {
    "a classifier",
    "a tied classifier",
    "verl's LoRA export",
    "a quantised config",
}


@pytest.mark.parametrize("case", REFUSED)
def test_any_other_folder_is_refused_before_its_weights_load(folder, request, case):
    spoil, cause = REFUSED[case]
    spoil(folder)
    request.getfixturevalue("no_weights")
    with pytest.raises((UserError, WorkerError), match=cause):
        warnings_on(folder)
    for loader in LOADERS.values() if case in _ALSO_AT_LOADING else ():
        with pytest.raises(WorkerError, match=cause):
            loader(folder)


def test_a_file_is_no_model(folder):
    (folder / "model.gguf").touch()
    for name, cause in (("model.gguf", "GGUF"), (WEIGHTS, "is a file"), ("config.json", "is a file")):
        with pytest.raises(WorkerError, match=cause):
            load_config(str(folder / name), False)


def test_verls_lora_export_needs_its_adapter_named_and_its_alpha(folder):
    from_verls_merger(folder)
    assert warnings_on(folder, adapter=str(folder / "lora_adapter")) == []
    file = folder / "lora_adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"lora_alpha": 0}))
    with pytest.raises(WorkerError, match="lora_alpha=0"):
        lora.read_config(str(file.parent))


@either_way
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("family", ["llama", "olmoe"])
def test_weights_that_are_not_finite_are_named(tmp_path, model_folder, family, value, loader):
    path = shutil.copytree(model_folder(family), tmp_path / "model")
    name = max(name for name in load_file(path / WEIGHTS) if "down_proj" in name)
    rewrite(path, lambda tensors: tensors | {name: tensors[name].index_fill(1, torch.tensor(7), value)})
    with pytest.raises(WorkerError, match=r"down_proj.* NaN or infinity"):
        loader(path)


def test_a_tokenizer_may_be_larger_than_its_model_but_for_its_end_token():
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<new>"})
    model_checks.check_end_token("model", tiny_config(), tokenizer)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    with pytest.raises(UserError, match=f"token {VOCABULARY + 1}, but .* only {VOCABULARY}"):
        model_checks.check_end_token("model", tiny_config(), tokenizer)


def test_a_critic_must_know_the_policys_tokens_and_fit_its_config(tmp_path):
    def check(path):
        return model_checks.check_critic(path, False, tiny_config(vocab_size=300), tiny_tokenizer())

    path = save_tiny_model(tmp_path / "judge", **CLASSIFIER)
    assert check(path) == []
    configure(path, num_hidden_layers=1)
    with pytest.raises(UserError, match=r"critic\.model\.path=.* no place"):
        check(path)
    with pytest.raises(UserError, match="knows only 200 tokens"):
        check(save_tiny_model(tmp_path / "few", vocab_size=200))


def check_reward_model(path, engine="torch", **options):
    model = RewardModel.read(str(path), False, None, VOCABULARY, "reward.reward_model")
    settings = EngineSettings(engine, "rollout", torch.float32, 4, 64, 0.2, False, 1, options)
    return model_checks.check_reward_model(RewardSettings(model, CPU, settings))


@pytest.mark.parametrize("engine", ["torch", "vllm"])
@pytest.mark.parametrize("case", ["an adapter beside weights", "more layers", "fp8", "an LFS pointer"])
def test_a_reward_model_is_refused_in_the_same_way(tmp_path, case, engine):
    save_tiny_model(tmp_path, **CLASSIFIER)
    assert check_reward_model(tmp_path, engine) == []
    spoil, cause = REFUSED[case]
    spoil(tmp_path)
    with pytest.raises((UserError, WorkerError), match=cause):
        check_reward_model(tmp_path, engine)


def test_a_reward_model_needs_its_head_and_on_vllm_its_plain_names(tmp_path):
    save_tiny_model(tmp_path, **CLASSIFIER)
    rewrite(tmp_path, lambda tensors: {f"module.{name}": tensor for name, tensor in tensors.items()})
    assert check_reward_model(tmp_path) == []
    with pytest.raises(UserError, match="vLLM does not take"):
        check_reward_model(tmp_path, "vllm")
    put(tmp_path, {"module.score.weight": None})
    with pytest.raises(UserError, match=r"lacks 1 .* score\.weight"):
        check_reward_model(tmp_path)
