"""Which final answer a reply ends up giving, and which one a reference answer holds."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from thinkrl.rewards.final_answer import (
    CORRECTION,
    Mention,
    answer_tags,
    boxes,
    hash_lines,
    last_run,
    standing,
)
from thinkrl.rewards.math.numerals import SCALES, value_of
from thinkrl.rewards.math.prose import (
    announced_answers,
    has_words,
    is_sentence,
    stated,
    unmarked_answers,
)
from thinkrl.rewards.math.spelling import plain_characters

_CONCLUSION = re.compile(
    r"\b(?:so|thus|hence|therefore|then|finally|total|altogether|step|answer)\b|\d\s*+=",
    re.IGNORECASE,
)
_HEDGE = re.compile(
    r"\b(?:or|maybe|perhaps|possibly|alternatively|also|another|could|might)\b", re.IGNORECASE
)
_RETRACTION = re.compile(
    r"\b(?:oops|sorry|correction|my mistake|a mistake|(?:that|this)(?:'s| is| was) "
    r"(?:wrong|incorrect))\b|\b(?:wait|no),? (?:no|actually)\b",
    re.IGNORECASE,
)
_CALCULATION = re.compile(r"\d|\A[\s$]*+(?:=|\\approx)")
_NEXT_QUESTION = re.compile(r"^[#* ]*+(?:Q|Question|Problem|Human|User)\b[ \d]*+[:.]", re.MULTILINE)
_SCALE_AFTER = re.compile(rf"(?:\$|\\\))? ({'|'.join(s for s in SCALES if SCALES[s] > 12)})\b")
_BRACKETED = re.compile(r"(?:[$\u00a3\u20ac] *)?\( *[$\u00a3\u20ac]?(\d[\d.,]{0,99}+)%? *\)")
_NOT_A_VALUE = re.compile(
    r"(?i:[-+]?nan|n/a|n\.a\.?|<na>|null|tbd)|NA|None|-?inf"  # What programs write for no value.
    r"|=.*\b[A-Z]{1,3}\$?\d.*"  # A cell's formula.
    r"|\d{4}-\d\d-\d\d(?:[ T][\d:]+)?|\d\d?([/.])\d\d?\1\d{4}"  # Spreadsheets turn 1/2 into a date.
    r"|(?:\d\d?-)?(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)(?:-\d\d|(?<=-...))"
)


class Conclusion(NamedTuple):
    """What a reply commits to.

    Attributes:
        answers: None, one, or several if it lists them.
        parts: Those and the boxes before them, in case the reference answer has as many parts.
        rivals: What else it may have meant as its answer.
        is_withdrawn: It took the answers back, and did not mark a new one.
    """

    answers: Sequence[str]
    parts: Sequence[str] = ()
    rivals: Sequence[str] = ()
    is_withdrawn: bool = False


def conclusion_of(reply: str) -> Conclusion:
    """Return the answers that a reply ends up giving."""
    reply = plain_characters(reply)
    if marked := _boxes(reply):
        after = _NEXT_QUESTION.split(reply[marked[-1].end :], maxsplit=1)[0]
        return _revised(_boxed(marked, reply), after)
    return Conclusion(_marked_answers(reply) or unmarked_answers(reply))


def read_reference(text: str) -> str | None:
    """Return the final answer in a reference, or None if it is blank, prose or unclear."""
    text = plain_characters(text)
    if marked := _boxes(text):
        return ", ".join(dict.fromkeys(box.text for box in _side_by_side(marked, text)))
    if marked := answer_tags(text):
        return marked[-1].text
    marked = hash_lines(text, with_words=True)
    answer = marked[-1].text if marked else stated(text)
    if bracketed_number(answer) or _NOT_A_VALUE.fullmatch(answer[:200]):
        return None
    return answer if re.search(r"[^\W_]", answer) and not is_sentence(answer) else None


def bracketed_number(text: str) -> str | None:
    """Return the 3 of "(3)", which is -3 in a spreadsheet's accounts, and a choice in an exam.

    With a comma and no currency, as in "(1,200)", it is a pair or an interval instead.
    """
    match = _BRACKETED.fullmatch(text)
    if match is None or value_of(match[1], ".") is None:
        return None
    return None if "," in text and re.fullmatch(r"[\d(), .]+", text) else match[1]


def _boxes(text: str) -> list[Mention]:
    r"""Return the boxes, each with a scale that stands outside it, as in `\boxed{7} million`."""
    return [
        box._replace(text=f"{box.text} {scale[1]}")
        if (scale := _SCALE_AFTER.match(text, box.end))
        else box
        for box in boxes(text)
    ]


def _marked_answers(text: str) -> list[str]:
    if marked := answer_tags(text):
        return [
            answer
            for tagged in standing(marked, text)
            for answer in (has_words(tagged) and unmarked_answers(tagged)) or [tagged]
        ]
    return standing(hash_lines(text), text)


def _boxed(marked: list[Mention], text: str) -> Conclusion:
    """Tell the boxes that hold the answer from those that hold a step towards it."""
    final = last_run(marked, text, lambda gap: _CONCLUSION.search(gap) and not _HEDGE.search(gap))
    answers, last = standing(final, text), _side_by_side(marked, text)
    is_hedged = _HEDGE.search(text, final[0].end, marked[-1].start)
    rivals = [marked[-1].text] if len(answers) > 1 and len(last) == 1 and not is_hedged else []
    return Conclusion(answers, standing(marked, text), rivals)


def _side_by_side(marked: list[Mention], text: str) -> list[Mention]:
    """Return the last box, and those before it that no words part from it."""
    return last_run(marked, text, lambda gap: has_words(gap) or _CALCULATION.search(gap))


def _revised(boxed: Conclusion, after: str) -> Conclusion:
    """Let what follows the last box replace it, or cast doubt on it."""
    if not re.search(r"\d", boxed.answers[-1]):
        return boxed  # After a choice or a word, a number is an explanation.
    if any(re.search(r"\d", answer) for answer in _marked_answers(after)):
        return Conclusion(_marked_answers(after))
    is_corrected = CORRECTION.search(after)
    last_line = after.strip().rpartition("\n")[2]
    is_musing = "?" in last_line or _HEDGE.search(last_line.partition("answer")[0])
    if not is_musing and (later := announced_answers(after)):
        return Conclusion(later, rivals=() if is_corrected else [", ".join(boxed.answers)])
    is_withdrawn = bool(_RETRACTION.search(after))
    if (is_corrected or is_withdrawn) and (later := unmarked_answers(after)):
        return boxed._replace(rivals=[", ".join(later)], is_withdrawn=is_withdrawn)
    return boxed
