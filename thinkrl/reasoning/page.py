"""The offline page on which a person explores search trees."""

import base64
import hashlib
import html
import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from string import Template
from typing import Any


def render_page(
    title: str, figures: Mapping[str, str], problems: Sequence[Mapping[str, Any]]
) -> str:
    """Build one HTML page that holds its own data, style and script, and loads nothing.

    Args:
        title: The page's heading.
        figures: Ready-made values by name, such as `{"Accuracy": "41.0%"}`.
        problems: JSON objects with `prompt`, `gold`, `answer`, `correct`, `tokens` and `tree`.
            A node of the tree has `text`, `status`, `score`, `prior`, `visits`, `value`,
            `answer`, `correct`, `chosen` and `children`. A number that is not finite is shown
            as missing.

    Returns:
        The page. It is all ASCII, so it can be written even if a text has lone surrogates.
    """
    style, script = _asset("page.css"), _asset("page.js")
    summaries = [{key: row[key] for key in row if key != "tree"} for row in problems]
    return Template(_asset("page.html")).substitute(
        title=_text(title),
        figures="".join(
            f"<div><dt>{_text(name)}</dt><dd>{_text(value)}</dd></div>"
            for name, value in figures.items()
        ),
        problems=_data("problems", summaries),
        # A block for each tree lets the browser parse only the one that is being read.
        trees="\n".join(_data(f"tree-{index}", row["tree"]) for index, row in enumerate(problems)),
        style=style,
        style_hash=_digest(style),
        script=script,
        script_hash=_digest(script),
    )


def _asset(name: str) -> str:
    return (files("thinkrl.reasoning") / "page_assets" / name).read_text(encoding="ascii")


def _digest(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _text(text: str) -> str:
    return html.escape(text).encode("ascii", "xmlcharrefreplace").decode()


def _data(name: str, value: object) -> str:
    # Python writes NaN and Infinity, which a browser's JSON parser refuses.
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    # With no "<" left, a text can neither close the block nor open a comment in it.
    body = json.dumps(finite, separators=(",", ":")).replace("<", "\\u003c")
    return f'<script type="application/json" id="{name}">{body}</script>'
