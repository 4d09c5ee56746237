"""Where a response ends: at the template's end of turn, a stop token or a stop string."""

import json
from dataclasses import replace
from functools import partial

import pytest
from tokenizers import AddedToken

from tests.engine_probe import generate
from tests.stops import assert_stops
from tests.tiny import CHAT_TEMPLATE, END, EOS, TURN, save_tiny_model, tiny_tokenizer
from tests.workers.test_rollout import make_engine, make_requests
from trainer.data.end_tokens import turn_ends
from workers.records import Response
from workers.requests import SamplingParams
from workers.rollout.stop_strings import StopStrings
from workers.rollout.torch_engine.decoder import Decoder


def template(close, last=""):
    return (
        f"{{% for m in messages %}}<|turn|>{{{{ m.role }}}}\n{{{{ m.content }}}}{close}{{% endfor %}}{last}"
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (CHAT_TEMPLATE, set()),
        (None, set()),
        (template("<|end|>\n"), {END}),
        (template(" <|end|>"), {END}),
        # As Phi-3: the listed token comes only after the whole conversation.
        (template("<|end|>\n", last="</s>"), {END}),
        # As gpt-oss: <|end|> also closes a thought, and only the last turn's token ends a response.
        (template("{{ '</s>' if loop.last else '<|end|>' }}"), {EOS}),
        # As GLM: a turn ends where the next one opens.
        (template("\n"), {TURN}),
        (template("</answer></s>"), set()),
        (template("</answer><|end|>"), {END}),
        (template("<|end|>").replace("m.content", "m.content[0].text"), {END}),
        ("{{ raise_exception('') if messages[0].role != 'system' }}" + template("<|end|>"), {END}),
        # As Llama 3.1, which closes a call with another token than an answer.
        (
            template(
                "{{ m.tool_calls[0].function.arguments | tojson + '<|end|>' if m.tool_calls else '</s>' }}"
            ),
            {END},
        ),
        (
            template("{{ m.tool_calls[0].function.arguments | tojson + '<|end|>' if m.tool_calls }}</s>"),
            set(),
        ),
        (template("<|unmarked|>"), {"<|unmarked|>"}),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", set()),
    ],
)
def test_the_templates_end_of_turn_is_found(text, expected):
    tokenizer = tiny_tokenizer(text)
    tokenizer.add_tokens([AddedToken("</answer>"), AddedToken("<|unmarked|>")])
    expected = {tokenizer.get_vocab().get(token, token) for token in expected}
    assert turn_ends(tokenizer, {}, frozenset([EOS])) == expected


def test_a_run_and_its_saved_model_end_at_the_templates_token(train):
    closing = CHAT_TEMPLATE.replace("{{ eos_token }}", "<|end|>")
    model = save_tiny_model(train.folder / "model", tokenizer=tiny_tokenizer(closing))
    options = ["trainer.total_training_steps=1", "R.n=16", "data.max_response_length=24", "R.temperature=50"]
    run = train(f"M.path={model}", *options)
    closed = [line for line in run.dump(1) if END in line["response_ids"]]
    assert closed and all(line["response_ended"] for line in closed)
    assert all(line["response_ids"].index(END) == line["response_tokens"] - 1 for line in closed)
    saved = json.loads((run.folder / "final_model/generation_config.json").read_text())
    assert saved["eos_token_id"] == [EOS, END]


@pytest.mark.parametrize(
    ("string", "text", "kept"),
    [
        ("</a>", "x</a>y</a>", "x</a>"),
        ("\n\n", "a\nb\n\n\nc", "a\nb\n\n"),
        ("終わり", "もう終わりです", "もう終わり"),
        ("<|end|>", "a<|end|>b", "a<|end|>"),
        ("end", "a<|end|>b", "a<|end|>"),
        ("stop", "sto p", None),
    ],
)
def test_a_stop_string_ends_with_the_token_that_completes_it(model_folder, string, text, kept):
    encode = partial(tiny_tokenizer().encode, add_special_tokens=False)
    assert StopStrings((string,), model_folder()).find(encode(text), 0) == (kept and len(encode(kept)))


@pytest.mark.hub
def test_a_stop_string_may_end_inside_a_real_token():
    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name)
    token_ids = tokenizer.encode("So the Observation follows")
    assert (
        tokenizer.decode(token_ids[: StopStrings(("the Obs",), name).find(token_ids, 0)])
        == "So the Observation"
    )


def test_the_unpacked_fallback_stops(model_folder):
    folder = model_folder("bloom")
    assert_stops(partial(generate, make_engine(folder), make_requests()), folder)


def test_a_stop_within_a_burst_of_steps_is_found_as_on_a_gpu(model_folder, monkeypatch):
    monkeypatch.setattr(Decoder, "stride", 16)
    assert_stops(partial(generate, make_engine(model_folder()), make_requests()), model_folder())


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_stop_string_may_begin_in_an_earlier_rollout(model_folder, family):
    engine, (request,) = make_engine(model_folder(family)), make_requests((9,))
    endless, decode = SamplingParams(1, 40, ignore_eos=True), tiny_tokenizer().decode
    tokens = generate(engine, [request], endless)[0].responses[0].token_ids
    cut = next(n for n in range(1, 40) if "\ufffd" not in decode(tokens[n - 1 : n + 1]))
    aborted = Response.of(tokens[:cut], finish_reason=None)
    stop = StopStrings((decode(tokens[cut - 1 : cut + 1]),), model_folder(family))
    (response,) = generate(engine, [replace(request, responses=[aborted])], replace(endless, stop=stop))[
        0
    ].responses
    assert (response.token_ids, response.ended) == (tokens[: cut + 1], True)


def test_the_keys_reach_training_and_validation_and_the_reward_sees_the_stop(train):
    token = tiny_tokenizer().convert_tokens_to_ids("z")
    options = ["R.stop=[a,e,i,o,'\n']", f"R.stop_token_ids={token}", "data.max_response_length=40"]
    options += ["R.val_kwargs.do_sample=true", "R.val_kwargs.temperature=1", "trainer.total_training_steps=1"]
    run = train.validated(*options)
    for lines in (run.dump(1), run.dump(0, "validation")):
        stopped = [line for line in lines if set(line["output"]) & set("aeio\nz")]
        assert stopped and all(line["response_ended"] for line in stopped)
        assert not any(set(line["output"][:-1]) & set("aeio\nz") for line in lines)
    narrow = train("R.min_p=1", "trainer.total_training_steps=1")
    assert len({tuple(line["response_ids"]) for line in narrow.dump(1)[:3]}) == 1 and "min_p=1" in narrow.err


def test_a_stop_that_can_never_come_is_refused(train, no_weights):
    assert "only 261 tokens" in train.refused("R.stop_token_ids=[5,261]")
    assert "backslash" in train.refused(r'R.stop=["\n\n"]')
