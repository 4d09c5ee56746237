from dataclasses import replace

import pytest

from reward.errors import RewardError
from reward.functions.returned import read_score
from reward.mix import Mix
from reward.penalties import Overlong
from reward.records import Failure, Score, Source
from reward.terms import Term
from tests.cases import reference_cases
from tests.reward.examples import make_samples, values


class Table(Source):
    """A source that looks up what a function would return for each response, and fails on any other."""

    name = "table"

    def __init__(self, **returned):
        self.returned, self.events = returned, []

    def check(self, data_rows):
        self.events.append([data_row.data_source for data_row in data_rows])

    def check_loaded(self):
        self.events.append("loaded")

    def stream(self, samples):
        for index, sample in enumerate(samples):
            if sample.text in self.returned:
                yield index, read_score(self.returned[sample.text])
            else:
                yield index, Failure(sample.data_row.where)

    def close(self):
        self.events.append("closed")


def mix(*terms, **settings):
    defaults = {"on_failure": "stop", "max_failure_ratio": 0.25, "overlong": None, "missing_eos_penalty": 0}
    return Mix(terms, **defaults | settings)


def data_rows(*data_sources):
    return (make_samples("", data_source=name)[0].data_row for name in data_sources)


def test_the_short_form_keeps_its_sources_components():
    scored = mix(Term(Table(a=0, b={"score": 2, "pred": "x"}))).score(make_samples("a", "b"))
    assert scored == ([Score(0, {"acc": 0}), Score(2, {"score": 2, "pred": "x"})], [])


def test_each_row_gets_the_weighted_sum_of_the_sources_that_cover_it():
    maths = Term(Table(a={"score": 1, "acc": True, "pred": "7"}), "maths", 2, ["sums"])
    reward = mix(maths, Term(Table(a=4, b=8), "style", -0.25))
    chat, sums = reward.score(
        make_samples("b", data_source="chat") + make_samples("a", data_source="sums")
    ).scores
    assert chat == Score(-2, {"style/score": 8, "style/acc": 8})
    components = {"maths/score": 1, "maths/acc": True, "maths/pred": "7", "style/score": 4, "style/acc": 4}
    assert sums == Score(1, components | {"acc": True, "pred": "7"})
    assert reward.name == "2 x maths (table, on sums) + -0.25 x style (table)"


def test_a_component_that_two_sources_report_is_not_the_rows():
    first, second = Table(a={"score": 1, "acc": 1, "pred": "x"}), Table(a={"score": 0, "acc": 0})
    (score,) = mix(Term(first, "first"), Term(second, "second")).score(make_samples("a")).scores
    assert "acc" not in score.parts
    assert score.parts["pred"] == "x"


def test_check_refuses_an_uncovered_row_and_warns_of_what_matches_no_row():
    used, unused = Table(), Table()
    reward = mix(Term(used, "used", 1, ["sums", "smus"]), Term(unused, "unused", 1, ["code"]))
    with pytest.raises(RewardError, match=r"row 1: no reward source covers .*'chat'.*used\.data_sources"):
        reward.check(data_rows("sums", "chat"))
    assert reward.check(data_rows("sums", "sums")) == [
        "reward.sources.used.data_sources has no rows of ['smus']. The data has ['sums'].",
        "reward.sources.unused.data_sources matches no row, so it scores nothing. The data has ['sums'].",
    ]
    reward.check_loaded()
    reward.close()
    assert (used.events, unused.events) == ([["sums", "sums"], "loaded", "closed"], [[], "loaded", "closed"])


def test_a_failure_stops_the_run_and_names_its_source(load):
    function = load("def compute_score(solution_str, **_): return 1 / len(solution_str)")
    with pytest.raises(RewardError, match=r"sources\.mine: .*compute_score.*row 2: ZeroDivisionError"):
        mix(Term(function, "mine")).score(make_samples("a", ""))


def test_skipping_leaves_the_whole_sample_out_and_is_capped():
    reward = mix(Term(Table(a=0, b=1), "first"), Term(Table(a=0), "second"), on_failure="skip")
    scores, failures = reward.score(make_samples("b", "a", "c"))
    assert values(scores) == [None, 0, None]
    assert [failure.message for failure in failures] == [
        "reward.sources.second: train.jsonl row 1",
        "reward.sources.first: train.jsonl row 3",
    ]
    reward.check_failures([], 0)
    reward.check_failures(failures, 8)
    with pytest.raises(RewardError, match=r"2 of 7 .*reward\.max_failure_ratio=0\.25.*row 1"):
        reward.check_failures(failures, 7)


@pytest.mark.parametrize("case", reference_cases("rule_rewards", "overlong/"))
def test_the_overlong_penalty_matches_the_reference(case):
    params, outputs = case["params"], case["outputs"]
    overlong = Overlong(
        params["max_response_len"],
        params["overlong_buffer_len"],
        params["overlong_penalty_factor"],
        log=False,
    )
    judge = Table(right={"score": 1, "acc": True}, wrong={"score": -1, "acc": False})
    texts = [
        "right" if text.endswith(case["inputs"]["ground_truth"]) else "wrong"
        for text in case["inputs"]["responses"]
    ]
    counts = zip(make_samples(*texts), case["inputs"]["response_token_counts"], strict=True)
    scores, _ = mix(Term(judge), overlong=overlong).score([replace(a, tokens=n) for a, n in counts])
    assert values(scores) == pytest.approx(outputs["scores"], abs=1e-6)
    assert [score.parts["acc"] for score in scores] == outputs["acc"]
    assert all("overlong" not in score.parts for score in scores)


def test_penalties_come_after_the_weights():
    reward = mix(Term(Table(a=1), "only", 10), overlong=Overlong(8, 4, 2, log=True), missing_eos_penalty=0.5)
    (sample,) = make_samples("a")
    samples = [replace(sample, tokens=4), replace(sample, tokens=6), replace(sample, tokens=8, ended=False)]
    scores = reward.score(samples).scores
    assert values(scores) == [10, 9, 7.5]
    logged = [[score.parts[key] for key in ("only/score", "overlong_reward", "overlong")] for score in scores]
    assert logged == [[1, 0, False], [1, -1, True], [1, -2, True]]


def test_a_sum_that_overflows_is_never_a_score():
    with pytest.raises(RewardError, match="row 1 is inf"):
        mix(Term(Table(a=1e308), "huge", 10)).score(make_samples("a"))


def test_a_source_name_must_fit_in_a_metric_name():
    with pytest.raises(RewardError, match="name 'a/b'"):
        mix(Term(Table(), "a/b"))
