"""The exact value of a number in digits or in English words."""

import re
from fractions import Fraction

SCALES = {
    word: Fraction(value)
    for value, words in {
        "100": "hundred hundreds",
        "1e3": "thousand thousands tausend",
        "1e4": "\u4e07 \u842c",
        "1e5": "lakh lakhs",
        "1e6": "million millions mn mln mio millionen millones milioni",
        "1e7": "crore crores",
        "1e8": "\u4ebf \u5104",
        "1e9": "billion billions bn bln mrd milliard milliards milliarde milliarden",
        "1e12": "trillion trillions tn",
        "1e15": "quadrillion",
        "1e18": "quintillion",
        "12": "dozen dozens",
        "1/2": "half halves",
        "1/3": "thirds",
        "1/4": "fourths",
        "1/5": "fifths",
        "1/6": "sixths",
        "1/7": "sevenths",
        "1/8": "eighths",
        "1/9": "ninths",
        "1/10": "tenths",
        "1/100": "hundredths",
        "1/1000": "thousandths \u2030",
        "1e-6": "millionths",
    }.items()
    for word in words.split()
}
"""What a word after a number multiplies it by."""

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: value for value, word in enumerate(_SMALL.split())}
_WORDS |= {word: 10 * value for value, word in enumerate(_TENS.split(), start=2)}
_PARTS = {"quarter": Fraction(1, 4), "quarters": Fraction(1, 4)} | {
    spelling: value
    for word, value in SCALES.items()
    if value < 1
    for spelling in (word, word.removesuffix("s"))
}

_DIGITS = r"[.,]?\d[\d.,' _]*?"
_WHOLE = re.compile(
    r"\d*|[1-9]\d{0,2}([,.' _])\d{3}(?:\1\d{3})*|[1-9]\d?(?:,\d\d)+,\d{3}"  # The last is India's.
)
_DECIMALS = re.compile(r"\d*|(?:\d{3} )+\d{1,3}")
_SCIENTIFIC = re.compile(
    rf"({_DIGITS})(?: ?[eE]([-+]?\d{{1,4}})"
    r"| ?(?:\\times|\\cdot|[x*]) ?10 ?\^ ?\{ ?([-+]?\d{1,4}) ?\})"
)
_FRACTION = re.compile(
    rf"(?:({_DIGITS})(?: and | |(?=\\)))??"
    r"(?:\\frac\{ ?(-?[\d.,]+) ?\} ?\{ ?([\d.,]+) ?\}|([\d.,]+) ?/ ?([\d.,]+))"
)
_REPEATING = re.compile(
    r"(\d*)[.,](\d*?)(?:\\(?:overline|bar|dot) ?\{?(\d+)\}?|(\d+?)\4+ ?(?:\.{3}|\\l?dots))"
)


def value_of(text: str, mark: str) -> Fraction | None:
    """Return the value of an unsigned number, if it is one when `mark` is the decimal mark."""
    if match := _SCIENTIFIC.fullmatch(text):
        mantissa = _decimal(match[1], mark)
        return mantissa and mantissa * Fraction(10) ** int(match[2] or match[3])
    if match := _FRACTION.fullmatch(text):
        return _fraction(match[1], match[2] or match[4], match[3] or match[5], mark)
    if match := _REPEATING.fullmatch(text):
        whole, once, period = match[1] or "0", match[2], match[3] or match[4]
        rest = Fraction(int(period), 10 ** len(period) - 1)
        return (int(whole + once) + rest) / Fraction(10) ** len(once)
    decimal = _decimal(text, mark)
    return _in_words(text) if decimal is None else decimal


def _decimal(text: str, mark: str) -> Fraction | None:
    whole, _, decimals = text.partition(mark)
    if text.endswith(mark) or not (text and _WHOLE.fullmatch(whole)):
        return None
    if not _DECIMALS.fullmatch(decimals):
        return None
    return Fraction(re.sub(r"\D", "", whole) + "." + decimals.replace(" ", ""))


def _fraction(whole: str | None, above: str, below: str, mark: str) -> Fraction | None:
    numerator, denominator = _decimal(above.removeprefix("-"), mark), _decimal(below, mark)
    if numerator is None or not denominator:
        return None
    part = (-numerator if above.startswith("-") else numerator) / denominator
    if whole is None:
        return part
    start = _decimal(whole, mark)
    return start + part if start is not None and start.denominator == 1 and 0 < part < 1 else None


def _in_words(text: str) -> Fraction | None:
    """Read "two hundred and five", "two thirds", "3 and a half" or "1 million 200 thousand"."""
    words = re.sub(r"(?<=[a-z])(?:-|, )(?=[a-z])", " ", text.lower()).split()
    if words[:2] == ["half", "a"] and len(words) == 3 and words[2] in SCALES:
        return SCALES[words[2]] / 2
    if not words or words[-1] not in _PARTS:
        return None if words == ["a"] else _cardinal(words)
    whole, _, count = " ".join(words[:-1]).rpartition(" and ")
    start = _cardinal(whole.split()) if whole else Fraction(0)
    parts = _cardinal((count or "one").split())
    # "7 quarters" are coins, and "5 third" is the start of "5 third graders".
    if start is None or parts is None or count.isdigit():
        return None
    return start + parts * _PARTS[words[-1]]


def _cardinal(words: list[str]) -> Fraction | None:
    total, group, room = Fraction(0), Fraction(0), 1000
    for index, word in enumerate(words):
        value = (
            int(word) if word.isdecimal() else _WORDS.get(word if index or word != "a" else "one")
        )
        if value is not None and value < room:
            group, room = group + value, 10 if word in _TENS.split() else 0
        elif word in ("hundred", "dozen") and group and (word == "hundred" or words[0] == "a"):
            group, room = group * SCALES[word], 100
        elif SCALES.get(word, 0) >= 1000 and group:
            total, group, room = total + group * SCALES[word], Fraction(0), 1000
        elif word != "and" or room < 100 or index in (0, len(words) - 1):
            return None
    return total + group if words else None
