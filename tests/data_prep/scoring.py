"""Converted rows, scored as the trainer would score them."""

from data_prep.rows.reader import Record
from data_prep.rows.schema import parse_row
from reward.records import Answer, Question
from reward.rules.registry import RuleReward


def scores(fields, *responses):
    row = parse_row(Record("a converted row", fields))
    question = Question(row.data_source, row.prompt, row.ground_truth, row.extra_info, row.where)
    return [
        score.value for score in RuleReward(None).score([Answer(question, text, text) for text in responses])
    ]
