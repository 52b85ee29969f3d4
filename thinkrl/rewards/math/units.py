"""What may follow a number, or stand before it: a scale, a currency or a unit."""

import re
from fractions import Fraction
from typing import NamedTuple

from thinkrl.rewards.math.numerals import SCALES
from thinkrl.rewards.math.spelling import TEXT_COMMAND, rewrites

# Each unit's size in the first of its kind, and its names.
_KINDS = {
    "length": {
        "1": "m meter metre",
        "1e3": "km kilometer kilometre",
        "1e-2": "cm centimeter centimetre",
        "1e-3": "mm millimeter millimetre",
        "1e-6": "\u03bcm micron",
        "1e-9": "nm nanometer nanometre",
        "0.0254": "in inch inches",
        "0.3048": "ft foot feet",
        "0.9144": "yd yard",
        "1609.344": "mi mile",
    },
    "mass": {
        "1": "g gram",
        "1e3": "kg kilogram",
        "1e-3": "mg milligram",
        "453.59237": "lb",
        "28.349523125": "oz ounce",
    },
    "time": {
        "1": "s sec second",
        "1e-3": "ms millisecond",
        "60": "min minute",
        "3600": "h hr hour",
        "86400": "day",
        "604800": "week",
    },
    "months": {"1": "month", "12": "yr year"},
    "volume": {"1": "l L liter litre", "1e-3": "ml mL milliliter millilitre"},
    "speed": {"1": "m/s", "5/18": "km/h kph", "0.44704": "mph"},
    "energy": {"1": "J joule", "1e3": "kJ", "1e6": "MJ", "3.6e6": "kWh"},
    "electronvolts": {"1": "eV", "1e3": "keV", "1e6": "MeV", "1e9": "GeV"},
    "power": {"1": "W watt", "1e3": "kW", "1e6": "MW"},
    "frequency": {"1": "Hz hertz", "1e3": "kHz", "1e6": "MHz", "1e9": "GHz"},
    "pressure": {"1": "Pa pascal", "1e3": "kPa", "1e6": "MPa"},
    "force": {"1": "N newton", "1e3": "kN"},
    "voltage": {"1": "V volt"},
    "current": {"1": "A amp ampere", "1e-3": "mA"},
    "temperature": {"1": "K kelvin"},
    "angle": {"1": "\u00b0 deg degree"},
    "percent": {"1": "% percent pct"},
    "dollars": {"1": "$ US$ USD dollar", "1e-2": "\u00a2 cent"},
    "euros": {"1": "\u20ac EUR euro"},
    "sterling": {"1": "\u00a3 GBP"},
    "yen": {"1": "\u00a5 JPY yen"},
    "crowns": {"1": "kr"},
    "rupees": {"1": "\u20b9 INR Rs rupee"},
}
_UNITS = {
    spelling: (kind, Fraction(size))
    for kind, sizes in _KINDS.items()
    for size, names in sizes.items()
    for name in names.split()
    for spelling in ([name, f"{name}s"] if len(name) > 2 or name in ("lb", "hr") else [name])
}
_SIGNS = r"$\u00a2-\u00a5\u20a0-\u20bf"
CURRENCY = rf"(?:(?:US|[ACR])?[{_SIGNS}]|(?:USD|EUR|GBP|JPY|INR|CNY|CHF|CAD|AUD|Rs\.?)(?![a-zA-Z]))"
SHORT_SCALES = {
    **dict.fromkeys(("k", "K", "grand"), 10**3),
    **dict.fromkeys(("m", "M", "MM", "mil"), 10**6),
    **dict.fromkeys(("b", "B"), 10**9),
}
"""These scale an amount of money. After another number they may be a unit or a variable."""
UNIT_IN_PROSE = "|".join(
    re.escape(name) for name in sorted(_UNITS.keys() - {"in", "A", "$"}, key=len, reverse=True)
)

_TEXT = re.compile(TEXT_COMMAND + r"([^{}]*)\}")
_UNIT_REWRITES = rewrites(
    (rf"\\mu ?({TEXT_COMMAND})? ?", "\\1\u03bc"),
    (r"\\Omega", " ohm"),
    (r"\\AA\b", " angstrom"),
    (r"\\q?quad", " "),
    (rf"({TEXT_COMMAND}[^{{}}]*)(\^\{{-?\d\}})\}}", r"\1}\2"),
    (rf"\\frac\{{({_TEXT.pattern})\}}\{{({_TEXT.pattern}(?:\^\{{\d\}})?)\}}", r"\1/\3"),
)
_WORD = re.compile(rf"[^\W\d_]+|[%\u00b0\u2030{_SIGNS}]")
_UNIT = re.compile(rf"(?:(?>{_WORD.pattern})(?:\^\{{-?\d\}})?(?:[ /.'-]|\\cdot)*+)++")
_MATHEMATICS = re.compile(
    r"\b(?:or|not|half|zero|pi|e|i|(?:arc)?(?:sin|cos|tan|cot)h?|csc|log|ln|exp|sqrt|mod|factorial"
    r"|plus|minus|abcd?|xyz)\b|^(?:and|squared|cubed|to the)\b"
)


class Suffix(NamedTuple):
    """The words after a number.

    Attributes:
        scale: What they multiply it by, as "million" does.
        unit: The rest of them.
        may_be_variables: They are bare letters, as in `7 m`.
    """

    scale: Fraction
    unit: str
    may_be_variables: bool


def read_suffix(text: str) -> Suffix | None:
    """Read what follows a number, or return None if that is more mathematics."""
    for pattern, replacement in _UNIT_REWRITES:
        text = pattern.sub(replacement, text)
    plain = " ".join(_TEXT.sub(r" \1", text).replace("per cent", "percent").split())
    plain = plain.removeprefix("(").removesuffix(")").replace(" ^", "^")
    if not _UNIT.fullmatch(plain) or _MATHEMATICS.search(plain):
        return None
    bare = _WORD.findall(_TEXT.sub(" ", text).replace(r"\cdot", " "))
    if bare and not _is_name(bare[0], is_apart=text.startswith(" ")):
        return None
    scale, words = Fraction(1), plain.rstrip(".").split()
    while words and (word := words[0].lower().rstrip(".")) in SCALES:
        scale, words = scale * SCALES[word], words[1:]
    is_letters = bool(bare) and all(w.isascii() and w.isalpha() and len(w) < 3 for w in bare)
    return Suffix(scale, " ".join(words), is_letters and bare[0] not in SCALES)


def _is_name(word: str, *, is_apart: bool) -> bool:
    if word in _UNITS or word in SHORT_SCALES or word.lower() in SCALES:
        return True
    if word in ("st", "nd", "rd", "th"):
        return True
    is_greek = "\u0370" <= word[0] <= "\u03ff"
    return (is_apart and len(word) > 2) or not (word.isascii() or is_greek)


def conversion(unit: str, into: str) -> Fraction | None:
    """Return how many of `into` make one `unit`: 0 if they differ in kind, and None if unknown."""
    (kind, size), (other_kind, other_size) = _measure(unit), _measure(into)
    if kind == other_kind:
        return (size or Fraction(1)) / (other_size or Fraction(1))
    return Fraction(0) if size and other_size else None


def _measure(unit: str) -> tuple[str, Fraction | None]:
    """Return a unit's kind and size. One that is not known is a kind of its own."""
    unit = re.sub(r" ?/ ?| per ", "/", unit)
    unit = re.sub(r"^(?:square|sq\.?) (\w+)$", r"\1^{2}", unit)
    unit = re.sub(r"^cubic (\w+)$", r"\1^{3}", unit)
    name, _, power = unit.partition("^")
    known = _UNITS.get(name) or (_UNITS.get(name.lower()) if len(name) > 3 else None)
    if known and re.fullmatch(r"(?:\{-?\d\})?", power):
        return known[0] + power, known[1] ** int(power.strip("{}") or 1)
    return unit.lower().removesuffix("s") if len(unit) > 3 else unit.replace(" ", ""), None
