"""Offline HTML pages, which hold their own data, style and script, and load nothing."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib.resources.abc import Traversable
from string import Template
from typing import Any

_ENCODER = json.JSONEncoder(separators=(",", ":"), default=str)


def encode(value: Any) -> str:
    """Return ASCII JSON with no "<", so that no text can close its block or open a comment."""
    return _ENCODER.encode(value).replace("<", "\\u003c")


def encode_finite(value: Any) -> str:
    """As `encode`, with null for NaN and Infinity, which a browser's JSON parser refuses."""
    return encode(json.loads(encode(value), parse_constant=lambda _: None))


def fill_page(assets: Traversable, scripts: Sequence[str], **places: str) -> str:
    """Return a folder's `page.html`, with its `page.css`, its scripts and `places` filled in.

    The page's content security policy gets the hashes of the style and the script, so that
    nothing else can run in it.
    """

    def read(name: str) -> str:
        return (assets / name).read_text(encoding="ascii")

    style, script = read("page.css"), "\n".join(read(f"{name}.js") for name in scripts)
    return Template(read("page.html")).substitute(
        places, style=style, style_hash=_digest(style), script=script, script_hash=_digest(script)
    )


def _digest(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
