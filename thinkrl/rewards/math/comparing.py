"""Whether two answers are equal, unequal, or equal only in one of their readings."""

import re
from decimal import Context, Decimal
from fractions import Fraction
from itertools import product
from typing import NamedTuple

from thinkrl.rewards.math.checker import MathChecker
from thinkrl.rewards.math.quantities import Doubt, Mark, Meaning, Value, meanings, times
from thinkrl.rewards.math.spelling import TEXT_COMMAND, tidied
from thinkrl.rewards.math.units import conversion

# An answer far longer than the reference is wrong unparsed, so a flood cannot time out unscored.
MAX_PARSED_CHARACTERS = 400
_MAX_REFERENCE_CHARACTERS = 2000
_NUMBER = r"\d[\d.,]*+"
_UNFINISHED_SUM = re.compile(rf"-?{_NUMBER}(?: ?(?:[-+*]|\\times|\\cdot) ?{_NUMBER})+")
_GAP = re.compile(rf"{TEXT_COMMAND}|\\q?quad|[ ,;}}]|\b(?:or|and|maybe|perhaps|possibly)\b")
_NAME = re.compile(r"(\\?[a-zA-Z]+(?:_\w|_\{\w+\})?) ?(?:=|\\approx|\u2248) ?([^=]+)")
_EULER = re.compile(r"(?<![a-zA-Z\\])e(?![a-zA-Z]|[-+]?\d)")
_SHORTENED_BY_EXCEL = re.compile(r"-?\d\.\d{5}E\+(?:1[1-9]|[2-9]\d)")
# These are other ways to read the same digits, so none converts into another.
_READINGS = re.compile(r"ratio|%|digits|base \d+")


class Comparer(NamedTuple):
    """Compares numbers exactly, and leaves formulas to math-verify in the `checker`."""

    checker: MathChecker
    decimal_mark: Mark

    def is_equal(self, reference: str, answer: str, *, is_reference: bool = True) -> bool | None:
        """Return whether two answers are equal, or None if that depends on how they are read.

        Without `is_reference`, the first is another final answer of the model's.

        Raises:
            CheckError: math-verify gave no verdict.
        """
        if reference == answer:
            return True
        longest = max(MAX_PARSED_CHARACTERS, 2 * len(reference))
        if len(reference) > _MAX_REFERENCE_CHARACTERS or len(answer) > longest:
            return False
        reference, answer = _without_names(tidied(reference), tidied(answer))
        if _in_plain_type(reference) == _in_plain_type(answer):
            return True
        if _EULER.search(reference):  # Then `2e+1` is a sum.
            answer = re.sub(r"(?<=\d)e(?=[-+]\d)", "e ", answer)
        expected = meanings(reference, self.decimal_mark, is_reference=is_reference)
        given = meanings(answer, self.decimal_mark, is_reference=False)
        doubts = {self._doubt(*pair) for pair in product(expected, given)} - {None}
        if doubts & {Doubt.NONE, Doubt.SOME}:
            return True
        return None if doubts or _may_be_shortened(reference, given) else False

    def _doubt(self, reference: Meaning, answer: Meaning) -> int | None:
        """Return how doubtful it is that two meanings are the same, or None if they are not."""
        doubt, factor = reference.doubt + answer.doubt, Fraction(1)
        if reference.unit and answer.unit:
            if reference.unit == answer.unit and answer.unit in ("%", "digits"):
                return None  # Their other readings decide.
            converted = conversion(answer.unit, reference.unit)
            if _READINGS.fullmatch(answer.unit) and _READINGS.fullmatch(reference.unit):
                converted = Fraction(answer.unit == reference.unit)
            if converted == 0:
                return None
            if converted is None or (reference.is_letter and answer.is_letter and converted != 1):
                doubt += Doubt.MUCH
            factor = converted or factor
        elif reference.is_letter and re.fullmatch(r"(?![mg]$)[a-zA-Z](?:\^.*)?", reference.unit):
            return None  # In a reference it is a variable, as in `7s`, which the answer lacks.
        elif reference.is_letter or answer.is_letter:
            doubt += Doubt.MUCH
        return doubt if self._has_value(reference.value, answer.value, factor) else None

    def _has_value(self, reference: Value, answer: Value, factor: Fraction) -> bool:
        if factor != 1:
            answer = times(answer, factor) if isinstance(answer, str) else answer * factor
        if isinstance(reference, Fraction) and isinstance(answer, Fraction):
            # Most answers are settled here, without starting the checker.
            if reference == answer:
                return True
            if _is_float_noise(reference, answer) or _is_float_noise(answer, reference):
                return True
            is_near = abs(reference - answer) * 10_000 < abs(reference)
            if not is_near or (_as_decimal(reference) is None) == (_as_decimal(answer) is None):
                return False
        elif isinstance(reference, Fraction):
            if _UNFINISHED_SUM.fullmatch(str(answer)) or _is_row(str(answer)):
                return False
        elif isinstance(answer, Fraction) and _is_row(reference):
            return False
        return self.checker.is_equal(_latex(reference), _latex(answer))


def _without_names(reference: str, answer: str) -> tuple[str, str]:
    """Drop the `x =` that one side has, or that both share."""
    first, second = _NAME.fullmatch(reference), _NAME.fullmatch(answer)
    if first and second:
        return (first[2], second[2]) if first[1] == second[1] else (reference, answer)
    if first and "=" not in answer:
        return first[2], answer
    return (reference, second[2]) if second and "=" not in reference else (reference, answer)


def _in_plain_type(text: str) -> list[str]:
    return re.sub(rf"{TEXT_COMMAND}([^{{}}]*)\}}", r" \1 ", text).split()


def _is_row(text: str) -> bool:
    """Return whether a text is different numbers side by side, which math-verify may add up."""
    items = set(_GAP.sub(" ", text).split())
    return len(items) > 1 and all(re.fullmatch(r"-?[\d.]+", item) for item in items)


def _as_decimal(value: Fraction) -> Decimal | None:
    """Return a value as a decimal, if that ends."""
    digits = value.numerator.bit_length() + value.denominator.bit_length() + 1
    decimal = Context(prec=digits).divide(value.numerator, value.denominator)
    return decimal if Fraction(decimal) == value else None


def _is_float_noise(printed: Fraction, exact: Fraction) -> bool:
    """Return whether a number such as 0.30000000000000004 is a program's spelling of 0.3."""
    if abs(printed - exact) * 10**15 > abs(exact):
        return False
    long, short = _as_decimal(printed), _as_decimal(exact)
    if long is None or short is None or (printed * 10**6).denominator == 1:
        return False
    return len(short.as_tuple().digits) < 14 and len(long.as_tuple().digits) in (16, 17)


def _may_be_shortened(reference: str, given: list[Meaning]) -> bool:
    """Excel saves 123456789012 as 1.23457E+11."""
    if not _SHORTENED_BY_EXCEL.fullmatch(reference):
        return False
    values = (meaning.value for meaning in given if isinstance(meaning.value, Fraction))
    return any(
        Context(prec=6).divide(v.numerator, v.denominator) == Decimal(reference) for v in values
    )


def _latex(value: Value) -> str:
    if isinstance(value, str):
        return value
    if (decimal := _as_decimal(value)) is not None:
        return format(decimal, "f")
    return f"\\frac{{{Decimal(value.numerator)}}}{{{Decimal(value.denominator)}}}"
