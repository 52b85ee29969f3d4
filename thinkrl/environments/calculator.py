"""Arithmetic on a model's text, which is parsed and never run."""

import ast
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

Number = Fraction | float

_MAX_CHARACTERS, _MAX_BITS = 500, 4096
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    **{name: getattr(math, name) for name in ("sqrt", "exp", "log", "sin", "cos", "tan")},
}
_CONSTANTS = {"pi": math.pi, "e": math.e}


def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Such as (12 + 30) * 2^3 / sqrt(16).
    """
    value = evaluate(str(expression))
    if isinstance(value, Fraction) and value.denominator == 1:
        return str(value)
    # Twelve digits hide the rounding of floats, but must not hide the fraction of a large number.
    return f"{float(value):.{12 if abs(float(value)) < 1e6 else 17}g}"


def evaluate(expression: str) -> Number:
    """Return an expression's value, exactly where it is rational."""
    if len(expression) > _MAX_CHARACTERS:
        raise ValueError(f"the expression has more than {_MAX_CHARACTERS} characters")
    return _value_of(ast.parse(expression.strip().replace("^", "**"), mode="eval").body)


def _value_of(node: ast.expr) -> Number:
    value: Any
    match node:
        case ast.Constant(int() | float() as number) if not isinstance(number, bool):
            value = Fraction(str(number))
        case ast.Name(name) if name in _CONSTANTS:
            value = _CONSTANTS[name]
        case ast.BinOp(left, ast.Pow(), right):
            value = _power(_value_of(left), _value_of(right))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_value_of(left), _value_of(right))
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_value_of(operand))
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](*map(_value_of, arguments))
        case _:
            raise ValueError(f"use numbers, + - * / // % ^ and {', '.join(_FUNCTIONS)}")
    if isinstance(value, complex):
        raise ValueError("the result is not a real number")
    result: Number = Fraction(value) if isinstance(value, int) else value
    if _bits(result) > _MAX_BITS:
        raise OverflowError("the result is too large")
    return result


def _power(base: Number, exponent: Number) -> Any:
    # Checked first, as computing 9^9^9 would take for ever.
    if _bits(base) * abs(float(exponent)) > 2 * _MAX_BITS:
        raise OverflowError("the result is too large")
    return base**exponent


def _bits(value: Number) -> int:
    return (
        max(map(abs, value.as_integer_ratio())).bit_length() if isinstance(value, Fraction) else 0
    )
