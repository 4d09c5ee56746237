"""JSON Schema validity, for preparation and the rules alike.

A schema is checked whole before use, and nothing is ever fetched for it.
"""

import math
import re
from collections.abc import Iterator
from fractions import Fraction
from functools import cache, lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any

import jsonschema
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from data_prep.errors import excerpt
from data_prep.rows.json_objects import Unchecked, parse_object

# jsonschema's default registry downloads what it lacks, and reads file: addresses. This one cannot.
_NOTHING_TO_FETCH: Registry[Any] = Registry()
_DRAFTS = {
    "json-schema.org/draft-04/schema": jsonschema.Draft4Validator,
    "json-schema.org/draft-06/schema": jsonschema.Draft6Validator,
    "json-schema.org/draft-07/schema": jsonschema.Draft7Validator,
    "json-schema.org/draft/2019-09/schema": jsonschema.Draft201909Validator,
    "json-schema.org/draft/2020-12/schema": jsonschema.Draft202012Validator,
    "json-schema.org/schema": jsonschema.Draft202012Validator,
}


class Schema:
    def __init__(self, text: str) -> None:
        """Raises ValueError for a schema that could fail on some response, or that no object satisfies."""
        schema = parse_object(text)
        draft = _draft_of(schema)
        try:
            _check_keywords(schema, draft)
            _check_references(schema, draft)
        except RecursionError:
            raise ValueError("it is nested too deeply to check") from None
        types = schema.get("type", "object")
        if "object" not in (types if isinstance(types, list) else [types]):
            raise ValueError(f"its type is {excerpt(types)}, but an answer is an object; put it under a key")
        if not schema.keys() & draft.VALIDATORS:
            raise ValueError(
                "it has no keyword such as type or properties, so every object would follow it; "
                "if it wraps a schema, give that by itself"
            )
        self._validator = _with_decimal_multiples(draft)(schema, registry=_NOTHING_TO_FETCH)

    def violation(self, value: Any) -> str | None:
        """Say where and how the value breaks the schema, or return None if it is valid."""
        try:
            error = next(self._validator.iter_errors(value), None)
        except RecursionError:
            # Schemas that loop are refused, so the value's own depth is the cause.
            return Unchecked("it is nested too deeply to check")
        except OverflowError:
            return Unchecked("it holds a number too large to check")
        except (MemoryError, ImportError, OSError):
            raise
        except Exception as failure:  # Only some values lead the library to what it cannot handle.
            return Unchecked(f"jsonschema fails on it with {excerpt(failure)}")
        return None if error is None else f"{excerpt(error.json_path)} fails {excerpt(error.validator)}"


read_schema = lru_cache(maxsize=1024)(Schema)


@cache
def _with_decimal_multiples(draft: Any) -> Any:
    """Check `multipleOf` in decimal, since in binary 19.99 is not a multiple of 0.01."""

    def multiple_of(validator: Any, step: float, value: Any, _schema: Any) -> Iterator[Exception]:
        if validator.is_type(value, "number") and (
            abs(value) == math.inf or Fraction(str(value)) % Fraction(str(step))
        ):
            yield jsonschema.ValidationError(f"it is not a multiple of {step}")

    return jsonschema.validators.extend(draft, {"multipleOf": multiple_of})


def _draft_of(schema: dict[str, Any]) -> Any:
    if "$schema" not in schema:
        return jsonschema.Draft202012Validator
    name = schema["$schema"]
    if isinstance(name, str):
        # Schemas in the wild mix up http and https.
        address = name.partition("://")[2].rstrip("#")
        if address in _DRAFTS:
            return _DRAFTS[address]
    raise ValueError(f"its $schema {excerpt(name)} is no known draft from 4 on; leave it out to use 2020-12")


def _check_keywords(schema: Any, draft: Any) -> None:
    try:
        draft.check_schema(schema)
    except jsonschema.SchemaError as error:
        hint = "; in parquet, save schemas as JSON text" if error.instance is None else ""
        raise ValueError(
            f"{excerpt(error.instance)} at {excerpt(error.json_path)} is not valid JSON Schema{hint}"
        ) from None
    except OverflowError as error:
        raise ValueError(f"a pattern in it cannot be compiled ({error})") from None


def _check_references(schema: dict[str, Any], draft: Any) -> None:
    """Follow every reference now, since the validator meets one only when a response leads it there."""
    specification = specification_with(draft.ID_OF(draft.META_SCHEMA))
    root = specification.create_resource(schema)
    pending = [(root, _NOTHING_TO_FETCH.resolver_with_root(root))]
    applied_to_same_value: dict[int, list[int]] = {}
    while pending:
        resource, resolver = pending.pop()
        node = resource.contents
        if not isinstance(node, dict) or id(node) in applied_to_same_value:
            continue
        _check_key_patterns(node)
        applied = applied_to_same_value[id(node)] = [id(branch) for branch in _branches(node)]
        # Where `dependencies` mixes schemas with lists of names, subresources() gives both kinds or neither.
        children = [*resource.subresources(), *map(specification.create_resource, _branches(node))]
        pending += [
            (child, resolver.in_subresource(child)) for child in children if isinstance(child.contents, dict)
        ]
        for reference in (node[key] for key in ("$ref", "$dynamicRef") if key in node):
            try:
                target = resolver.lookup(reference)
            except (Unresolvable, ValueError, TypeError, AttributeError):
                raise ValueError(
                    f"its $ref {excerpt(reference)} points at nothing inside it, and nothing is fetched; "
                    "copy the target under $defs"
                ) from None
            if id(target.contents) not in applied_to_same_value:
                # The target may lie under a keyword that the draft does not know, and so did not check.
                _check_keywords(target.contents, draft)
            applied.append(id(target.contents))
            pending.append((specification.create_resource(target.contents), target.resolver))
    try:
        TopologicalSorter(applied_to_same_value).prepare()
    except CycleError:
        raise ValueError("its references form a loop that never reaches a field") from None


def _branches(node: dict[str, Any]) -> Iterator[Any]:
    """Yield the subschemas that apply to the same value as `node`."""
    yield from (node[key] for key in ("not", "if", "then", "else") if key in node)
    for key in ("allOf", "anyOf", "oneOf"):
        if isinstance(node.get(key), list):
            yield from node[key]
    for key in ("dependentSchemas", "dependencies"):
        if isinstance(node.get(key), dict):
            yield from node[key].values()


def _check_key_patterns(node: dict[str, Any]) -> None:
    """Compile `patternProperties`: draft 4 does not, and for additionalProperties the library joins them."""
    patterns = list(node.get("patternProperties", ()))
    for pattern in [*patterns, "|".join(patterns) if "additionalProperties" in node else ""]:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"its pattern {excerpt(pattern)} cannot be compiled ({error})") from None
