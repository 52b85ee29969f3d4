"""A step scorer that needs no model: it checks the arithmetic that a step states."""

import re
from collections.abc import Sequence
from itertools import pairwise

from thinkrl.environments.calculator import evaluate

_REWRITES = {
    r"(?m)^\s*(?:[-*]|\d+[.)]) +": "",
    r"(?<=\d),(?=\d{3})|\$": "",
    r"\\times|\\cdot|\u00d7|(?<=\d )x(?= \d)": "*",
    r"\\div|\u00f7": "/",
    r"\u2212": "-",
}
_CHAIN = re.compile(r"[-+*/^()=\d. ]+")
# A chain that continues a symbol, as in "2x + 3 = 7" or "20% of 50 = 10", begins with a fragment.
_SYMBOL_BEFORE = re.compile(r"(?:[^\s,:;]|\b[A-Za-z] |\bof )$")


def equations(steps: Sequence[str]) -> float:
    """1 if the equations between numbers in a step hold, 0 if one does not, and 0.5 without any.

    It cannot tell whether those are the right numbers to work with.
    """
    text = steps[-1]
    for pattern, replacement in _REWRITES.items():
        text = re.sub(pattern, replacement, text)
    verdicts = []
    for chain in _CHAIN.finditer(text):
        start = chain.end() - len(chain[0].lstrip())
        sides = chain[0].split("=")
        follows_symbol = _SYMBOL_BEFORE.search(text[max(0, start - 4) : start])
        if follows_symbol or text.startswith(("+ ", "- "), start, chain.end()):
            sides = sides[1:]
        if re.match(r"\S[^\s,;:]", text[chain.end() - 1 : chain.end() + 1]):
            sides = sides[:-1]
        verdicts += [v for pair in pairwise(sides) if (v := _holds(*pair)) is not None]
    return float(all(verdicts)) if verdicts else 0.5


def _holds(left: str, right: str) -> bool | None:
    left, right = left.strip(" ."), right.strip(" .")
    try:
        gap = abs(float(evaluate(left) - evaluate(right)))
    except (ValueError, SyntaxError, ArithmeticError, TypeError):
        return None
    # A decimal result may be rounded to the digits that it shows.
    decimals = re.fullmatch(r"-?\d*\.(\d+)", right)
    return gap <= (0.5 * 10.0 ** -len(decimals[1]) if decimals else 0) + 1e-9
