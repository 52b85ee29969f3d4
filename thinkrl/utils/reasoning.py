"""Telling a model's reasoning from its reply, by the marks that today's models write."""

import re
from typing import NamedTuple


class Marks(NamedTuple):
    """What a model writes before and after its reasoning."""

    opening: str
    closing: str


THINK = Marks("<think>", "</think>")
# Mistral's, Gemma 4's, Seed's and gpt-oss's.
MARKS = (
    Marks("[THINK]", "[/THINK]"),
    Marks("<|channel>thought", "<channel|>"),
    Marks("<seed:think>", "</seed:think>"),
    Marks("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    THINK,
)
_FINAL_CHANNEL = r"<\|channel\|>final(?: ?<\|constrain\|>\w+)?<\|message\|>"
OPENING = re.compile("|".join(re.escape(marks.opening) for marks in MARKS))
# gpt-oss also ends its reasoning with a call, and may reply without any.
CLOSING = re.compile(
    rf"<\|end\|><\|start\|>assistant(?:{_FINAL_CHANNEL})?|{_FINAL_CHANNEL}|"
    + "|".join(re.escape(marks.closing) for marks in MARKS)
)
ANY_MARK = re.compile(f"{OPENING.pattern}|{CLOSING.pattern}")
# What gpt-oss says before a call. Its chat template keeps that as reasoning.
_PREAMBLE = "<|channel|>commentary<|message|>"
_LONGEST_ENDING = 128


class Thought(NamedTuple):
    """A text's reasoning, and its reply, which is empty while the reasoning is not closed."""

    reasoning: str
    reply: str


def split_thought(text: str) -> Thought:
    """Return a text's `reasoning` and its `reply`, which is empty until the reasoning is closed.

    The marks are `<think>`, or those of gpt-oss, Gemma 4 or Mistral. The opening one may be
    missing, as some chat templates write it. Without marks, all is reply.
    """
    if end := end_of_reasoning(text):
        thought = ANY_MARK.sub("", text[:end]).replace(_PREAMBLE, "\n")
        return Thought(thought.strip(), reply_of(text).strip())
    opened = OPENING.search(text)
    return Thought(text[opened.end() :].strip(), "") if opened else Thought("", text.strip())


def reply_of(text: str) -> str:
    """Return what follows the last closed reasoning, up to any that is never closed."""
    return OPENING.split(text[end_of_reasoning(text) :], maxsplit=1)[0]


def end_of_reasoning(text: str) -> int:
    """Return the position after the last closing mark, or 0."""
    return max((mark.end() for mark in CLOSING.finditer(text)), default=0)


def opened_by(prompt: str) -> Marks | None:
    """Return the marks of the reasoning that a prompt has just opened, if it has."""
    ending = prompt[-_LONGEST_ENDING:].rstrip()
    return next((marks for marks in MARKS if ending.endswith(marks.opening)), None)


def rules_out_reasoning(prompt: str) -> bool:
    """Whether a prompt ends with closed reasoning, which is how templates turn thinking off."""
    return prompt[-_LONGEST_ENDING:].rstrip().endswith(tuple(marks.closing for marks in MARKS))


def with_think_tags(text: str) -> str:
    """Return a text with any model's marks replaced by `<think>` and `</think>`."""
    return CLOSING.sub(THINK.closing, OPENING.sub(THINK.opening, text))
