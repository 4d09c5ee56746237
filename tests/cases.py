"""Where tests find cases that they do not make themselves."""

import json
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SAMPLE_DATA = ROOT.parent / "shared" / "data"

needs_sample_data = pytest.mark.skipif(not SAMPLE_DATA.is_dir(), reason="no samples of public data here")


def reference_cases(file, *prefixes):
    """The cases of tests/reference/<file>.json whose id has one of the prefixes, with "inputs" filled in."""
    content = json.loads((ROOT / "tests" / "reference" / f"{file}.json").read_text(encoding="utf-8"))
    cases = []
    for prefix in prefixes:
        matching = [case for case in content["cases"] if case["id"].startswith(prefix)]
        assert matching, f"no case of {file}.json starts with {prefix}"
        cases += matching
    for case in cases:
        if "input_set" in case:
            case["inputs"] = content["input_sets"][case["input_set"]]
    return [pytest.param(case, id=case["id"], marks=pytest.mark.reference) for case in cases]
