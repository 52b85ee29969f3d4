"""Finding an answer that has no mark around it, in linear time and without a parser."""

import re
from heapq import merge

from thinkrl.rewards.final_answer import Mention, last_run, matches
from thinkrl.rewards.math.numerals import SCALES, value_of
from thinkrl.rewards.math.units import CURRENCY, UNIT_IN_PROSE

_DIGITS = (
    r"(?:(?:[1-9]\d{0,2}(?: \d{3}(?![\d/]))++|\d++)"
    r"(?:(?:[.,']|\{,\}|\\,|,\\!)\d++)*+|(?<![\w.])\.\d++)"
)
_FRACTION = r"\\[dt]?frac\{\d++\}\{\d++\}"
_POWER = r"(?:\^|\*\*)(?:\{[-+]?\d++\}|\([-+]?\d++\)|[-+]?\d++)"
_IRRATIONAL = r"(?:\\sqrt\{\d++\}|\u221a\d++|\\pi\b)(?: ?/\d++)?"
_NUMBER = (
    rf"(?:{_FRACTION}|(?:\d++ ?)?{_IRRATIONAL}|\d++(?::\d++|_\d++|\^\(\d++/\d++\))"
    rf"|{_DIGITS}(?: ?{_FRACTION}|(?:  ?| and )\d++/\d++| and a half|/{_DIGITS}"
    rf"|[eE][-+]?\d++|(?: ?(?:\\times|\\cdot|[x*]) {{0,2}}10)?{_POWER})?)"
)
_SCALE = "|".join(sorted(SCALES.keys() - {"half"}, key=len, reverse=True))
_SUFFIX = (
    rf"(?:[ -]?(?i:{_SCALE})(?![a-z])){{0,3}}"
    rf"(?:[kKMB]\b|\\%| per cent| mil\b| ?(?:{UNIT_IN_PROSE})(?![\w/'-])(?:{_POWER})?)?"
)
# A hyphen straight after a word or a number is a dash or a subtraction, not a sign. The second
# branch passes over the exponent of a unit, as in "5 cm^2".
_NUMBER_IN_TEXT = re.compile(
    rf"((?:(?<![\w)])-)?(?:{CURRENCY}-?)?{_NUMBER}{_SUFFIX})|(?<=[a-zA-Z]){_POWER}"
)
# Single dollars follow Pandoc's rule, which tells "$x$" from "$5 and $6".
_FORMULA = re.compile(
    r"\$\$([^$]++)\$\$|\$(?!\s)([^$\n]++)(?<!\s)\$(?!\d)|\\[(\[]((?:(?!\\[][()]).)++)\\[])]",
    re.DOTALL,
)
_SCALE_AFTER = re.compile(rf" (?i:{_SCALE})\b")
_STATEMENT = re.compile(r"(?:^A:|\banswer(?: is\b:?|\**:))(.*)", re.IGNORECASE)
# Unlike "Let us check our answer: ...", this gives one.
_ANNOUNCEMENT = re.compile(r"\bAnswer\**:|(?i:\banswer is\b|\b(?:final|correct) answer\**:)")
_JOINER = re.compile(r"(?:\n[-*]|[\s,;$]|or|and|maybe|perhaps|possibly|[a-z] ?=)++", re.IGNORECASE)
_NOT_PROSE = re.compile(
    r"\\(?:text\w{0,2}|mbox|mathrm|begin|end) ?\{[^{}]*+\}|\\[a-zA-Z]++"
    r"|\b(?:or|and|sin|cos|tan|cot|sec|csc|log|exp|sqrt|mod)\b"
)
_WORD = re.compile(r"[^\W\d_]{3}")
_THREE_WORDS = re.compile(r"\b[^\W\d_]++(?:[,']? ?\b[^\W\d_]++){2}")
_AROUND_WORDS = re.compile(rf"^(?i:minus|negative) | (?:{UNIT_IN_PROSE})$")
_DOLLAR = re.compile(r"[A-Z]{0,2}\$")
_MAX_NUMBER_IN_WORDS = 200


def unmarked_answers(text: str) -> list[str]:
    """Return the formula that a text states, or else its last number, formula or row of them."""
    statement = stated(text)
    if _is_bare_formula(statement) or _is_in_words(statement):
        return [statement]
    row = _last_row(_numbers_and_formulas(text), text)
    # Two numbers often stand side by side in prose, as in "By 2020, 45 were left".
    if len(row) == 2 and "or" not in text[row[0].end : row[1].start].lower():
        row = row[1:]
    return list(dict.fromkeys(mention.text for mention in row))


def announced_answers(text: str) -> list[str]:
    """Return the numbers or formulas straight after "answer is" or "Answer:" in the last line."""
    *before, rest = _ANNOUNCEMENT.split(text.strip().rpartition("\n")[2])
    if not before:
        return []
    text = f"Answer: {rest.removeprefix(':')}"
    statement = stated(text)
    mentions = _numbers_and_formulas(statement)
    if not mentions or mentions[0].start > 0:
        return []
    is_row = len(_last_row(mentions, statement)) == len(mentions)
    return unmarked_answers(text) if is_row or _is_bare_formula(statement) else [mentions[0].text]


def stated(text: str) -> str:
    """Return what follows "answer is", "Answer:" or "A:" in the last line, or else the text."""
    statement = _STATEMENT.search(text.strip().rpartition("\n")[2])
    return (statement[1].strip(" *") if statement else text).strip().removesuffix(".").strip("*")


def has_words(text: str) -> bool:
    """Return whether a text has words outside of LaTeX."""
    return bool(_WORD.search(_NOT_PROSE.sub("#", text)))


def is_sentence(text: str) -> bool:
    """Return whether a text has three words in a row, which are not a number."""
    has_three = _THREE_WORDS.search(_NOT_PROSE.sub("#", text))
    return bool(has_three) and has_words(text) and not _is_in_words(text)


def _is_in_words(text: str) -> bool:
    if len(text) > _MAX_NUMBER_IN_WORDS or not has_words(text):
        return False
    return value_of(_AROUND_WORDS.sub("", text), ".") is not None


def _is_bare_formula(text: str) -> bool:
    """Return whether a text is one line of mathematics that is more than arithmetic."""
    if re.search(r"[\n$:?]|\\[(\[]|\\boxed", text):
        return False
    if not re.search(r"[a-zA-Z\\^\u221a]|^[(\[]", text):
        return False
    return not re.search(r"[^\W\d_]{2}", _NOT_PROSE.sub("#", text))


def _numbers_and_formulas(text: str) -> list[Mention]:
    formulas = []
    for match in _FORMULA.finditer(text):
        content = (match[1] or match[2] or match[3]).strip().rstrip(".,")
        # Without a digit it is more often a name, as in "5 is the value of $x$".
        is_given = text[max(0, match.start() - 4) : match.start()].endswith((" is ", ": "))
        if content and (is_given or re.search(r"\d", content)) and not has_words(content):
            scale = _SCALE_AFTER.match(text, match.end())
            content += scale[0] if scale else ""
            formulas.append(Mention(content, match.start(), (scale or match).end()))
    numbers = (m._replace(text=_as_meant(m.text)) for m in matches(_NUMBER_IN_TEXT, text))
    mentions: list[Mention] = []
    for mention in merge(formulas, numbers, key=lambda m: m.start):
        if not mentions or mention.start >= mentions[-1].end:
            mentions.append(mention)
    return mentions


def _as_meant(number: str) -> str:
    # In a sentence "100g" is grams, and it is the sign that makes "$7m" millions.
    number = re.sub(r"(?<=\d)(?=m?g$)", " ", number)
    return number if number[-1].isalpha() else _DOLLAR.sub("", number)


def _last_row(mentions: list[Mention], text: str) -> list[Mention]:
    """Return the last mention, and those before it that only commas, "or" and the like part."""
    return last_run(mentions, text, lambda gap: not _JOINER.fullmatch(gap))
