"""Everything that an answer may mean: `1.234` is one number in London and another in Berlin."""

import re
from collections.abc import Iterator
from enum import IntEnum
from fractions import Fraction
from typing import NamedTuple

from thinkrl.rewards.math.numerals import SCALES, value_of
from thinkrl.rewards.math.spelling import TEXT_COMMAND, rewrites
from thinkrl.rewards.math.units import CURRENCY, SHORT_SCALES, Suffix, conversion, read_suffix

Value = Fraction | str
Mark = str | None
"""The decimal mark of the data, if that is known."""

_PREFIX = re.compile(
    r"(?:(?i:about|approximately|approx\.?|exactly) |(?:\\approx|\u2248|[=']) ?)?"
    rf"([-+]|(?i:minus|negative) )? ?(?:({CURRENCY}) ?(-)?)?"
)
_IN_TEXT = re.compile(TEXT_COMMAND + r" ?([^{}]*?) ?\}")
_SUFFIX_START = re.compile(rf"(?<=[\d}})!])(?!\d)|(?<=[a-z])(?= |{TEXT_COMMAND})")
_LIST_OR_DECIMAL = re.compile(r"-?[1-9]\d*,[1-9]\d*")
_LETTERS = re.compile(r"[a-zA-Z](?: [a-zA-Z](?:\^\S*)?)+")
_JOINED_LETTERS = re.compile(r"(?:[a-zA-Z]|mg)(?:[ ^].*)?")
_CLOCK = re.compile(r"[012]?\d:[0-5]\d")
_HYPHENATED_FRACTION = re.compile(r"(\d+)-(\d+/\d+)")
_WITH_BASE = re.compile(r"([\dA-F]+)_\{?(\d\d?)\}?")
_INNER_UNIT = re.compile(rf"(?<=[\d}}]) ?{TEXT_COMMAND}[^{{}}]*\}}(?:\^\{{\d\}})?(?= ?[,)\]])")
_NO_SUFFIX = Suffix(Fraction(1), "", may_be_variables=False)
_FORMULA_REWRITES = rewrites(
    (r"(?<=\d)(?: |\{,\})(?=\d{3}(?!\d))", ""),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"(?<![\w.])(\d*\.?\d+)[eE](?:\+|(-))?0*(\d+)(?![\w.])", r"{\1 \\times 10^{\2\3}}"),
    (r"(?<![\w.}])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(\\(?:sin|cos|tan|cot|sec|csc)) ?(?:(\d+)\u00b0|\((\d+)\u00b0\))", r"\1(\2\3\\pi/180)"),
    ("%", r"\\%"),
    ("\u00b0", r"^\\circ "),
    (r"\$", ""),
)


class Doubt(IntEnum):
    """How far a meaning is from certain. Equal meanings pay if their doubts add up to below 2."""

    NONE = 0
    SOME = 1
    MUCH = 2


class Meaning(NamedTuple):
    """One way to read an answer.

    Attributes:
        value: An exact number, or else a formula in LaTeX.
        unit: Its unit or currency, if it has one.
        doubt: How unusual this reading is.
        is_letter: The unit is a letter that may be a variable, unless the other side has a unit.
    """

    value: Value
    unit: str = ""
    doubt: Doubt = Doubt.NONE
    is_letter: bool = False


def meanings(text: str, mark: Mark, *, is_reference: bool) -> list[Meaning]:
    """Return the readings of a tidied answer. Only a reference answer surely keeps to `mark`."""
    if words := _IN_TEXT.fullmatch(text):
        return [*_amounts(words[1], mark, is_reference), Meaning(text)]
    if based := _WITH_BASE.fullmatch(text):
        return _in_base(based[1], int(based[2]))
    if inner := re.fullmatch(r"\( ?([^()]+?) ?\)", text):
        # Accounts write a negative number in brackets.
        negated = [
            meaning._replace(value=-meaning.value, doubt=Doubt.MUCH)
            for meaning in meanings(inner[1], mark, is_reference=is_reference)
            if isinstance(meaning.value, Fraction)
        ]
        return [Meaning(_formula(text)), *negated]
    if _CLOCK.fullmatch(text):  # As ratios, 4:30 and 2:15 are equal.
        return [Meaning(text, doubt=Doubt.SOME)]
    if mixed := _HYPHENATED_FRACTION.fullmatch(text):
        found = _amounts(f"{mixed[1]} {mixed[2]}", mark, is_reference)
        return [Meaning(text), *(meaning._replace(doubt=Doubt.MUCH) for meaning in found)]
    return _amounts(text, mark, is_reference) or _formulas(text)


def is_list_or_decimal(text: str) -> bool:
    """Return whether a text such as `12,5` is as good a list as it is a number."""
    return bool(_LIST_OR_DECIMAL.fullmatch(text)) and value_of(text.lstrip("-"), ".") is None


def _splits(text: str) -> Iterator[tuple[str, str, Suffix]]:
    """Yield each way to part a text into a start and a suffix, shortest start first."""
    for match in _SUFFIX_START.finditer(text):
        start, rest = text[: match.start()], text[match.start() :]
        if rest and (suffix := read_suffix(rest)):
            yield start.strip(), rest, suffix


def _amounts(text: str, mark: Mark, is_reference: bool) -> list[Meaning]:
    """Return the readings of one number, with any sign, currency, scale and unit."""
    prefix = _PREFIX.match(text)
    if prefix is None:
        return []
    currency = (prefix[2] or "").rstrip(".")
    body = re.sub(r"(?<=\d)[.,]--?$", "", text[prefix.end() :].replace("{,}", ","))
    is_negative = (prefix[1] or prefix[3] or "+") != "+"
    if body.endswith("-") and not is_negative:  # As ledgers print it.
        body, is_negative = body[:-1].strip(), True
    for digits, rest, suffix in [(body, "", _NO_SUFFIX), *reversed(list(_splits(body)))]:
        if values := _values(digits, mark, is_reference):
            found = [
                meaning._replace(doubt=max(meaning.doubt, doubt))
                for value, doubt in values
                for meaning in _with_suffix(
                    -value if is_negative else value, currency, rest, suffix
                )
            ]
            if suffix.may_be_variables and not currency:
                found.append(Meaning(_formula(text)))
            return _with_lists(found, text, mark, is_reference)
    return []


def _values(digits: str, mark: Mark, is_reference: bool) -> list[tuple[Fraction, Doubt]]:
    usual, other = (value_of(digits, point) for point in (",." if mark == "," else ".,"))
    if usual is None:
        return [] if other is None else [(other, Doubt.NONE)]
    if other is None or other == usual or (mark and is_reference):
        return [(usual, Doubt.NONE)]
    return [(usual, Doubt.NONE), (other, Doubt.MUCH)]


def _with_lists(found: list[Meaning], text: str, mark: Mark, is_reference: bool) -> list[Meaning]:
    """Add the reading in which commas part the items of a list."""
    if not re.fullmatch(r"-?\d+(?:,(?:0|[1-9]\d*))+", text) or (is_reference and mark == ","):
        return found
    items = text.replace(",", ", ")
    if not is_list_or_decimal(text):
        return [*found, Meaning(items, doubt=Doubt.MUCH if len(text) > 3 else Doubt.SOME)]
    if is_reference and mark == ".":
        return [Meaning(items)]
    # A reference answer shows whether one number is asked for. The model's does not.
    doubt = Doubt.MUCH if is_reference else Doubt.SOME
    return [Meaning(items, doubt=Doubt.SOME), *(m._replace(doubt=doubt) for m in found)]


def _with_suffix(value: Fraction, currency: str, rest: str, suffix: Suffix) -> list[Meaning]:
    scaled, unit = value * suffix.scale, suffix.unit
    if currency:
        return [Meaning(scaled * SHORT_SCALES.get(unit.partition(" ")[0], 1), currency)]
    if unit and conversion(unit, "%") == 1:
        # "What percentage?" is answered by 25 for 25%, but 0.5 is more often a half.
        doubt = Doubt.NONE if abs(scaled) >= 1 else Doubt.MUCH
        return [Meaning(scaled / 100, "ratio"), Meaning(scaled, "%", doubt)]
    if suffix.scale == SCALES["dozen"]:  # The question may have been "How many dozen?"
        return [Meaning(scaled, unit), Meaning(value, unit, Doubt.MUCH)]
    return _with_unit(scaled, suffix, is_apart=rest.startswith(" "))


def _with_unit(value: Fraction, suffix: Suffix, *, is_apart: bool) -> list[Meaning]:
    """A letter after a number is a unit, a scale or a variable, as the m of `7m` is."""
    is_joined = suffix.may_be_variables and not is_apart
    letters = _JOINED_LETTERS if is_joined else _LETTERS
    is_letter = suffix.may_be_variables and bool(letters.fullmatch(suffix.unit))
    plain = Meaning(value, suffix.unit, is_letter=is_letter)
    first, _, after = suffix.unit.partition(" ")
    if first not in SHORT_SCALES or (first == "m" and not is_joined):
        return [plain]
    large = Meaning(value * SHORT_SCALES[first], after, Doubt.MUCH)
    if first in ("k", "M") and len(after) > 2:  # As in "7k people".
        return [large._replace(doubt=Doubt.NONE)]
    may_be_unit = first in ("m", "K") or (first in ("M", "B", "grand") and not is_joined)
    return [plain, large] if may_be_unit else [large]


def _in_base(digits: str, base: int) -> list[Meaning]:
    """The question tells whether `52` or `42` answers for `52_8`, and the text does not."""
    if not 2 <= base <= 36 or not digits[0].isdigit() or int(max(digits), 16) >= base:
        return [Meaning(f"{digits}_{{{base}}}")]
    value = Fraction(int(digits, base))
    if base == 10:
        return [Meaning(value)]
    found = [Meaning(value, f"base {base}", Doubt.NONE, is_letter=True)]
    return [*found, Meaning(Fraction(digits), "digits", Doubt.MUCH)] if digits.isdigit() else found


def _formulas(text: str) -> list[Meaning]:
    found = [Meaning(_formula(text))]
    for start, _, suffix in _splits(text):
        has_variables = re.search(r"(?<![\\a-zA-Z])[a-zA-Z]", start)
        is_whole = start.count("{") == start.count("}") and re.search(r"\d|\\pi", start)
        if not is_whole or re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", start):
            continue
        if suffix.may_be_variables and has_variables:
            continue
        start = start.replace("%", "") if suffix.unit == "%" else start
        start = _formula(_INNER_UNIT.sub(_unless_it_scales, start))
        value = start if suffix.scale == 1 else times(start, suffix.scale)
        is_letter = suffix.may_be_variables and len(suffix.unit) == 1
        return [Meaning(value, suffix.unit, is_letter=is_letter), *found]
    return found


def _unless_it_scales(unit: re.Match[str]) -> str:
    suffix = read_suffix(unit[0])
    return "" if suffix and suffix.scale == 1 else unit[0]


def _formula(text: str) -> str:
    """Rewrite the spellings that math-verify would misread as products."""
    # As a product of letters, a word would equal its anagrams.
    if text.isalpha() and len(text) > 3 and text.lower() != "infinity":
        return f"\\text{{{text}}}"
    for pattern, replacement in _FORMULA_REWRITES:
        text = pattern.sub(replacement, text)
    return text


def times(formula: str, factor: Fraction) -> str:
    """Return a formula multiplied by a number."""
    return f"({formula}) \\cdot \\frac{{{factor.numerator}}}{{{factor.denominator}}}"
