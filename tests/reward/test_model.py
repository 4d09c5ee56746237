import pytest

from reward.errors import RewardError
from reward.models.classifier import ModelReward
from reward.records import DataRow, Sample, Score
from tests.tiny import BOS, tiny_tokenizer

# In the styles of Llama 3, Qwen, Mistral and Gemma, with the text that each makes of ("Hi", " Hello ").
TEMPLATES = {
    "headers": (
        "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n\n{{ m.content | trim }}<|end|>"
        "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant{% endif %}",
        "<s><|turn|>user\n\nHi<|end|><|turn|>assistant\n\nHello<|end|>",
    ),
    "chatml": (
        "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}",
        "<|turn|>user\nHi<|end|>\n<|turn|>assistant\n Hello <|end|>\n",
    ),
    "instruct": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}",
        "<s>[INST] Hi [/INST] Hello </s>",
    ),
    "alternating": (
        "{{ bos_token }}{% for m in messages %}{% if (m.role == 'user') != (loop.index0 is even) %}"
        "{{ raise_exception('Roles must alternate') }}{% endif %}"
        "<|turn|>{{ m.role | replace('assistant', 'model') }}\n{{ m.content | trim }}<|end|>\n{% endfor %}",
        "<s><|turn|>user\nHi<|end|>\n<|turn|>model\nHello<|end|>\n",
    ),
}
every_template = pytest.mark.parametrize("style", TEMPLATES)
with_and_without_start = pytest.mark.parametrize("adds_bos", [True, False])


def data_row(prompt, row=3):
    return DataRow("chat", prompt, None, {}, f"train.jsonl row {row}")


def chat(*roles):
    return [{"role": role, "content": "Hi"} for role in roles]


def model_reward(tokenizer, score_ids=None, max_length=None):
    return ModelReward(tokenizer, score_ids, name="judge", max_length=max_length)


def model_input(tokenizer, prompt, text, raw_text=None, max_length=None):
    """The ids that reach the model, and whether they were reported as truncated."""
    seen = []
    reward = model_reward(tokenizer, lambda ids: seen.extend(ids) or [0.0], max_length)
    (score,) = reward.score([Sample(data_row(prompt), text, raw_text or text)])
    return seen[0], score.parts["rm_truncated"]


@every_template
@with_and_without_start
@pytest.mark.parametrize("prompt", ["Hi", chat("user")])
def test_the_chat_is_rendered_with_one_start_token_where_expected(style, adds_bos, prompt):
    template, text = TEMPLATES[style]
    tokenizer = tiny_tokenizer(template, adds_bos=adds_bos)
    ids, truncated = model_input(tokenizer, prompt, " Hello ")
    assert tokenizer.decode(ids) == ("<s>" + text.removeprefix("<s>") if adds_bos else text)
    assert not truncated


def test_a_start_token_in_the_prompt_is_not_doubled():
    tokenizer = tiny_tokenizer("{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}")
    assert tokenizer.decode(model_input(tokenizer, "<s>Hi", "!")[0]) == "<s>Hi!"


def test_a_template_gets_the_special_tokens_of_the_response():
    tokenizer = tiny_tokenizer()
    assert tokenizer.decode(model_input(tokenizer, "Hi", "ab", "a<|turn|>b")[0]).endswith("a<|turn|>b</s>")


@with_and_without_start
def test_without_a_template_the_response_is_read_alone(adds_bos):
    tokenizer = tiny_tokenizer(None, adds_bos=adds_bos)
    assert model_input(tokenizer, "Hi", "ab", "a<|turn|>b")[0] == tokenizer("ab")["input_ids"]
    assert model_input(tokenizer, "Hi", "")[0] == [BOS]
    assert "response alone" in model_reward(tokenizer).name


@every_template
@with_and_without_start
@pytest.mark.parametrize("response", ["Yes, twice", "No", ""])
def test_only_the_start_of_the_prompt_is_ever_truncated(style, adds_bos, response):
    tokenizer = tiny_tokenizer(TEMPLATES[style][0], adds_bos=adds_bos)
    prompt = f"Say: {response}"
    whole, _ = model_input(tokenizer, prompt, response)
    start = [BOS] if whole[0] == BOS else []
    ending = {"headers": "<|end|>", "instruct": "</s>"}.get(style, "<|end|>\n")
    shortest = len(start) + len(tokenizer.encode(response + ending, add_special_tokens=False))

    assert model_input(tokenizer, prompt, response, max_length=len(whole)) == (whole, False)
    for limit in (len(whole) - 1, shortest):
        expected = start + whole[len(start) - limit :]
        assert model_input(tokenizer, prompt, response, max_length=limit) == (expected, True)
    with pytest.raises(RewardError, match=rf"row 3 takes {shortest} tokens.*data\.max_response_length"):
        model_input(tokenizer, prompt, response, max_length=shortest - 1)


def test_without_a_template_a_long_response_is_refused():
    with pytest.raises(RewardError, match=r"takes 11 tokens.*at most 10"):
        model_input(tiny_tokenizer(None), "Hi", "x" * 10, max_length=10)


def test_check_finds_the_row_that_the_template_rejects():
    reward = model_reward(tiny_tokenizer(TEMPLATES["alternating"][0]))
    accepted = [data_row("Hi"), data_row(chat("user", "assistant", "user"))]
    reward.check(accepted)
    with pytest.raises(RewardError, match=r"row 9: .*judge rejects.*Roles must alternate"):
        reward.check([*accepted, data_row(chat("user", "user", "user"), row=9)])


def test_check_refuses_a_template_that_drops_the_response():
    with pytest.raises(RewardError, match="leaves the response out"):
        model_reward(tiny_tokenizer("{{ messages[0].content }}")).check([data_row("Hi")])


def test_check_refuses_a_limit_that_no_response_fits():
    with pytest.raises(RewardError, match=r"reward\.reward_model\.max_length"):
        model_reward(tiny_tokenizer(), max_length=2).check([data_row("Hi")])


def test_scores_are_raw_and_in_order():
    reward = model_reward(tiny_tokenizer(None), lambda ids: [10.0 * (len(row) - 3) for row in ids])
    scores = reward.score([Sample(data_row("Hi"), text, text) for text in ("abc", "a", "ab")])
    assert scores == [Score(value, {"rm_truncated": False}) for value in (10, -10, 0)]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([0.0, float("nan")], "judge returned nan .*row 2"),
        ([float("inf"), 0.0], "judge returned inf .*row 1"),
        ([0.0], "1 scores for 2 responses"),
    ],
)
def test_a_bad_result_is_never_a_score(values, message):
    reward = model_reward(tiny_tokenizer(), lambda ids: values)
    with pytest.raises(RewardError, match=message):
        reward.score([Sample(data_row("Hi", row), "a", "a") for row in (1, 2)], fail_fast=True)


@pytest.mark.parametrize("shows_all", [True, False])
def test_tools_reach_the_template_and_what_it_leaves_out_is_warned_of(shows_all):
    start = "{% for m in messages if m.role != 'system' %}"
    if shows_all:
        start = "{% if tools %}{{ tools[0].name }}{% endif %}{% for m in messages %}"
    tokenizer, seen = tiny_tokenizer(start + "{{ m.content }}{% endfor %}"), []
    reward = model_reward(tokenizer, lambda ids: seen.extend(ids) or [0.0])
    with_tools = DataRow("chat", chat("user"), None, {}, "row 5", [{"name": "look_up"}])
    reward.check([data_row(chat("user")), data_row(chat("system", "user"), row=4), with_tools])
    lost = (
        []
        if shows_all
        else ["a message with the role 'system', as in train.jsonl row 4", "the tools, as in row 5"]
    )
    assert [warning.partition("leaves out ")[2].partition(". ")[0] for warning in reward.warnings()] == lost
    reward.score([Sample(with_tools, "Yes", "Yes")])
    assert ("look_up" in tokenizer.decode(seen[0])) == shows_all
