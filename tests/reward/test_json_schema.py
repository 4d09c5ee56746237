import json
import re
import urllib.request
from contextlib import closing
from dataclasses import replace

import pytest

from data_prep.json_tasks.json_schemas import answer_violation, schema_error
from reward.errors import RewardError
from reward.records import DataRow, Sample
from reward.rules.registry import RuleReward
from reward.rules.source import RuleSource
from tests.reward.rule_cases import row, score

TRUTH = {"name": "Iris", "age": 31}
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"$ref": "#/$defs/age"}},
    "required": ["name", "age"],
    "additionalProperties": False,
    "$defs": {"age": {"type": "integer", "minimum": 0}},
}
DRAFT_4 = "http://json-schema.org/draft-04/schema#"


@pytest.mark.parametrize("save", [dict, json.dumps])
@pytest.mark.parametrize(
    ("response", "schema_alone", "with_truth"),
    [
        ("Iris is 31.", 0, 0),
        ('{"name": "Iris", "age": 31} {"name": "Iris", "age": 31}', 0, 0),
        ('{"name": "Iris", "age": -1, "age": 31}', 0, 0),
        ('{"name": "Tom", "age": true}', 0.2, 0.2),
        ('{"name": "Tom", "age": 7}', 1, 0.4),
        ('{"name": "Iris", "age": "31"}', 0.2, 0.5),
        ('{"name": "Iris", "age": 31, "job": null}', 0.2, 0.6),
        ('{"name": "Iris", "age": 7}', 1, 0.7),
        ('{"name": "Iris", "age": 31.0}', 1, 1),
    ],
)
def test_scores_with_a_schema(save, response, schema_alone, with_truth):
    for truth, expected in [(None, schema_alone), (TRUTH, with_truth)]:
        partial, exact = (
            score(rule, response, truth, schema=save(SCHEMA)) for rule in ("json", "json_exact")
        )
        assert partial.value == pytest.approx(expected)
        assert partial.parts["json_schema_valid"] == (schema_alone == 1)
        assert exact.value == exact.parts["acc"] == partial.parts["acc"] == (expected == 1)


@pytest.mark.parametrize("save", [list, json.dumps])
def test_the_nearest_accepted_answer_counts(save):
    others = save([{"n": 1}, {"n": 1, "unit": "in"}])
    responses = ['{"n": 1}', '{"n": 1, "unit": "in"}', '{"n": 1, "unit": "ft"}']
    values = [score("json", text, {"n": 1, "unit": "inch"}, other_answers=others).value for text in responses]
    assert values == pytest.approx([1, 1, 0.6])


def test_dependencies_may_mix_schemas_and_names():
    schema = {"$schema": DRAFT_4, "dependencies": {"c": {"required": ["a"]}, "a": ["b"]}}
    assert [score("json_exact", f'{{"{key}": 1}}', schema=schema).value for key in "abc"] == [0, 1, 0]


@pytest.mark.parametrize("draft", [DRAFT_4, "https://json-schema.org/draft-04/schema"])
def test_the_named_draft_applies(draft):
    schema = {"$schema": draft, "properties": {"n": {"minimum": 1, "exclusiveMinimum": True}}}
    assert [score("json_exact", f'{{"n": {n}}}', schema=schema).value for n in (1, 2)] == [0, 1]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("{oops", "Expecting property name"),
        ({}, "no fields"),
        (["object"], "not an object"),
        ({"type": "dict"}, r"'dict' at '\$.type'"),
        ({"type": "array"}, "put it under a key"),
        ({"properties": {"a": None}}, "save schemas as JSON text"),
        ({"properties": {"a": {"pattern": "("}}}, "not valid JSON Schema"),
        ({"$schema": DRAFT_4, "patternProperties": {"(": {}}}, "cannot be compiled"),
        ({"$schema": "mine"}, "no known draft"),
        ({"$schema": DRAFT_4, "dependencies": {"a": ["b"], "c": {"$ref": "#/gone"}}}, "points at nothing"),
        ({"$schema": 7}, "no known draft"),
        ({"properties": {"a": {"$ref": "#/$defs/gone"}}}, "points at nothing"),
        ({"$ref": "#/parts/a", "parts": {"a": {"type": "dict"}}}, "not valid JSON Schema"),
        ({"$ref": "#/parts/a", "parts": {"a": {"items": {"$ref": "other.json"}}}}, "points at nothing"),
        ({"properties": {"a": {"anyOf": [{"$ref": "#/properties/a"}]}}}, "loop"),
    ],
)
def test_a_bad_schema_is_refused_at_start(schema, message):
    with pytest.raises(RewardError, match=rf"row 7: the json rule cannot use extra_info\.schema .*{message}"):
        RuleReward("json").check([row(schema=schema)])
    assert re.search(message, schema_error(schema if isinstance(schema, str) else json.dumps(schema)))


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [({"items": [{"type": "integer"}]}, [1, "b"], ["b"]), ({"multipleOf": 0.01}, 19.99, 19.995)],
)
def test_preparation_accepts_what_training_does(fields, good, bad):
    schema = json.dumps({"$schema": "https://json-schema.org/draft-07/schema", "properties": {"a": fields}})
    assert schema_error(schema) is None
    for value, is_valid in ((good, True), (bad, False)):
        text = json.dumps({"a": value})
        assert score("json_exact", text, schema=schema).value == is_valid
        assert (answer_violation(text, schema) is None) == is_valid


def test_a_reference_is_never_fetched(tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr(urllib.request, "urlopen", opened.append)
    (tmp_path / "age.json").write_text('{"type": "integer"}')
    for address in [(tmp_path / "age.json").as_uri(), "https://schemas.invalid/age.json"]:
        with pytest.raises(RewardError, match=r"row 7.*nothing is fetched"):
            score("json", '{"age": 1}', schema={"properties": {"age": {"$ref": address}}})
    assert opened == []


def test_references_by_id_and_anchor_work_inside_a_schema():
    parts = {"a": {"$id": "a.json", "type": "integer"}, "b": {"$anchor": "b", "type": "string"}}
    fields = {"a": {"$ref": "a.json"}, "b": {"$ref": "#b"}}
    schema = {"$id": "https://schemas.invalid/root.json", "$defs": parts, "properties": fields}
    responses = ['{"a": 1, "b": ""}', '{"a": ""}', '{"b": 1}']
    assert [score("json_exact", text, schema=schema).value for text in responses] == [1, 0, 0]


def test_a_truth_that_breaks_its_schema_is_refused():
    with pytest.raises(RewardError, match=r"row 7.*breaks extra_info\.schema.*age.*minimum"):
        RuleReward("json").check([row({"name": "Iris", "age": -1}, schema=SCHEMA)])


@pytest.mark.parametrize("others", ["[", {"a": 1}, [1]])
def test_unusable_other_answers_are_refused(others):
    with pytest.raises(RewardError, match=r"row 7.*extra_info\.other_answers"):
        RuleReward("json").check([row(TRUTH, other_answers=others)])


def test_extreme_answers_are_invalid_and_do_not_crash():
    child = {"$ref": "#"}
    for _ in range(8):
        child = {"allOf": [child]}
    schema = {"properties": {"a": child, "n": {"multipleOf": 0.5}}}
    assert score("json", '{"a": {"a": {"n": 1.5}}}', schema=schema).value == 1
    assert score("json", '{"n": ' + "9" * 400 + "}", schema=schema).value == 1
    for response in ['{"a":' * 100 + "1" + "}" * 100, '{"n": 1e999}']:
        assert score("json", response, schema=schema).value == 0.2


@pytest.mark.parametrize("schema", [{"name": "person", "schema": SCHEMA}, {"name": "string"}])
def test_a_schema_that_constrains_nothing_is_refused(schema):
    with pytest.raises(RewardError, match="no keyword such as type"):
        RuleReward("json").check([schema_row(schema)])
    assert "no keyword such as type" in schema_error(json.dumps(schema))


def schema_row(schema, truth=None):
    return DataRow("json_output", "", truth, {"schema": schema}, "row 1")


@pytest.mark.parametrize(("price", "valid"), [("19.99", 1), ("1e2", 1), ("19.995", 0), ("1e999", 0)])
def test_multiples_are_decimal(price, valid):
    schema, text = {"properties": {"a": {"multipleOf": 0.01}}}, f'{{"a": {price}}}'
    (result,) = RuleReward("json_exact").score([Sample(schema_row(schema), text, text)])
    assert result.value == valid and answer_violation('{"a": 19.99}', json.dumps(schema)) is None


def test_an_answer_that_the_library_cannot_check_is_wrong_and_counted():
    # The library takes the length of `items`, but only on meeting a list.
    inner = {"items": True, "additionalItems": False}
    schema = {"$schema": "http://json-schema.org/draft-07/schema", "properties": {"a": inner}}
    texts = ['{"a": [1]}', '{"a": 1}']
    wrong, right = RuleReward("json").score([Sample(schema_row(schema), text, text) for text in texts])
    assert (wrong.value, wrong.parts["rule_exhausted"], right.value) == (0.2, 1, 1)


def test_answers_and_truths_are_checked_within_the_time_limit():
    clashing = {"patternProperties": {"(?i)^a": {}, "(?i)^b": {}}, "additionalProperties": False}
    endless = schema_row({"properties": {"a": {"pattern": r"^(\w+\s?)*$"}}}, {"a": "a" * 60 + "!"})
    with closing(RuleSource(RuleReward("json"), num_workers=1, timeout=1)) as source:
        with pytest.raises(RewardError, match=r"row 1: .*global flags"):
            source.check([schema_row(clashing)])
        text = json.dumps({"a": "a" * 60 + "!"})
        (slow,) = source.score([Sample(replace(endless, ground_truth=None), text, text)], fail_fast=True)
        assert (slow.value, slow.parts["acc"], slow.parts["rule_exhausted"]) == (0, 0, 1)
        with pytest.raises(RewardError, match=r"breaks extra_info\.schema"):
            source.check([schema_row(SCHEMA, {"name": 1})])
        with pytest.raises(
            RewardError, match=r"row 1: .* cannot check this row's ground truth: it took longer"
        ):
            source.check([endless])
