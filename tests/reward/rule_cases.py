"""What the tests of the built-in rules share."""

from hypothesis import HealthCheck, settings

from reward.records import DataRow, Sample
from reward.rules.registry import RuleReward

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)


def row(truth=None, **extra_info):
    return DataRow("mine", "prompt", truth, extra_info, "train.jsonl row 7")


def score(rule, text, truth=None, raw_text=None, **extra_info):
    [result] = RuleReward(rule).score([Sample(row(truth, **extra_info), text, raw_text or text)])
    return result
