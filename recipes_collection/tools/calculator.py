"""An example of a tool for technique=mtrl. The model sees the function's name, type hints and docstring."""

import ast
import math
import operator
from collections.abc import Callable

_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,  # In floating point, so that 9**9**9 overflows at once.
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def _value(node: ast.expr) -> float:
    """The model writes the expression, so it is never given to `eval`."""
    match node:
        case ast.Constant(int(number) | float(number)):
            return number
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            return _OPERATORS[type(operation)](_value(left), _value(right))
        case ast.UnaryOp(operation, operand) if type(operation) in _OPERATORS:
            return _OPERATORS[type(operation)](_value(operand))
    raise ValueError("use only numbers, brackets and + - * / // % **")


def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers with + - * / // % ** and brackets, such as (3 + 4) * 2.5
    """
    value = _value(ast.parse(str(expression).strip(), mode="eval").body)
    return str(value) if isinstance(value, int) else f"{value:.12g}"
