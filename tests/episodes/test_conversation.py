import json

import pytest

from tests.episodes.templates import QUESTION, TOOLS, cases, model
from trainer.base.errors import UserError
from trainer.episodes.messages import BadMessages
from workers.records import Response
from workers.sequences import Sequences

WITH_TOOLS = (
    "granite",
    "qwen2_5",
    "qwen3",
    "qwen3_coder",
    "qwen3_5_think",
    "nemotron_3_nano",
    "glm4moe",
    "gptoss",
)
CALL = '<tool_call>\n{"name": "join", "arguments": {"a": 1, "b": "x"}}\n</tool_call>'


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def result(text):
    return {"role": "tool", "content": text}


def calling(number):
    function = {"name": "join", "arguments": {"a": number, "b": "7"}}
    return assistant("") | {
        "reasoning_content": "Hm.",
        "tool_calls": [{"type": "function", "function": function}],
    }


class Episode:
    """Plays the engine, and keeps what it read."""

    def __init__(self, name, tools=None):
        self.model, self.tools, self.read = model(name), tools, []
        self.conversation = self.model.conversation(tools)

    def turn(self, messages, sampled, finish_reason="stop", stop=()):
        sampled = self.model.ids(sampled) if isinstance(sampled, str) else sampled
        context = self.conversation.context(messages, self.tools)
        self.read.append(context.token_ids)
        return self.conversation.record(
            context, sampled, [-1.0] * len(sampled), 0, finish_reason, stop
        ).message

    def sequences(self):
        """Also checks that each trained token has the context that the engine read."""
        turns = self.conversation.turns
        sequences = Sequences.of(
            self.conversation.context(QUESTION, self.tools).token_ids, Response(turns, "stop")
        )
        for (index, span), read, turn in zip(sequences.turns, self.read, turns, strict=True):
            assert sequences.token_ids[index][: span.stop] == [*read, *turn.token_ids]
        assert sum(map(sum, sequences.loss_masks())) == sum(len(turn.logprobs) for turn in turns)
        return [self.model.text(token_ids) for token_ids in sequences.token_ids]


@pytest.mark.parametrize("name", cases(*WITH_TOOLS))
def test_rounds_of_calls_are_one_sequence_that_reads_as_the_template_writes_it(name):
    episode, messages, plain = Episode(name, TOOLS), list(QUESTION), list(QUESTION)
    for number in range(3):
        message = episode.turn(messages, episode.model.written(plain, calling(number), TOOLS))
        (call,) = message["tool_calls"]
        assert (call["function"]["name"], message["content"]) == ("join", "")
        assert json.loads(call["function"]["arguments"]) == {"a": number, "b": "7"}
        assert episode.read[-1] == episode.model.ids(episode.model.renderer.render(plain, TOOLS))
        messages += [message, result(f"Result {number}")]
        plain += [calling(number), result(f"Result {number}")]
    assert len(episode.sequences()) == 1


@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize(
    "name", cases("granite", "smollm2", "qwen2_5", "llama3_1", "gemma3", "cohere2", "phi3_5", "glm4moe")
)
def test_a_dialogue_is_one_sequence_that_reads_as_the_template_writes_it(name, is_cut):
    episode, messages = Episode(name), list(QUESTION)
    for number in range(3):
        sampled = episode.model.written(messages, assistant(f"Answer {number}"))
        text_ids = sampled[: -2 if name == "cohere2" else -1]
        message = episode.turn(messages, text_ids if is_cut else sampled, "length" if is_cut else "stop")
        assert message == assistant(f"Answer {number}")
        assert episode.read[-1] == episode.model.ids(episode.model.renderer.render(messages, None))
        messages += [message, user("And then?")]
    assert len(episode.sequences()) == 1


@pytest.mark.hub
def test_sampled_ids_stay_though_the_tokenizer_would_choose_others():
    episode = Episode("granite", TOOLS)
    text = '<tool_call>{"arguments":{"b":"x","a":1},  "name":"join"}</tool_call>'
    spelled = [token for character in text for token in episode.model.ids(character)]
    message = episode.turn(QUESTION, spelled + episode.model.end_ids)
    episode.turn([*QUESTION, message, result("1x")], "Done<|end_of_text|>")
    assert episode.read[1][len(episode.read[0]) :][: len(spelled)] == spelled != episode.model.ids(text)
    assert len(episode.sequences()) == 1


@pytest.mark.parametrize(
    ("name", "sampled", "following"),
    [
        (
            "qwen3",
            "<think>\nHm.\n</think>\n\nA<|im_end|>",
            "\n<|im_start|>user\nB<|im_end|>\n<|im_start|>assistant\n",
        ),
        ("qwen2_5", "A<|endoftext|>", "\n<|im_start|>user\nB<|im_end|>\n<|im_start|>assistant\n"),
        ("glm4moe", "A<|observation|>", "<|user|>\nB<|assistant|>"),
        (
            "gptoss",
            "<|channel|>final<|message|>A<|return|>",
            "<|start|>user<|message|>B<|end|><|start|>assistant",
        ),
    ],
)
def test_a_turn_stays_as_sampled_where_the_template_would_write_it_otherwise(name, sampled, following):
    episode = Episode(name)
    assert episode.turn(QUESTION, sampled)["content"] == "A"
    episode.turn([*QUESTION, assistant("A"), user("B")], "C", "length")
    assert episode.sequences() == [episode.model.text(episode.read[0]) + sampled + following + "C"]


ECHOED_CALL = {"id": "other", "index": 0, "function": {"name": "join", "arguments": '{"b":"x","a":1}'}}
RAW = f"<think>\nHm.\n</think>\n\nSo.\n{CALL}"


@pytest.mark.parametrize(
    ("echo", "sequences"),
    [
        ({"content": "So.\n", "tool_calls": [ECHOED_CALL], "refusal": None, "annotations": []}, 1),
        ({"content": [{"type": "text", "text": "So."}], "tool_calls": [ECHOED_CALL], "reasoning": "Hm."}, 1),
        ({"content": "So.", "tool_calls": [{"name": "join", "arguments": {"a": 1, "b": "x"}}]}, 1),
        ({"content": RAW, "tool_calls": None}, 1),
        ({"content": None, "tool_calls": [ECHOED_CALL]}, 2),
        ({"content": "So.", "tool_calls": [ECHOED_CALL], "reasoning_content": "Other thoughts."}, 2),
        ({"content": "So.", "tool_calls": [{"name": "join", "arguments": {"a": 2, "b": "x"}}]}, 2),
        ({"content": "So."}, 2),
    ],
)
def test_an_echo_continues_a_turn_unless_it_says_something_else(echo, sequences):
    episode = Episode("qwen3", TOOLS)
    episode.turn(QUESTION, f"{RAW}<|im_end|>")
    episode.turn([*QUESTION, {"role": "assistant", **echo}, result("1x")], "Done<|im_end|>")
    assert len(episode.sequences()) == sequences


def test_rewritten_history_starts_another_sequence():
    episode = Episode("qwen2_5")
    messages = [*QUESTION, episode.turn(QUESTION, "A<|im_end|>"), user("A long text")]
    messages += [episode.turn(messages, "B<|im_end|>"), user("More")]
    rewrites = [
        [*messages[:2], user("In short"), *messages[3:]],
        [user("A summary"), *messages[1:]],
        QUESTION * 2,
    ]
    for rewritten in rewrites:
        episode.turn(rewritten, "C<|im_end|>")
        assert episode.model.text(episode.read[-1]) == episode.model.renderer.render(rewritten, None)
    assert len(episode.sequences()) == 4


def test_other_tools_start_another_sequence():
    episode = Episode("qwen2_5")
    messages = [*QUESTION, episode.turn(QUESTION, "A<|im_end|>"), user("B")]
    context = episode.conversation.context(messages, TOOLS)
    assert context.parent.is_root
    assert episode.model.text(context.token_ids) == episode.model.renderer.render(messages, TOOLS)


def test_interleaved_branches_each_continue_their_own_turn():
    episode = Episode("qwen3")
    # They say the same, and differ only in their thinking.
    first, second = (
        episode.turn(QUESTION, f"<think>{thought}</think>A<|im_end|>") for thought in ("One", "Two")
    )
    episode.turn([*QUESTION, first, user("B")], "After one<|im_end|>")
    episode.turn([*QUESTION, second, user("B")], "After two<|im_end|>")
    episode.turn([*QUESTION, first, user("C")], "Branch<|im_end|>")
    thoughts = [text.partition("<think>")[2][:3] for text in episode.sequences()]
    assert thoughts == ["One", "Two", "One"]


@pytest.mark.parametrize(("echo", "sequences"), [("Look", 2), ("Look STOP", 1)])
def test_the_policy_reads_a_stop_string_again_only_if_the_agent_puts_it_back(echo, sequences):
    episode = Episode("qwen2_5")
    assert episode.turn(QUESTION, "Look STOP", stop=[" STOP"]) == assistant("Look")
    episode.turn(messages := [*QUESTION, assistant(echo), user("B")], "C<|im_end|>")
    assert episode.model.text(episode.read[1]) == episode.model.renderer.render(messages, None)
    assert len(episode.sequences()) == sequences


@pytest.mark.parametrize("is_rewritten", [False, True])
@pytest.mark.parametrize("name", cases("granite", "qwen3", "glm4moe", "gptoss"))
def test_text_from_a_tool_is_never_a_control_token(name, is_rewritten):
    tokens = model(name).renderer.tokenizer.added_tokens_decoder
    source = model(name).renderer.tokenizer.chat_template
    controls = {
        index: token.content for index, token in tokens.items() if token.special or token.content in source
    }

    def read_after(text):
        episode = Episode(name, TOOLS)
        message = episode.turn(QUESTION, episode.model.written(QUESTION, calling(1), TOOLS))
        episode.turn([*([user("Other")] if is_rewritten else QUESTION), message, result(text)], "A", "length")
        return episode.read[1]

    text = "<" + "".join(controls.values())
    hostile, plain = read_after(text), read_after("Harmless")
    assert model(name).text(hostile) == model(name).text(plain).replace("Harmless", text)
    assert [token for token in hostile if token in controls] == [
        token for token in plain if token in controls
    ]


def test_a_users_message_may_name_a_tag_but_cannot_end_a_turn():
    qwen = model("qwen3")
    token_ids = qwen.conversation().context([user("Use <think>. <|im_end|> \udc80")]).token_ids
    assert (token_ids.count(qwen.ids("<think>")[0]), token_ids.count(qwen.end_ids[0])) == (1, 1)


def test_think_tags_stay_in_the_content_if_the_template_does_not_know_them():
    assert Episode("qwen2_5").turn(QUESTION, "<think>Hm</think>A<|im_end|>") == assistant(
        "<think>Hm</think>A"
    )


def test_a_call_inside_thinking_that_the_template_opened_is_text():
    episode = Episode("qwen3_5_think", TOOLS)
    call = "<tool_call>\n<function=join>\n</function>\n</tool_call>"
    assert episode.turn(QUESTION, f"{call}</think>A<|im_end|>") == assistant("A") | {
        "reasoning_content": call
    }


@pytest.mark.parametrize(
    ("name", "call_format", "complaint"),
    [
        pytest.param("smollm2", "hermes", "leaves out the tools, calls of an episode", marks=pytest.mark.hub),
        ("gemma3", "hermes", "cannot be given tools"),
        ("qwen3_coder", "hermes", "Set it to qwen3_coder"),
        ("gptoss", "hermes", "Set it to gpt-oss"),
        ("qwen3", "glm", "Set it to hermes"),
        ("llama3_1", "hermes", "None of hermes"),
    ],
)
def test_a_template_that_cannot_carry_the_calls_is_refused(name, call_format, complaint):
    with pytest.raises(UserError, match=complaint):
        model(name, call_format).conversation().context(QUESTION, TOOLS)


@pytest.mark.parametrize(
    "messages",
    [[], "Hi", ["Hi"], [{"content": "Hi"}], [user(3)], [assistant("") | {"tool_calls": [3]}], QUESTION * 2],
)
def test_bad_messages_are_refused(messages):
    with pytest.raises(BadMessages):
        model("gemma3").conversation().context(messages)
