"""A step scorer that needs no model: it checks the arithmetic that a step states."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise

from thinkrl.environments.calculator import evaluate

_CHAIN = re.compile(r"[-(\d][-+*/^()=\d. ]*")
_SIGNS = str.maketrans({"\u00d7": "*", "\u00f7": "/", "\u2212": "-", "$": None})


def equations(steps: Sequence[str]) -> float:
    """1 if the equations between numbers in a step hold, 0 if one does not, and 0.5 without any.

    It cannot tell whether those are the right numbers to work with.
    """
    text = re.sub(r"(?<=\d),(?=\d{3})", "", steps[-1].translate(_SIGNS))
    verdicts = []
    for chain in _CHAIN.findall(text):
        for left, right in pairwise(map(_value, chain.split("="))):
            if left is not None and right is not None:
                # A quotient may be rounded, but whole numbers must agree.
                is_whole = left.is_integer() and right.is_integer()
                verdicts.append(math.isclose(left, right, rel_tol=0 if is_whole else 1e-2))
    return float(all(verdicts)) if verdicts else 0.5


def _value(side: str) -> float | None:
    try:
        return float(evaluate(side.strip(" .")))
    except (ValueError, SyntaxError, ArithmeticError, TypeError):
        return None
