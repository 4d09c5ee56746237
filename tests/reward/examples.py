"""Samples for the tests of reward sources."""

from reward.records import DataRow, Sample, Score


def make_samples(*texts, data_source="mine", truth=None):
    def data_row(row):
        ground_truth = {"n": [1]} if truth is None else truth
        return DataRow(data_source, "prompt", ground_truth, {"tags": ["a"]}, f"train.jsonl row {row}")

    return [Sample(data_row(row), text, "raw", seed=2**63 + row) for row, text in enumerate(texts, 1)]


def values(results):
    """Return the scores, with None for a failure."""
    return [result.value if isinstance(result, Score) else None for result in results]
