"""A coding problem's tests: the program that runs each one, and whether its output passes.

Nothing here runs code. The expected outputs never leave the trainer, so a program cannot read them.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

DATA_SOURCES = ("codecontests", "apps", "codeforces", "taco")
_TESTS_RUN = 10
_PYTHON_FENCE = re.compile(r"```(?:python3?|py\b)", re.IGNORECASE)
# Solutions for a function's signature expect these names, as on the sites that the problems come from.
_CALLER = """\
import json, sys
names = {{"__name__": "solution"}}
for module in "string re datetime collections heapq bisect copy math random statistics itertools functools \
operator io sys json builtins typing".split():
    exec(f"from {{module}} import *", names)
exec("import string, re, datetime, collections, heapq, bisect, copy, math, random, statistics, itertools, \
functools, operator, io, sys, json", names)
arguments, name = json.load(sys.stdin), {name!r}
exec({code!r}, names)
function = getattr(names["Solution"](), name) if hasattr(names.get("Solution"), name) else names[name]
print("\\n" + json.dumps(function(*arguments)))
"""


@dataclass(frozen=True)
class CodeTest:
    stdin: str
    # The right output as text or, for a function, each value that counts as the right result.
    expected: str | list[Any]
    function: str | None = None

    def program(self, code: str) -> str:
        return _CALLER.format(name=self.function, code=code) if self.function else code

    def passes(self, stdout: str) -> bool:
        if isinstance(self.expected, str):
            return stdout.rstrip("\n") == self.expected.rstrip("\n")
        try:
            return json.loads(stdout.rstrip("\n").rpartition("\n")[2]) in self.expected
        except (ValueError, RecursionError):
            return False


def read_tests(truth: Any) -> list[CodeTest]:
    """Read the first tests of a ground truth. Raises ValueError with what it must be."""
    if isinstance(truth, str):
        with suppress(ValueError, RecursionError):
            truth = json.loads(truth)
    inputs, outputs = (truth.get(key) if isinstance(truth, dict) else None for key in ("inputs", "outputs"))
    if not (isinstance(inputs, list) and isinstance(outputs, list) and 0 < len(inputs) == len(outputs)):
        raise ValueError("it must be an object with equally many inputs and outputs, and at least one")
    if truth.get("assert_case"):
        raise ValueError("it must have no assert_case, which a program would pass by exiting early")
    pairs = list(zip(inputs[:_TESTS_RUN], outputs, strict=False))
    if function := truth.get("fn_name"):
        return [_function_test(str(function), *pair) for pair in pairs]
    return [CodeTest(_as_lines(stdin), _as_lines(stdout)) for stdin, stdout in pairs]


def find_code(text: str) -> str | None:
    """Return the last Python block, or else the first block of any kind. Its fence need not be closed."""
    if len(parts := _PYTHON_FENCE.split(text)) > 1:
        code = parts[-1]
    else:
        code = re.sub(r"\A *[A-Za-z]+ *\n", "", text.partition("```")[2])
    code = code.partition("```")[0]
    return code if code.strip() else None


def _as_lines(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise ValueError("each input and output must be text or a list of lines, unless it has a fn_name")
    return "\n".join(map(str, lines))


def _function_test(function: str, given: Any, output: Any) -> CodeTest:
    arguments = given
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            arguments = [json.loads(line) for line in given.split("\n") if line.strip()]
    if not isinstance(arguments, list):
        raise ValueError("with a fn_name, each input must be a list of arguments, or have one in JSON a line")
    expected = [output]
    if isinstance(given, str) and isinstance(output, str):
        with suppress(ValueError, RecursionError):
            expected.append(json.loads(output))
    elif isinstance(output, list) and len(output) == 1:
        # APPS and TACO wrap some problems' results in a list.
        expected += output
    return CodeTest(json.dumps(arguments), expected, function)
