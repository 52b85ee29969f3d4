"""Whether two answers are equal, unequal, or equal only in one of their readings."""

import re
from decimal import Context, Decimal
from fractions import Fraction
from itertools import product
from typing import NamedTuple

from thinkrl.rewards.math.checker import MathChecker
from thinkrl.rewards.math.quantities import Doubt, Meaning, meanings, times
from thinkrl.rewards.math.spelling import TEXT_COMMAND, tidied
from thinkrl.rewards.math.units import conversion

# A far longer answer than the gold is wrong unparsed, so that a flood cannot time out unscored.
MAX_PARSED_CHARACTERS = 400
_MAX_GOLD_CHARACTERS = 2000
_NUMBER = r"\d[\d.,]*+"
_UNFINISHED_SUM = re.compile(rf"-?{_NUMBER}(?: ?(?:[-+*]|\\times|\\cdot) ?{_NUMBER})+")
_GAP = re.compile(rf"{TEXT_COMMAND}|\\q?quad|[ ,;}}]|\b(?:or|and|maybe|perhaps|possibly)\b")
_NAME = re.compile(r"(\\?[a-zA-Z]+(?:_\w|_\{\w+\})?) ?(?:=|\\approx|\u2248) ?([^=]+)")
_EULER = re.compile(r"(?<![a-zA-Z\\])e(?![a-zA-Z]|[-+]?\d)")
_SHORTENED_BY_EXCEL = re.compile(r"-?\d\.\d{5}E\+(?:1[1-9]|[2-9]\d)")
# These are other ways to read the same digits, so none converts into another.
_READINGS = re.compile(r"ratio|%|digits|base \d+")


class Comparer(NamedTuple):
    """Compares numbers exactly, and leaves formulas to math-verify.

    Attributes:
        checker: Runs math-verify.
        decimal_mark: That of the data, if it is known.
    """

    checker: MathChecker
    decimal_mark: str | None

    def is_equal(self, gold: str, answer: str, *, is_gold: bool = True) -> bool | None:
        """Return whether two answers are equal, or None if that depends on how they are read.

        Args:
            gold: The expected answer.
            answer: The given one.
            is_gold: The first is the data's, and not another answer of the model's.

        Raises:
            CheckError: math-verify gave no verdict.
        """
        if gold == answer:
            return True
        if len(gold) > _MAX_GOLD_CHARACTERS:
            return False
        if len(answer) > max(MAX_PARSED_CHARACTERS, 2 * len(gold)):
            return False
        gold, answer = _without_names(tidied(gold), tidied(answer))
        if _in_plain_type(gold) == _in_plain_type(answer):
            return True
        if _EULER.search(gold):  # Then `2e+1` is a sum.
            answer = re.sub(r"(?<=\d)e(?=[-+]\d)", "e ", answer)
        expected = meanings(gold, self.decimal_mark, is_gold=is_gold)
        given = meanings(answer, self.decimal_mark, is_gold=False)
        doubts = {self._doubt(*pair) for pair in product(expected, given)} - {None}
        if doubts & {Doubt.NONE, Doubt.SOME}:
            return True
        return None if doubts or _may_be_shortened(gold, given) else False

    def _doubt(self, gold: Meaning, answer: Meaning) -> int | None:
        """Return how doubtful it is that two meanings are the same, or None if they are not."""
        doubt, factor = gold.doubt + answer.doubt, Fraction(1)
        if gold.unit and answer.unit:
            if gold.unit == answer.unit == "%" or gold.unit == answer.unit == "digits":
                return None  # Their other readings decide.
            converted = _conversion(answer.unit, gold.unit)
            if converted == 0:
                return None
            if converted is None or (gold.is_letter and answer.is_letter and converted != 1):
                doubt += Doubt.MUCH
            factor = converted or factor
        elif gold.is_letter and re.fullmatch(r"(?![mg]$)[a-zA-Z](?:\^.*)?", gold.unit):
            return None  # In a gold it is a variable, as in `7s`, and the answer lacks it.
        elif gold.is_letter or answer.is_letter:
            doubt += Doubt.MUCH
        return doubt if self._has_value(gold.value, answer.value, factor) else None

    def _has_value(self, gold: Fraction | str, answer: Fraction | str, factor: Fraction) -> bool:
        if factor != 1:
            answer = times(answer, factor) if isinstance(answer, str) else answer * factor
        if isinstance(gold, Fraction) and isinstance(answer, Fraction):
            # Most answers are settled here, without starting the checker.
            if gold == answer or _is_float_noise(gold, answer) or _is_float_noise(answer, gold):
                return True
            is_near = abs(gold - answer) * 10_000 < abs(gold)
            if not is_near or (_as_decimal(gold) is None) == (_as_decimal(answer) is None):
                return False
        elif isinstance(gold, Fraction) and _is_no_single_number(str(answer)):
            return False
        if isinstance(gold, str) and isinstance(answer, Fraction) and _is_row(gold):
            return False
        return self.checker.is_equal(_latex(gold), _latex(answer))


def _conversion(unit: str, into: str) -> Fraction | None:
    if _READINGS.fullmatch(unit) and _READINGS.fullmatch(into):
        return Fraction(unit == into)
    return conversion(unit, into)


def _without_names(gold: str, answer: str) -> tuple[str, str]:
    """Drop the `x =` that one side has, or that both share."""
    first, second = _NAME.fullmatch(gold), _NAME.fullmatch(answer)
    if first and second:
        return (first[2], second[2]) if first[1] == second[1] else (gold, answer)
    if first and "=" not in answer:
        return first[2], answer
    return (gold, second[2]) if second and "=" not in gold else (gold, answer)


def _in_plain_type(text: str) -> list[str]:
    return re.sub(rf"{TEXT_COMMAND}([^{{}}]*)\}}", r" \1 ", text).split()


def _is_no_single_number(text: str) -> bool:
    return bool(_UNFINISHED_SUM.fullmatch(text)) or _is_row(text)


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


def _may_be_shortened(gold: str, given: list[Meaning]) -> bool:
    """Excel saves 123456789012 as 1.23457E+11."""
    if not _SHORTENED_BY_EXCEL.fullmatch(gold):
        return False
    values = (meaning.value for meaning in given if isinstance(meaning.value, Fraction))
    return any(Context(prec=6).divide(v.numerator, v.denominator) == Decimal(gold) for v in values)


def _latex(value: Fraction | str) -> str:
    if isinstance(value, str):
        return value
    if (decimal := _as_decimal(value)) is not None:
        return format(decimal, "f")
    return f"\\frac{{{Decimal(value.numerator)}}}{{{Decimal(value.denominator)}}}"
