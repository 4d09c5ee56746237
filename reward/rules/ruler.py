"""Compare two short answers with the mathruler library, as the geometry3k and numina rules do.

The library hands answers to SymPy's parser, which runs them as Python. `_are_equal` takes the place of
that comparison, so a response is never run. The caller sets the time limit.
"""

import ast
import logging
import operator
from collections.abc import Callable
from decimal import Decimal
from functools import cache
from types import ModuleType
from typing import Any

from reward.errors import RewardError, describe
from reward.rules.truth_text import plain_number

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
# SymPy's tokenizer wraps each number and variable in one of these.
_ATOMS = ("Float", "Integer", "Number", "Symbol")
_FUNCTIONS, _CONSTANTS = ("factorial", "factorial2", "ln", "sqrt"), ("pi",)


@cache
def load_library() -> ModuleType:
    """Import mathruler's grader. Raises RewardError unless it is installed."""
    try:
        from mathruler import grader
    except ImportError as error:
        raise RewardError(
            f"The geometry3k and numina rules need mathruler ({describe(error)}). "
            "Install it with: pip install 'cohort-rl[math]'"
        ) from error
    if not hasattr(grader, "are_equal_under_sympy"):
        raise RewardError(
            "This release of mathruler could run a response as code. "
            "Install the supported one with: pip install 'cohort-rl[math]'"
        )
    grader.are_equal_under_sympy = _are_equal
    # It warns of each malformed formula in a response.
    logging.getLogger("pylatexenc").setLevel(logging.ERROR)
    return grader


def accepts(answer: str, truth: str) -> bool:
    given, wanted = plain_number(answer), plain_number(truth)
    # The library reads numbers as floats, and rounds those within 1e-7 of a whole one.
    if given and wanted and Decimal(given) != Decimal(wanted):
        return False
    return bool(answer.strip()) and bool(load_library().grade_answer(answer, truth))


def _are_equal(truth: str, answer: str) -> bool:
    """Parse each side alone. In `(truth)-(answer)`, the answer `1.0e99)+(1.0e99` rounds any number away."""
    import sympy

    if not load_library().should_allow_eval(f"({truth})-({answer})"):
        return False
    try:
        return bool(sympy.simplify(parse_arithmetic(f"({truth})") - parse_arithmetic(f"({answer})")) == 0)
    except (MemoryError, RecursionError):  # The caller records these as exhaustion.
        raise
    except Exception:  # SymPy can raise anything on a malformed formula.
        return False


def parse_arithmetic(text: str) -> Any:
    """Read a formula such as `2sqrt(3)+x^2` as a SymPy expression. Raises an exception on other text."""
    import sympy
    from sympy.parsing import sympy_parser

    names = {name: getattr(sympy, name) for name in (*_ATOMS, *_FUNCTIONS, *_CONSTANTS)}
    steps = (*sympy_parser.standard_transformations, sympy_parser.implicit_multiplication_application)
    code = sympy_parser.stringify_expr(text.replace("^", "**"), {}, names, steps)

    def build(node: ast.AST) -> Any:
        match node:
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](build(left), build(right))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](build(operand))
            case ast.Name(name) if name in _CONSTANTS:
                return names[name]
            case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS:
                return names[name](build(argument))
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str(variable))], []):
                return sympy.Symbol(variable)
            case ast.Call(ast.Name(name), [ast.Constant(int() | str() as digits)], []) if name in _ATOMS:
                # Given any text, `Number` would fall back on SymPy's parser.
                return sympy.Float(digits) if name == "Float" else sympy.Integer(int(digits))
        raise ValueError("it is not arithmetic")

    return build(ast.parse(code, mode="eval").body)
