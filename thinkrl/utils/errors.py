"""The package's exceptions, and helpers that word their messages."""

import difflib
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from thinkrl.utils.secrets import HIDDEN, find_secrets, without_keys


class ThinkRLError(Exception):
    """A fault that ThinkRL recognised and can explain without a traceback."""


class InputError(ThinkRLError, ValueError):
    """A fault in the user's input. The message names the cause, the place and the fix."""


class StoppedError(ThinkRLError):
    """A run was asked to stop, by SIGINT, SIGTERM or the closing of its terminal."""


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice that `word` is most likely a misspelling of, if any."""
    matches = difflib.get_close_matches(word.lower(), list(choices))
    # Two swapped letters are a likelier slip than a wrong one, though difflib rates them alike.
    return min(matches, key=lambda match: sorted(match) != sorted(word), default=None)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest choice, or lists them all."""
    names = sorted(choices)
    if match := nearest(word, names):
        return f"Did you mean '{match}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."


def describe_exception(error: BaseException, source_file: str | None = None) -> str:
    """Describe an exception in one line, with the last line of `source_file` that it passed."""
    text = without_keys(f"{type(error).__name__}: {error}")
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == source_file]
    return f"{text} (at {source_file}, line {frames[-1].lineno})" if frames else text


def first_line(error: BaseException) -> str:
    """Return the first line of a library's message, which often runs to a page."""
    return next(iter(without_keys(str(error)).strip().splitlines()), type(error).__name__)


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Put `subject`, such as a row's place or a config key, before an `InputError` of the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error


def refuse_hidden(settings: Any) -> None:
    """Raise an `InputError` if settings come from a stored config, which has left a key out."""
    if names := [name for name, value in find_secrets(settings) if value == HIDDEN]:
        raise InputError(
            f"'{names[0]}' is {HIDDEN}, as a key is never stored. Give it again as an override, "
            "or have your code read it from an environment variable."
        )
