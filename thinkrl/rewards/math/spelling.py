"""One spelling for the characters and LaTeX that an answer may be written in."""

import re
import unicodedata


def rewrites(*rules: tuple[str, str]) -> list[tuple[re.Pattern[str], str]]:
    """Compile pairs of a pattern and its replacement, which are to be applied in order."""
    return [(re.compile(pattern), replacement) for pattern, replacement in rules]


_SUPERSCRIPT = re.compile("[\u207a\u207b]?[\u2070\u00b9\u00b2\u00b3\u2074-\u2079]++")
_VULGAR_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")
_OTHER_DIGIT = re.compile(r"(?![0-9])\d")
_CHARACTERS = str.maketrans(
    {
        **dict.fromkeys("\u2010\u2012\u2013\u2212", "-"),
        **dict.fromkeys("\u200b\u200e\u200f\u2060\ufeff", ""),
        **dict.fromkeys("\u2044\u2215", "/"),
        **dict.fromkeys("\u00b7\u22c5", r"\cdot "),
        "\u00d7": r"\times ",
        "\u03c0": r"\pi ",
        "\u221e": r"\infty ",
        "\u2019": "'",
        "\u066a": "%",
        "\u066b": ".",
        "\u066c": ",",
    }
)
TEXT_COMMAND = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|operatorname) ?\{"
_BETWEEN_NUMBERS = "and(?: a half)?|thousand|[mb]illion"
_REWRITES = rewrites(
    (r"(?<!\\)\$\$?([^$]*[^$\\ ]) ?\$\$?(?!\d)", r"\1"),
    (r"(?<!\\)\\[][()]|\\! ?|\\displaystyle|\\(?:left|right)(?=[][()])", ""),
    (r"(?<!\\)\\[ ,;:]|~|\\thinspace", " "),
    (r"\\([$%])", r"\1"),
    (r"\\euro\b(?:\{\})?", "\u20ac"),
    (r"\\pounds\b", "\u00a3"),
    (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\(?:text)?degree\b", "\u00b0"),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\frac ?(\d)", r"\\frac{\1}"),
    (r"(\\frac\{[^{}]*\}) ?(\d)", r"\1{\2}"),
    (r"\\(?:mathbf|boldsymbol|num) ?\{([^{}]*)\}", r"\1"),
    (TEXT_COMMAND + r"( ?[-+$%,\d\u20ac\u00a3][^{}]*)\}", r"\1"),
    (r"(?<=\d) ?" + TEXT_COMMAND + r"([eE])\} ?(?:\{([-+]?\d+)\}|([-+]?\d+))", r"\1\2\3"),
    (r"^(?:" + TEXT_COMMAND + r")?(?:[Ff]inal )?[Aa]nswer(?: is|:) ?\}?", ""),
    (
        rf"(?<=\d) ?{TEXT_COMMAND} ?({_BETWEEN_NUMBERS}) ?\}}(?= ?\d|\\frac|$)",
        r" \1 ",
    ),
    (r"(?<=\d)\^\{(?:" + TEXT_COMMAND + r")?(st|nd|rd|th)\}+", r"\1"),
    (r"\\ast\b", "*"),
    (r"^\*\*(.+)\*\*$", r"\1"),
    (r"\*\*", "^"),
    (r"\^ ?\(([-+]?\d+)\)|\^([-+]?\d+(?:\.\d+)?)", r"^{\1\2}"),
    (r"\u221a ?(?:(\d+(?:\.\d+)?|[a-z])|\(([^()]*)\))", r"\\sqrt{\1\2}"),
    (r"\s+", " "),
    (r"(?<=\d)[.,]$", ""),
)


def plain_characters(text: str) -> str:
    """Replace typographic signs, superscripts and other scripts' digits, in linear time."""
    if text.isascii():
        return text
    # Unicode's own normal form would run these into the digits before them.
    text = _SUPERSCRIPT.sub(r"^{\g<0>}", text).replace("\u00ba", "\u00b0")
    text = _VULGAR_FRACTION.sub(r" \g<0>", text)
    text = unicodedata.normalize("NFKC", text).translate(_CHARACTERS)
    return _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), text)


def tidied(answer: str) -> str:
    """Return a short answer without the delimiters, spacing and type styles that mean nothing."""
    answer = plain_characters(answer).strip()
    for pattern, replacement in _REWRITES:
        answer = pattern.sub(replacement, answer).strip()
    return answer
