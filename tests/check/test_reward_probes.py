"""What the check says that rules, functions, servers and models give."""

import copy

import pytest
from transformers import AutoModelForSequenceClassification

from tests.reward_server import RewardServer, reply
from tests.runs import chat_row, write_rows
from tests.tiny import save_tiny_model, tiny_tokenizer

FUNCTIONS = """
def tagged(solution_str, ground_truth, **_):
    return float(f"<answer>{ground_truth}</answer>" in solution_str)

def asks(raw_solution_str, ground_truth, prompt, response_ids, finish_reason, **_):
    assert prompt[0]["role"] == "user" and response_ids and finish_reason == "stop"
    return tagged(raw_solution_str, ground_truth)

def shorter(solution_str, **_):
    return -len(solution_str)

def last_word(solution_str, ground_truth, **_):
    return float(solution_str.split()[-1] == ground_truth)
"""


@pytest.fixture
def probe(check, train):
    (train.folder / "rewards.py").write_text(FUNCTIONS)
    return check


def test_each_rule_gets_its_answer_in_the_form_that_it_reads(probe, train):
    truths = {"openai/gsm8k": "4", "math_dapo": "\\frac{1}{2}", "json_output": '{"a": 1, "b": [true]}'}
    rows = [
        chat_row(0, data_source=name, reward_model={"ground_truth": truth}) for name, truth in truths.items()
    ]
    write_rows(train.train_file, rows * 2)
    checked = probe("FN.path=null", "reward.sources.right.weight=1", "reward.sources.form.rule=think_format")
    said = checked.section("Rewards")
    assert "'openai/gsm8k': reference 1, wrong 0, empty 0; the reference is '#### 4'" in said
    assert "'math_dapo': reference 1, wrong -1, empty -1; the reference is 'Answer: " in said
    assert "'json_output': reference 1, wrong 0.2, empty 0" in said
    assert said.count("reference 1, wrong 1, empty 0") == said.count("only its form counts") == 3
    assert (checked.status, checked.err) == (0, "")
    assert "no more than the wrong one" in probe("FN.path=null", "reward.rule=think_format").err


def model_with(folder, special, ending=""):
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.chat_template += "{% if add_generation_prompt %}{{ " + repr(ending) + " }}{% endif %}"
    tokenizer.save_pretrained(save_tiny_model(folder / "own", vocab_size=len(tokenizer)))
    return f"M.path={folder / 'own'}"


@pytest.mark.parametrize("special", [[], ["<think>", "</think>"]])
@pytest.mark.parametrize(
    ("ending", "start"), [("<think>\n", "Let me see.</think>\\n"), ("<think>\n\n</think>\n\n", "")]
)
def test_a_reference_closes_the_thought_that_the_template_opens(probe, train, special, ending, start):
    sources = ("reward.sources.right.rule=gsm8k", "reward.sources.form.rule=think_format")
    checked = probe(model_with(train.folder, special, ending), "FN.path=null", *sources)
    assert f"reference 1, wrong 0, empty 0; the reference is '{start}#### 0'" in checked.out
    assert "reference 1, wrong 1, empty 0" in checked.out and checked.status == 0


def test_a_function_sees_special_tokens_only_as_it_would_in_a_run(probe, train):
    model = model_with(train.folder, ["<answer>", "</answer>"])
    assert "reference 0, wrong 0, empty 0" in probe(model, "FN.name=tagged").err
    assert "reference 1, wrong 0, empty 0" in probe(model, "FN.name=asks", "FN.path=pkg://rewards").out
    assert "as it takes token ids" in probe(f"M.path={train.folder / 'none'}", "FN.name=asks").section(
        "Not checked"
    )


def test_truths_are_read_and_refused_as_in_a_run(probe, train, no_weights):
    def rows(*truths):
        write_rows(
            train.train_file, [chat_row(0, reward_model={"ground_truth": truth}) for truth in truths * 2]
        )
        return "FN.path=null", "reward.rule=dapo_math"

    checked = probe(*rows("047", "['47']", "We add.\n#### 47"))
    assert "reference 1, wrong -1, empty -1" in checked.out and not checked.err
    [problem] = probe(*(keys := rows("47", "['1', '2']"))).problems
    assert "it lists 2 answers" in problem and problem.splitlines()[0] in train.refused(*keys)


def test_a_function_is_warned_of_only_if_the_reference_does_not_win(probe):
    good = probe("FN.name=tagged")
    assert "reference 1, wrong 0, empty 0; the reference is '<answer>0</answer>'" in good.out
    assert not good.err
    bad = probe("FN.name=shorter")
    assert bad.status == 0 and "no more than the empty one (reference -1, wrong -2, empty 0)" in bad.err


def test_a_function_that_fails_on_an_empty_answer_is_a_problem_if_that_stops_a_run(probe):
    [problem] = probe("FN.name=last_word").problems
    assert "IndexError" in problem and "The response was ''" in problem
    skipping = probe("FN.name=last_word", "reward.on_failure=skip")
    assert skipping.status == 0 and "IndexError" in skipping.err and "empty failed" in skipping.out


def test_rows_without_a_truth_and_rows_that_no_source_covers(probe, train):
    write_rows(train.train_file, [chat_row(i, reward_model={}, data_source="ab"[i % 2]) for i in range(6)])
    source = "reward.sources.s.custom_reward_function"
    checked = probe(
        "FN.path=null",
        f"{source}.path=rewards.py",
        f"{source}.name=shorter",
        "reward.sources.s.data_sources=[a]",
    )
    assert "empty 0; its rows have no ground truth" in checked.out
    [problem] = checked.problems
    assert "no reward source covers data_source 'b'" in problem


def test_a_server_is_asked_and_its_failure_is_one_problem(probe, train):
    polar = ("FN.path=null", "RM.enable=true", "RM.type=polar", f"RM.model_path={train.model}")
    with RewardServer("lmdeploy") as server:
        polar += (f"reward.remote.url={server.address}", "reward.remote.server_type=lmdeploy")
        assert "'toy': reference 2, wrong -" in probe(*polar).out
        server.faults += [reply(401)] * 9
        [problem] = probe(*polar).problems
    assert "401" in problem


@pytest.mark.stack
def test_a_local_model_is_loaded_only_for_the_self_test(probe, train):
    judge = save_tiny_model(
        train.folder / "judge", auto_class=AutoModelForSequenceClassification, num_labels=1
    )
    model = ("FN.path=null", "RM.enable=true", f"RM.model_path={judge}")
    checked = probe(*model)
    assert "which is not loaded" in checked.section("Not checked") and not checked.section("Rewards")
    assert "Reward model" in checked.section("Memory")
    assert "'toy': reference " in probe(*model, "--model").section("Rewards")


def test_training_and_the_check_warn_of_a_message_that_a_reward_model_does_not_see(probe, train):
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    judge = save_tiny_model(
        train.folder / "judge",
        tokenizer=tiny_tokenizer(template),
        auto_class=AutoModelForSequenceClassification,
        num_labels=1,
    )
    keys = ("FN.path=null", "RM.enable=true", f"RM.model_path={judge}", "data.system_prompt=French")
    for run in (probe(*keys), train.attempt(*keys, "trainer.total_training_steps=1")):
        assert (run.status, run.err.count("leaves out a message with the role 'system'")) == (0, 1)
