import random

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from reward.models.classifier import ModelReward
from reward.records import DataRow, Sample
from tests.tiny import BOS, EOS, FAMILIES, PAD, VOCABULARY, save_tiny_model, tiny_tokenizer
from workers.errors import WorkerError
from workers.ranks import Ranks
from workers.reward_model.config import RewardModel
from workers.reward_model.shared_prompt import runs_with_a_prefix
from workers.reward_model.worker import RewardSettings, RewardWorker
from workers.settings import EngineSettings

MODELS = {
    "llama": ("llama", {}),
    "llama without padding": ("llama", {"pad_token_id": None}),
    "llama padded with the end token": ("llama", {"pad_token_id": EOS}),
    "llama that also attends to later tokens": ("llama", {"is_causal": False}),
    "qwen3": ("qwen3", {}),
    "gpt2 without padding": ("gpt2", {"pad_token_id": None}),
    "bert": ("bert", {}),
    "distilbert": ("distilbert", {"hidden_dim": 48}),
    "roberta": ("roberta", {}),
    "convbert, which sees padding": ("convbert", {"embedding_size": 32}),
}
LABELS = {0: "bad", 1: "good", 2: "0"}


def save_classifier(folder, model_type="llama", **settings):
    tokenizer = tiny_tokenizer()
    tokenizer.padding_side = "left"
    settings = settings if "id2label" in settings else {"num_labels": 1, **settings}
    return save_tiny_model(folder, model_type, tokenizer, AutoModelForSequenceClassification, **settings)


def described(path, label=None):
    return RewardModel.read(path, False, label, VOCABULARY, "reward.reward_model")


def worker(path, label=None, max_tokens=4096, max_sequences=999):
    engine = EngineSettings(
        "torch", "reward.reward_model.rollout", torch.float32, max_sequences, max_tokens, 1, True
    )
    return RewardWorker(RewardSettings(described(path, label), torch.device("cpu"), engine), Ranks()).score


def logits_alone(path, rows, label=0):
    """Eagerly, since the default kernel leaves out Gemma 2's cap on attention scores."""
    model = AutoModelForSequenceClassification.from_pretrained(path, attn_implementation="eager")
    with torch.no_grad():
        return [model(torch.tensor([row])).logits[0, label].item() for row in rows]


def varied_rows():
    rng = random.Random(0)
    endings = [[], [EOS], [PAD], [EOS, EOS], [BOS], [EOS, 9, EOS]]
    bodies = ([BOS, *rng.choices(range(VOCABULARY), k=length)] for length in (5, 30, 0, 12, 12, 21))
    return [body + ending for body, ending in zip(bodies, endings, strict=True)]


@pytest.mark.parametrize("name", MODELS)
def test_a_score_is_the_standalone_logit_however_it_is_batched(tmp_path, name):
    model_type, settings = MODELS[name]
    path, rows = save_classifier(tmp_path, model_type, **settings), varied_rows()
    expected = logits_alone(path, rows)
    assert len(set(expected)) == len(rows)
    for limits in ({}, {"max_tokens": 50}, {"max_tokens": 1}, {"max_sequences": 4}):
        model = worker(path, **limits)
        assert model(rows) == pytest.approx(expected, abs=2e-5)
        assert model(rows[::-1]) == pytest.approx(expected[::-1], abs=2e-5)
    assert model([]) == []


def test_without_a_padding_token_every_token_can_end_a_row(tmp_path):
    path = save_classifier(tmp_path, pad_token_id=None, num_hidden_layers=1)
    rows = [[BOS] * (1 + token % 2) + [token] for token in range(VOCABULARY)]
    assert worker(path)(rows) == pytest.approx(logits_alone(path, rows), abs=2e-5)


def watched(model):
    """Also returns the shapes of the passes that it will make."""
    shapes, network = [], model.__self__._engine._network
    network.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape))
    return model, shapes


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_moe"])
def test_a_decoder_reads_each_prompt_once(tmp_path, family):
    path, rng = save_classifier(tmp_path, **FAMILIES[family]), random.Random(0)
    system = [BOS, *rng.choices(range(5, VOCABULARY), k=4)]
    prompts = [[*system, first, *rng.choices(range(5, VOCABULARY), k=34)] for first in (10, 11)]
    rows = [[*prompt, first, 7, EOS] for first in (20, 21, 22) for prompt in prompts]
    for limits, passes in (({}, [98]), ({"max_tokens": 60}, [49, 49]), ({"max_sequences": 2}, [46, 46, 86])):
        model, shapes = watched(worker(path, **limits))
        assert model(rows) == pytest.approx(logits_alone(path, rows), abs=2e-5)
        assert shapes == [(1, tokens) for tokens in passes]
    # Equal inputs, one that begins another, and one of a single token.
    rows += [rows[0], rows[1][:-1], prompts[0], [BOS]]
    assert worker(path)(rows) == pytest.approx(logits_alone(path, rows), abs=2e-5)


def test_a_lone_input_costs_later_groups_none_of_their_sharing():
    groups = [[BOS, *[prompt] * 30, response, EOS] for prompt in (11, 12) for response in (20, 21, 22)]
    assert runs_with_a_prefix([[BOS, 10, EOS], *groups]) == [([0], 0), ([1, 2, 3], 31), ([4, 5, 6], 31)]


@hypothesis.settings(derandomize=True, deadline=None)
@hypothesis.given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=6), max_size=7))
def test_runs_save_as_much_as_any_cut_of_the_sorted_inputs(inputs):
    def most_saved(rows):
        def shared(run):
            return max(k for k in range(min(map(len, run))) if all(row[:k] == run[0][:k] for row in run))

        sizes = range(1, len(rows) + 1)
        return max(((size - 1) * shared(rows[:size]) + most_saved(rows[size:]) for size in sizes), default=0)

    runs = runs_with_a_prefix(inputs)
    assert sorted(index for members, _ in runs for index in members) == list(range(len(inputs)))
    for members, length in runs:
        assert len({tuple(inputs[index][:length]) for index in members}) == 1
        assert all(len(inputs[index]) > length for index in members)
    assert sum((len(members) - 1) * length for members, length in runs) == most_saved(sorted(inputs))


def test_padded_batches_keep_within_both_limits(tmp_path):
    model, shapes = watched(worker(save_classifier(tmp_path, "bert"), max_tokens=20, max_sequences=3))
    model([[BOS] * length for length in (2, 9, 25, 2, 10, 3, 2)])
    assert shapes == [(1, 25), (2, 10), (3, 3), (1, 2)]


def test_the_global_random_state_is_untouched(tmp_path):
    path = save_classifier(tmp_path, "bert")
    before = torch.get_rng_state()
    worker(path)(varied_rows())
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("label", "index"), [("good", 1), (1, 1), ("1", 1), (0, 0), ("0", 2)])
def test_a_label_is_picked_by_name_or_index(tmp_path, label, index):
    path, rows = save_classifier(tmp_path, id2label=LABELS), varied_rows()
    assert worker(path, label)(rows) == pytest.approx(logits_alone(path, rows, index), abs=2e-5)


@pytest.mark.parametrize("label", [None, "great", 3, -1])
def test_a_missing_or_unknown_label_lists_the_labels(tmp_path, label):
    with pytest.raises(WorkerError, match=r"reward\.reward_model\.label .*0: bad, 1: good, 2: 0"):
        described(save_classifier(tmp_path, id2label=LABELS), label)


def test_a_language_model_is_refused_before_its_weights_load(tmp_path):
    with pytest.raises(WorkerError, match=r"LlamaForCausalLM.*sequence classifier"):
        described(save_tiny_model(tmp_path))


def test_construction_reads_no_weights(tmp_path):
    path = save_classifier(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert described(path).label == 0
    with pytest.raises(WorkerError, match="weights"):
        worker(path)


@pytest.mark.parametrize(("model_type", "limit"), [("llama", 16), ("bert", 16), ("roberta", 15)])
def test_the_position_limit_is_usable_and_enforced(tmp_path, model_type, limit):
    path = save_classifier(tmp_path, model_type, max_position_embeddings=16)
    model, row = worker(path), [9] * limit
    assert described(path).max_length == limit
    assert model([row]) == pytest.approx(logits_alone(path, [row]), abs=2e-5)
    with pytest.raises(WorkerError, match=rf"reward\.reward_model\.max_length to {limit}"):
        model([[*row, 9]])


def rewards(path, texts, label=None):
    tokenizer, limit = AutoTokenizer.from_pretrained(path), described(path, label).max_length
    reward = ModelReward(tokenizer, worker(path, label), name="judge", max_length=limit)
    data_row = DataRow("chat", "How was it?", None, {}, "row 1")
    reward.check([data_row])
    return [score.value for score in reward.score([Sample(data_row, text, text) for text in texts])]


def test_a_chat_model_scores_as_its_model_card_would(tmp_path):
    path, texts = save_classifier(tmp_path), ["Fine.", "", "Très bien, merci beaucoup."]
    chats = [[{"role": "user", "content": "How was it?"}, {"role": "assistant", "content": t}] for t in texts]
    rows = AutoTokenizer.from_pretrained(path).apply_chat_template(chats, return_dict=True)["input_ids"]
    assert rewards(path, texts) == pytest.approx(logits_alone(path, rows), abs=2e-5)


@pytest.mark.hub
def test_a_public_sentiment_classifier():
    path = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = ["What a lovely day, thank you so much!", "That was dreadful.", ""]
    with pytest.raises(WorkerError, match="0: NEGATIVE, 1: POSITIVE"):
        described(path)
    scores = rewards(path, texts, "POSITIVE")
    rows = AutoTokenizer.from_pretrained(path)(texts)["input_ids"]
    assert scores == pytest.approx(logits_alone(path, rows, 1), abs=1e-4)
    assert scores[0] > 1 > -1 > scores[1]
    assert described(path, 1).max_length == 512
