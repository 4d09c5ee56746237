"""Converted rows, scored as the trainer would score them."""

from data_prep.rows.reader import Record
from data_prep.rows.schema import parse_row
from reward.records import DataRow, Sample
from reward.rules.registry import RuleReward


def scores(fields, *responses):
    row = parse_row(Record("a converted row", fields))
    data_row = DataRow(row.data_source, row.prompt, row.ground_truth, row.extra_info, row.where)
    return [
        score.value for score in RuleReward(None).score([Sample(data_row, text, text) for text in responses])
    ]
