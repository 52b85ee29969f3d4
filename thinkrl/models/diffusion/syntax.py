"""How deep each token of a completion lies in the syntax tree of its code."""

import importlib
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray
from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerBase

from thinkrl.models.diffusion.config import Language
from thinkrl.utils.imports import require_extra

NOT_CODE = -1
"""The depth of a token that is no part of any leaf."""

_FENCE = re.compile(
    r"```[ \t]*(?P<label>[\w+#-]*)[ \t]*\r?\n(?P<code>.*?)(?:(?P<closed>```)|\Z)", re.DOTALL
)
_LABELS: dict[str, Language] = {
    **dict.fromkeys(("python", "python3", "py"), "python"),
    **dict.fromkeys(("cpp", "c++", "cc", "cxx"), "cpp"),
    "c": "c",
}


def require_parsers() -> None:
    """Raise an `InputError` unless tree-sitter and its grammars are installed."""
    for module in ("tree_sitter", *(f"tree_sitter_{name}" for name in get_args(Language))):
        require_extra(module, extra="tree-sitter")


class SourceText:
    """The text of some tokens, and the code in it. The text is never tokenised again.

    `token_ids` are a completion without its stop token. Code is what stands in fences, or else all
    the text; it is in `language` unless its fence names another.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, token_ids: Sequence[int], language: Language
    ) -> None:
        stream, backend = DecodeStream(skip_special_tokens=False), tokenizer.backend_tokenizer
        self._text = ""
        self._spans = [slice(0, 0)] * len(token_ids)
        first = 0
        for end, token in enumerate(token_ids, 1):
            # Tokens that each hold some bytes of one character come out together.
            if (piece := stream.step(backend, token)) is not None:
                span = slice(len(self._text), len(self._text) + len(piece))
                self._spans[first:end] = [span] * (end - first)
                self._text, first = self._text + piece, end
        self._blocks = _find_code(self._text, language)

    def is_code(self) -> NDArray[np.bool_]:
        """Return whether each token touches code. It needs no parser."""
        inside = np.zeros(len(self._text))
        for span, _ in self._blocks:
            inside[span] = 1
        return self._largest_by_token(inside, default=0) > 0

    def depths(self) -> NDArray[np.int64]:
        """Return the least depth among the leaves that each token overlaps. The root's is 0."""
        heights = np.full(len(self._text), -np.inf)
        for span, language in self._blocks:
            depths = _character_depths(self._text[span], language)
            heights[span] = np.where(depths == NOT_CODE, -np.inf, -depths)
        least = -self._largest_by_token(heights, default=-np.inf)
        return np.where(np.isfinite(least), least, NOT_CODE).astype(np.int64)

    def weights(self) -> NDArray[np.float64]:
        """Return the largest `shallowness` among each token's characters, and 1 outside code."""
        weights = np.zeros(len(self._text))
        for span, language in self._blocks:
            depths = _character_depths(self._text[span], language)
            for indent in re.finditer(r"\s{3,}", self._text[span]):
                depths[slice(*indent.span())] = NOT_CODE
            weights[span] = shallowness(np.where(depths == NOT_CODE, depths.max() + 1, depths))
        largest = self._largest_by_token(weights, default=0)
        return np.where(largest > 0, largest, 1.0)

    def _largest_by_token(self, values: NDArray[Any], default: float) -> NDArray[np.float64]:
        listed = values.tolist()
        return np.array([max(listed[span], default=default) for span in self._spans], dtype=float)


def shallowness(depths: NDArray[Any]) -> NDArray[np.float64]:
    """Return 1 + max(depths) - depths, over its mean."""
    heights: NDArray[np.float64] = 1.0 + depths.max() - depths
    return heights / float(heights.mean())


def _find_code(text: str, default: Language) -> list[tuple[slice, Language]]:
    # A lone bare fence closes a block that the prompt opened.
    fences = [fence for fence in _FENCE.finditer(text) if fence["label"] or fence["closed"]]
    languages = {"": default, **_LABELS}
    blocks = [
        (slice(*fence.span("code")), languages[label])
        for fence in fences
        if (label := fence["label"].lower()) in languages
    ]
    if not fences:
        blocks = [(slice(0, len(text.partition("```")[0])), default)]
    return [(span, language) for span, language in blocks if span.stop > span.start]


def _character_depths(code: str, language: Language) -> NDArray[np.int64]:
    source = code.encode()
    depths = np.full(len(source), NOT_CODE, dtype=np.int64)
    nodes = [(_parser(language).parse(source).root_node, 0)]
    while nodes:
        node, depth = nodes.pop()
        # The only children of a Python string's content are its escapes.
        if node.child_count == 0 or node.type == "string_content":
            depths[node.start_byte : node.end_byte] = depth
        else:
            nodes += [(child, depth + 1) for child in node.children]
    # tree-sitter counts bytes. A character starts at each one that is not 10xxxxxx.
    return np.compress(np.frombuffer(source, dtype=np.uint8) >> 6 != 0b10, depths)


@cache
def _parser(language: Language) -> Any:
    require_parsers()
    library = importlib.import_module("tree_sitter")
    grammar = importlib.import_module(f"tree_sitter_{language}")
    return library.Parser(library.Language(grammar.language()))
