"""Evaluating an OpenAI-compatible server, played by a stand-in on loopback."""

import threading

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from reward.remote import client
from tests.evaluations import Evaluator
from tests.reward_server import RewardServer, disconnect, endless, hang, reply
from tests.runs import chat_row, write_rows
from tests.tiny import save_tiny_model, tiny_tokenizer
from tests.tiny_vision import picture
from tests.trainer.test_images import inline

SAMPLED = ["R.val_kwargs.do_sample=true", "R.val_kwargs.temperature=0.7", "R.val_kwargs.n=3"]
ONE_ROW = ["data.val_max_samples=1", "data.shuffle=false"]


def chat(content, reason="stop", usage=None, **fields):
    choice = {"message": {"role": "assistant", "content": content, **fields}, "finish_reason": reason}
    return reply(body={"choices": [choice], "usage": usage})


class ChatServer(RewardServer):
    """Repeats the prompt, with the seed."""

    models = None

    def page(self, route):
        return reply(body={"data": self.models}) if self.models and route == "/v1/models" else reply(404)

    def answer(self, route, body):
        if route == "/v1/chat/completions":
            return chat(f"{body['messages'][-1]['content']} {body.get('seed')}")
        if route == "/v1/completions":
            return reply(body={"choices": [{"text": body["prompt"], "finish_reason": "length"}]})
        return reply(404, "Not Found")


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.delenv("COHORT_EVAL_TOKEN", raising=False)
    with ChatServer("openai") as server:
        yield server


@pytest.fixture
def evaluate(train, capsys, server):
    # A rule starts no process.
    keys = ["M.path=null", "FN.path=null", "reward.rule=gsm8k", f"eval.endpoint.url={server.address}"]
    return Evaluator(train, capsys, *keys)


def test_chats_and_texts_are_sent_as_they_are_and_scored_in_order(evaluate, server, no_weights):
    rows = [chat_row(0, "#### 0"), chat_row(1, prompt="#### 1", data_source="te\nxt"), chat_row(2, "#### 3")]
    keys = [f"data.val_files={write_rows('mixed.jsonl', rows)}", *SAMPLED, "reward.missing_eos_penalty=0.25"]
    keys += ["eval.endpoint.model=mine", "data.apply_chat_template_kwargs.enable_thinking=false"]
    result = evaluate(*keys)
    lines = result.dump(0, "samples")
    assert [line["score"] for line in lines] == [1] * 3 + [0.75] * 3 + [0] * 3
    assert (lines[0]["input"], lines[3]["input"]) == ("user\n#### 0\n", "#### 1")
    assert "Scores on te\\nxt" in result.out and result.metrics[0]["eval/toy/pass@3"] == 0.5
    assert len({request.body.pop("seed") for request in server.requests}) == 9
    usual = {"model": "mine", "max_tokens": 8, "temperature": 0.7, "top_p": 1}
    bodies = [request.body for request in server.requests]
    assert bodies.count(usual | {"prompt": "#### 1"}) == 3
    variables = {"chat_template_kwargs": {"enable_thinking": False}}
    assert bodies.count(usual | variables | {"messages": rows[0]["prompt"]}) == 3
    assert evaluate(*keys).dump(0, "samples") == lines


@pytest.mark.parametrize("owner", ["vllm", "another"])
def test_tools_and_the_system_prompt_are_sent_and_a_call_comes_back_as_text(evaluate, server, owner):
    def calls(arguments):
        return [{"type": "function", "function": {"name": "add", "arguments": arguments}}]

    ask, begun = (
        chat_row(0)["prompt"],
        {"role": "assistant", "content": "Next", "tool_calls": calls({"a": 1})},
    )
    rows = write_rows("tools.jsonl", [{"prompt": [*ask, begun], "tools": [{"name": "add"}], "answer": "3"}])
    keys = [f"data.val_files={rows}", "data.system_prompt=Add"]
    server.models = [{"id": "mine", "owned_by": owner}]
    assert "ends with an assistant's message" in evaluate.refused(*keys)
    server.faults += [chat(None, "tool_calls", tool_calls=calls('{"a": 2}'))]
    (line,) = evaluate(*keys, "data.apply_chat_template_kwargs.continue_final_message=true").dump(
        0, "samples"
    )
    assert line["output"] == '<tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call>'
    assert line["response_ended"] and line["gts"] == "3"
    body, system = server.requests[-1].body, {"role": "system", "content": "Add"}
    assert body["messages"] == [system, *ask, begun | {"tool_calls": calls('{"a": 1}')}]
    assert body["tools"] == [{"type": "function", "function": {"name": "add"}}]
    assert body.get("tool_choice") == ("none" if owner == "vllm" else None)
    assert (body["continue_final_message"], body["add_generation_prompt"]) == (True, False)


@pytest.mark.parametrize("path", ["/", "/v1", "/v1/chat/completions"])
def test_forms_of_the_address_and_further_fields(evaluate, server, path):
    fields = "eval.endpoint.extra_body={max_tokens: null, max_completion_tokens: 5}"
    evaluate(*ONE_ROW, f"eval.endpoint.url=http://{server.address}{path}", fields)
    assert server.requests[0].body.keys() == {"messages", "temperature", "seed", "max_completion_tokens"}


def test_passing_faults_are_retried(evaluate, server):
    expected = evaluate().dump(0, "samples")
    server.faults += [reply(503), reply(429, headers={"Retry-After": "0"}), disconnect]
    assert evaluate().dump(0, "samples") == expected
    assert len(server.requests) == 5 + 5 + 3


@pytest.mark.parametrize(
    ("fault", "tries", "words"),
    [
        (reply(500, "\x1b[31m"), 2, "eval.endpoint.max_retries=1"),
        (reply(400, "too long"), 1, "too long"),
        (reply(404), 1, "check eval.endpoint.url and .model"),
        (reply(body="<html>"), 1, "not JSON"),
        (reply(body={"choices": []}), 1, "one response's text"),
        (chat(None), 1, "one response's text"),
        (chat(7), 1, "one response's text"),
        (chat("#### 2", "abort"), 1, "finish_reason"),
        (endless(b" " * 2**20, 0), 1, "over the limit"),
    ],
)
def test_a_failed_request_is_never_a_score(evaluate, server, tmp_path, fault, tries, words):
    server.faults += [fault] * 2
    message = evaluate.refused(*ONE_ROW, "eval.endpoint.max_retries=1", "reward.on_failure=skip")
    assert words in message and "val.jsonl, line 1" in message and "\x1b" not in message
    assert len(server.requests) == tries
    assert not list(tmp_path.rglob("metrics.jsonl"))


IN_TURN = [*SAMPLED, "eval.endpoint.max_concurrency=1"]


def fail_after(count, evaluate, server):
    server.faults[:] = [*[chat("kept", "length")] * count, *[reply(400)] * 99]
    evaluate.refused(*IN_TURN)
    server.faults.clear()
    server.requests.clear()


def test_a_failed_evaluation_keeps_its_replies_and_continues(evaluate, server, tmp_path, capsys):
    unbroken = [line["output"] for line in evaluate(*IN_TURN).dump(0, "samples")]
    fail_after(4, evaluate, server)
    assert "4 replies are kept" in capsys.readouterr().out
    # As a kill leaves it.
    (file,) = tmp_path.rglob("unfinished-*")
    file.write_bytes(file.read_bytes()[:-9])
    fail_after(2, evaluate, server)
    result = evaluate(*IN_TURN, "reward.missing_eos_penalty=0.5")
    lines = result.dump(0, "samples")
    assert [line["output"] for line in lines] == ["kept"] * 5 + unbroken[5:]
    assert [line["score"] for line in lines] == [-0.5] * 5 + [0] * 10
    assert len(server.requests) == 10 and "Continuing from 5 replies" in result.out
    assert not file.exists()


def test_replies_outlast_an_interrupt_while_they_are_scored(evaluate, server, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("trainer.rollout.scoring.Scorer.score", interrupt)
        evaluate(*SAMPLED)
    assert len(evaluate(*SAMPLED).dump(0, "samples")) == len(server.requests) == 15


def test_replies_of_other_settings_prompts_or_models_are_not_reused(evaluate, server, train):
    def reused(*keys):
        return sum(line["output"] == "kept" for line in evaluate(*IN_TURN, *keys).dump(0, "samples"))

    fail_after(6, evaluate, server)
    for key in ("R.val_kwargs.top_p=0.5", "trainer.seed=9", "eval.endpoint.model=other"):
        assert reused(key) == 0
    server.models = [{"id": "another at the same address"}]
    assert reused() == 0
    server.models = None
    assert reused() == 6

    fail_after(6, evaluate, server)
    write_rows(train.val_file, [chat_row(i, f"Edited {i}") for i in range(20, 25)])
    assert reused() == 0


def test_vllm_is_left_no_sampling_field_to_fill_from_the_models_config(evaluate, server):
    server.models = [{"id": "tiny", "owned_by": "vllm"}]
    evaluate(*ONE_ROW, *SAMPLED, "eval.endpoint.extra_body.min_p=0.1")
    assert {"top_k": 0, "min_p": 0.1, "repetition_penalty": 1}.items() <= server.requests[0].body.items()
    server.page = lambda route: reply(503)
    assert "does not answer" in evaluate.refused()


@pytest.mark.parametrize("fault", [hang, endless(b" ", 0.01)])
def test_the_deadline_covers_the_whole_reply(evaluate, server, fault):
    server.faults.append(fault)
    message = evaluate.refused(*ONE_ROW, "eval.endpoint.timeout=0.1", "eval.endpoint.max_retries=0")
    assert "eval.endpoint.timeout=0.1" in message


def test_concurrency_is_reached_and_bounded(evaluate, server):
    together, answered, open_at_arrival = threading.Barrier(3, timeout=20), [], []

    def in_threes(handler):
        with server.lock:
            open_at_arrival.append(len(server.requests) - len(answered))
        together.wait()
        answered.append(handler)
        chat("Yes")(handler)

    server.faults += [in_threes] * 15
    evaluate(*SAMPLED, "eval.endpoint.max_concurrency=3")
    assert max(open_at_arrival) == 3


def test_the_token_comes_from_the_environment_and_is_never_shown(evaluate, server, monkeypatch):
    evaluate(*ONE_ROW)
    assert "Authorization" not in server.requests[0].headers
    assert "eval.endpoint.token_env names is not set" in evaluate.refused("eval.endpoint.token_env=UNSET_ONE")
    monkeypatch.setenv("COHORT_EVAL_TOKEN", "sesame-123")
    server.faults.append(reply(401, "bad token sesame-123"))
    message = evaluate.refused(*ONE_ROW)
    assert "COHORT_EVAL_TOKEN" in message and "sesame" not in message
    assert server.requests[1].headers["Authorization"] == "Bearer sesame-123"


def test_reasoning_is_put_back_and_an_empty_response_is_a_response(evaluate, server):
    server.faults += [chat("B", reasoning="A"), chat(None, "length", reasoning_content="A")]
    server.faults += [chat(None, "length"), chat(None, refusal="No."), chat("\ud800")]
    outputs = [line["output"] for line in evaluate("eval.endpoint.max_concurrency=1").dump(0, "samples")]
    assert outputs == ["<think>A</think>B", "<think>A", "", "No.", "?"]


def test_the_overlong_penalty_reads_the_servers_count(evaluate, server):
    keys = [
        f"reward.reward_kwargs.overlong_buffer_cfg.{key}"
        for key in ("enable=true", "len=4", "penalty_factor=1")
    ]
    assert "usage.completion_tokens" in evaluate.refused(*ONE_ROW, *keys)
    server.faults.append(chat("No", usage={"completion_tokens": 6}))
    assert evaluate(*ONE_ROW, *keys).dump(0, "samples")[0]["score"] == -0.5


def test_a_local_reward_model_scores_the_endpoint(evaluate, server, tmp_path):
    folder = save_tiny_model(tmp_path / "judge", auto_class=AutoModelForSequenceClassification, num_labels=1)
    placement = [
        "RM.rollout.name=vllm",
        "RM.enable_resource_pool=true",
        "RM.nnodes=1",
        "RM.n_gpus_per_node=8",
    ]
    server.faults.append(chat("Yes"))
    result = evaluate(*ONE_ROW, "reward.rule=null", "RM.enable=true", f"RM.model_path={folder}", *placement)
    messages = [*chat_row(20)["prompt"], {"role": "assistant", "content": "Yes"}]
    ids = torch.tensor([tiny_tokenizer().apply_chat_template(messages)["input_ids"]])
    expected = AutoModelForSequenceClassification.from_pretrained(folder)(ids).logits.item()
    assert result.dump(0, "samples")[0]["score"] == pytest.approx(expected, abs=1e-4)


def test_images_go_inside_the_request(evaluate, server):
    rows = [chat_row(0, "Is <image> like <image>?", images=[inline(picture()), inline(picture(seed=1))])]
    evaluate(f"data.val_files={write_rows('seen.jsonl', rows)}")
    ((message,),) = (request.body["messages"] for request in server.requests)
    assert [part.get("text") or part["image_url"]["url"] for part in message["content"]] == [
        *("Is ", inline(picture()), " like ", inline(picture(seed=1)), "?")
    ]


def test_stops_go_only_to_a_server_that_keeps_them_in_its_reply(evaluate, server):
    keys = [*ONE_ROW, *SAMPLED, "R.stop=</answer>", "R.stop_token_ids=7", "R.val_kwargs.min_p=0.1"]
    assert "is not a vLLM server" in evaluate.refused(*keys)
    server.models = [{"id": "mine", "owned_by": "vllm"}]
    evaluate(*keys)
    sent = {"stop": ["</answer>"], "stop_token_ids": [7], "min_p": 0.1, "include_stop_str_in_output": True}
    assert server.requests[-1].body.items() >= sent.items()
