"""Finds the program in a completion, and the starter code in a prompt."""

import ast
import re
import textwrap
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from thinkrl.utils.reasoning import reply_of

_FENCE = re.compile(
    r"```[ \t]*(?P<label>[\w+#-]*)[ \t]*\n(?P<code>.*?)"
    r"(?:(?P<closed>```[ \t]*(?:</answer>)?$|^[ \t]*```)|\Z)",
    re.DOTALL | re.MULTILINE,
)
_PYTHON_LABELS = ("python", "python3", "py")
_OPENS_CODE = re.compile(r"(?:import|from|def|class) |@\w|\w+ *=")


@dataclass(frozen=True)
class Program:
    """Code that compiles.

    Attributes:
        source: The code.
        starter: The prompt's code, to run first for its imports and helpers.
    """

    source: str
    starter: str = ""


def parse(source: str) -> ast.Module:
    """Parse and compile code without running it.

    Raises:
        SyntaxError: Python would refuse it.
    """
    # A warning would quote the model's text on the terminal.
    with warnings.catch_warnings(action="ignore"):
        try:
            compile(source, "<code>", "exec", dont_inherit=True)
            return ast.parse(source)
        except (ValueError, RecursionError, MemoryError, OverflowError) as error:
            raise SyntaxError(str(error)) from error


def extract_program(text: str, names: Collection[str] = (), starter: str = "") -> Program | None:
    """Return a completion's program, or None if it holds none that compiles.

    Args:
        text: The completion.
        names: The functions that the tests call.
        starter: The prompt's code, which ends in the function to complete.
    """
    text = reply_of(text.replace("\r\n", "\n"))
    code = _choose_block(text, names)
    if not code.strip():
        return None
    is_indented = re.match(r"(?:[ \t]*\n)*[ \t]+\S", code)
    whole = textwrap.dedent(code).lstrip() if is_indented else code
    is_whole = not starter or _defines(whole, names, indent="")
    if is_whole and _compiles(whole):
        return Program(whole, starter)
    if is_whole and not (starter and is_indented):
        return None
    body = code if is_indented else textwrap.indent(code, "    ")
    # A base model writes on after the function has ended.
    for ending in (body, re.split(r"\n(?=[^\s#])", body, maxsplit=1)[0]):
        if _compiles(source := f"{starter}\n{ending}"):
            return Program(source)
    return None


def find_starter(prompt: Any, name: str) -> str:
    """Return the prompt's code up to the end of the function `name`, or "" if it has none."""
    for text in reversed(list(_texts(prompt))):
        lines = re.sub(r"```.*", "\n```", text).split("\n")
        starts = [n for n, line in enumerate(lines) if _defines(line, [name], indent="")]
        if starts and (function := _function_at(lines[starts[-1] :])):
            for first in range(starts[-1]):
                code = "\n".join([*lines[first : starts[-1]], function])
                if _OPENS_CODE.match(lines[first]) and _compiles(code):
                    return code
            return function
    return ""


def _function_at(lines: list[str]) -> str:
    for end in range(len(lines), 0, -1):
        head = "\n".join(lines[:end]).rstrip()
        for code in (head, f'{head}\n    ""'):  # A bare signature needs a body.
            if _compiles(code):
                return "\n".join(code.split("\n")[: parse(code).body[0].end_lineno])
    return ""


def _texts(prompt: Any) -> Iterator[str]:
    if isinstance(prompt, str):
        yield prompt.replace("\r\n", "\n")
    elif isinstance(prompt, Mapping):
        yield from _texts(prompt.get("content") or prompt.get("text"))
    elif isinstance(prompt, list | tuple):
        for part in prompt:
            yield from _texts(part)


def _choose_block(text: str, names: Collection[str]) -> str:
    blocks = list(_FENCE.finditer(text))
    labelled = [block["code"] for block in blocks if block["label"].lower() in _PYTHON_LABELS]
    # A lone bare fence closes a block that the prompt opened.
    bare = [block["code"] for block in blocks if not block["label"] and block["closed"]]
    defining = [code for code in bare + labelled if _defines(code, names, indent="[ \t]*")]
    if choices := defining or labelled or bare:
        return choices[-1]
    if tagged := re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL):
        return str(tagged[-1])
    return re.split(r"^```", text, maxsplit=1, flags=re.MULTILINE)[0]


def _defines(code: str, names: Collection[str], *, indent: str) -> bool:
    found = re.findall(rf"^{indent}(?:def +(\w+)|(\w+) *= *lambda)", code, re.MULTILINE)
    return any(function in names or variable in names for function, variable in found)


def _compiles(source: str) -> bool:
    try:
        parse(source)
    except SyntaxError:
        return False
    return True
