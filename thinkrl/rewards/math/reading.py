"""Reading mathematical answers out of replies and golds, in linear time and without a parser."""

import re
from decimal import Decimal
from heapq import merge

from thinkrl.rewards.final_answer import Mention, answer_tags, boxes, hash_lines, matches, standing

_UNSIGNED = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
_PLAIN_NUMBER = re.compile(rf"-?{_UNSIGNED}")
# A hyphen straight after a word or a number is a dash or a subtraction, not a sign.
_NUMBER_IN_TEXT = re.compile(
    rf"((?:(?<![\w)])-\$?)?(?:\\[dt]?frac\{{\d+\}}\{{\d+\}}|{_UNSIGNED}(?:/\d+)?))"
)
_UNFINISHED_SUM = re.compile(rf"-?{_UNSIGNED}(?:\s*(?:[-+*\u00d7]|\\times|\\cdot)\s*{_UNSIGNED})+")
# Single dollars follow Pandoc's rule, which tells "$x$" from "$5 and $6".
_FORMULA = re.compile(
    r"\$\$([^$]++)\$\$|\$(?!\s)([^$\n]++)(?<!\s)\$(?!\d)|\\[(\[]((?:(?!\\[][()]).)++)\\[])]",
    re.DOTALL,
)
_STATEMENT = re.compile(r"(?:^A:|\banswer(?: is\b:?|:))(.*)", re.IGNORECASE)
_JOINER = re.compile(r"(?:\n[-*]|[\s,;$]|or|and|maybe|perhaps|possibly|[a-z] ?=)++", re.IGNORECASE)
_NOT_PROSE = re.compile(
    r"\\(?:text\w{0,2}|mbox|mathrm|begin|end) ?\{[^{}]*+\}|\\[a-zA-Z]++"
    r"|\b(?:or|and|sin|cos|tan|cot|sec|csc|log|exp|sqrt|mod)\b"
)
_SPACING = re.compile(r"\\(?:text|mbox) ?\{|\\q?quad|\\[ ,;]")
_THOUSANDS = re.compile(r"(?<=\d)(?:\\,|\{,\}|,\\! ?| )(?=\d{3}(?!\d))")
_WITH_UNIT = re.compile(rf"(-?{_UNSIGNED})(?: (?!and|sin|cos|tan|log)[a-z]{{3,}}+)++")
_BRACKETED = re.compile(r"(?:[$\u00a3\u20ac] *)?\( *[$\u00a3\u20ac]?(\d[\d.,]*+)%? *\)")
_WORD = re.compile(r"[^\W\d_]{3}")
_THREE_WORDS = re.compile(r"\b[^\W\d_]++(?:[,']? ?\b[^\W\d_]++){2}")


def final_answers(reply: str) -> list[str]:
    """Return the answers that a reply ends up giving: none, one, or several if it lists them."""
    reply = reply.replace("\u2212", "-")
    if marked := boxes(reply):
        return standing(marked, reply)
    if marked := answer_tags(reply):
        return [
            answer
            for text in standing(marked, reply)
            for answer in (_has_words(text) and _unmarked(text)) or [text]
        ]
    if marked := hash_lines(reply):
        return standing(marked, reply)
    return _unmarked(reply)


def read_gold(text: str) -> str | None:
    """Return the answer in a gold answer or solution, or None if it is blank, prose or unclear."""
    if marked := boxes(text) or answer_tags(text):
        return marked[-1].text
    marked = hash_lines(text, with_words=True)
    gold = marked[-1].text if marked else _stated(text)
    if bracketed_number(gold):
        return None
    is_sentence = _THREE_WORDS.search(_NOT_PROSE.sub("#", gold)) and _has_words(gold)
    return gold if any(map(str.isalnum, gold)) and not is_sentence else None


def bracketed_number(text: str) -> str | None:
    """Return the 3 of "(3)", which is -3 in a spreadsheet's accounts, and a choice in an exam.

    With a comma and no currency, as in "(1,200)", it is a pair or an interval instead.
    """
    match = _BRACKETED.fullmatch(text)
    if match is None or plain_number(match[1]) is None:
        return None
    return None if "," in text and re.fullmatch(r"[\d(), .]+", text) else match[1]


def tidied(answer: str) -> str:
    """Rewrite the spellings that math-verify would misread as products."""
    answer = _THOUSANDS.sub("", answer)
    if number := _WITH_UNIT.fullmatch(answer):
        return number[1]
    # As a product of letters, a word would equal its anagrams.
    return f"\\text{{{answer}}}" if answer.isalpha() and len(answer) > 3 else answer


def plain_number(text: str) -> Decimal | None:
    """Return the value of a number such as `-1,200.5`, and None for anything else."""
    return Decimal(text.replace(",", "")) if _PLAIN_NUMBER.fullmatch(text) else None


def is_no_single_number(text: str) -> bool:
    """Return whether a text is a sum that is not worked out, or a row of different numbers."""
    if _UNFINISHED_SUM.fullmatch(text):
        return True
    text = _SPACING.sub(" ", text)
    numbers = matches(_NUMBER_IN_TEXT, text)
    values = {plain_number(number.text) for number in _last_row(numbers, text)}
    return len(values) > 1 and None not in values and "\\" not in text


def _unmarked(text: str) -> list[str]:
    stated = _stated(text)
    if _is_bare_formula(stated):
        return [stated]
    row = _last_row(_numbers_and_formulas(text), text)
    # Two numbers often stand side by side in prose, as in "By 2020, 45 were left".
    if len(row) == 2 and "or" not in text[row[0].end : row[1].start].lower():
        row = row[1:]
    return list(dict.fromkeys(mention.text.replace("$", "") for mention in row))


def _stated(text: str) -> str:
    """Return what follows "answer is", "Answer:" or "A:" in the last line, or else the text."""
    statement = _STATEMENT.search(text.strip().rpartition("\n")[2])
    return (statement[1].strip(" *") if statement else text).strip().removesuffix(".").strip("*")


def _is_bare_formula(text: str) -> bool:
    """Return whether a text is one line of mathematics that is more than arithmetic."""
    if re.search(r"[\n$:?]|\\[(\[]|\\boxed", text) or not re.search(r"[a-zA-Z\\^]|^[(\[]", text):
        return False
    return not re.search(r"[^\W\d_]{2}", _NOT_PROSE.sub("#", text))


def _has_words(text: str) -> bool:
    return bool(_WORD.search(_NOT_PROSE.sub("#", text)))


def _numbers_and_formulas(text: str) -> list[Mention]:
    formulas = []
    for match in _FORMULA.finditer(text):
        content = (match[1] or match[2] or match[3]).strip().rstrip(".,")
        # Without a digit it is more often a name, as in "5 is the value of $x$".
        is_given = text[max(0, match.start() - 4) : match.start()].endswith((" is ", ": "))
        if content and (is_given or re.search(r"\d", content)) and not _has_words(content):
            formulas.append(Mention(content, *match.span()))
    mentions: list[Mention] = []
    for mention in merge(formulas, matches(_NUMBER_IN_TEXT, text), key=lambda m: m.start):
        if not mentions or mention.start >= mentions[-1].end:
            mentions.append(mention)
    return mentions


def _last_row(mentions: list[Mention], text: str) -> list[Mention]:
    """Return the last mention, and those before it that only commas, "or" and the like part."""
    first = len(mentions) - 1
    while first > 0 and _JOINER.fullmatch(text, mentions[first - 1].end, mentions[first].start):
        first -= 1
    return mentions[first:]
