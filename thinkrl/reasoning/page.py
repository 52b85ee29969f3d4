"""The offline page on which a person explores search trees."""

import html
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

from thinkrl.utils.pages import encode_finite, fill_page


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
    summaries = [{key: row[key] for key in row if key != "tree"} for row in problems]
    return fill_page(
        files("thinkrl.reasoning") / "page_assets",
        ["page"],
        title=_text(title),
        figures="".join(
            f"<div><dt>{_text(name)}</dt><dd>{_text(value)}</dd></div>"
            for name, value in figures.items()
        ),
        problems=_data("problems", summaries),
        # A block for each tree lets the browser parse only the one that is being read.
        trees="\n".join(_data(f"tree-{index}", row["tree"]) for index, row in enumerate(problems)),
    )


def _text(text: str) -> str:
    return html.escape(text).encode("ascii", "xmlcharrefreplace").decode()


def _data(name: str, value: object) -> str:
    return f'<script type="application/json" id="{name}">{encode_finite(value)}</script>'
