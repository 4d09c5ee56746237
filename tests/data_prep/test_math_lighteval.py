from data_prep import math_lighteval
from reward.records import DataRow, Sample
from reward.rules.registry import RuleReward

SOLUTIONS = {
    r"So $\boxed{\frac{1}{2}}$.": r"\frac{1}{2}",
    r"Not $\boxed{1}$ but $\boxed 9$.": "9",
    r"The set is \[\boxed {\{1, 2\}}.\]": r"\{1, 2\}",
}


def test_each_solution_earns_its_rows_reward(prepare, write_jsonl, capsys):
    solutions = [*SOLUTIONS, r"There are $\boxed{}$.", "It is $7$.", r"\boxed{7"]
    source = write_jsonl([{"problem": f"Q{n}?", "solution": text} for n, text in enumerate(solutions)])
    rows = prepare(math_lighteval, source, "--test_fraction", 0)["train"]
    assert "last \\boxed{}: 3\n" in capsys.readouterr().out
    assert rows[0]["prompt"][0]["content"].startswith("Q0? Let's think")
    for row, (solution, truth) in zip(rows, SOLUTIONS.items(), strict=True):
        assert row["reward_model"]["ground_truth"] == truth
        sample = Sample(DataRow(row["data_source"], row["prompt"], truth, {}, "row"), solution, solution)
        assert RuleReward(None).score([sample])[0].value == 1
