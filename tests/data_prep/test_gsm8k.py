from data_prep import gsm8k
from tests.cases import SAMPLE_DATA, needs_sample_data


def test_rows_match_verl(prepare, write_jsonl, capsys):
    raw = {"question": "What is owed?", "answer": "Add it up.\n#### -1,250"}
    source = write_jsonl(
        [{"question": "Why?", "answer": "No idea."}, {"question": "", "answer": "#### 1"}, raw]
    )
    content = 'What is owed? Let\'s think step by step and output the final answer after "####".'
    assert prepare(gsm8k, source, "--test_fraction", 0)["train"] == [
        {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": content}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": "-1250"},
            "extra_info": {"split": "train", "index": 0, **raw},
        }
    ]
    report = capsys.readouterr().out
    assert "Rows kept: 1\n" in report
    assert "in the answer: 1\n" in report
    assert "empty question: 1\n" in report


@needs_sample_data
def test_the_published_files_keep_their_split(prepare):
    files = prepare(gsm8k, SAMPLE_DATA / "gsm8k")
    assert (len(files["train"]), len(files["test"])) == (667, 200)
