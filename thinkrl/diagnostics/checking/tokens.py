"""Showing the exact tokens of one example."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from transformers import PreTrainedTokenizerBase

from thinkrl.data.batch import Batch
from thinkrl.diagnostics.checking.result import Item
from thinkrl.utils.tokenizer import decode

# With its label, a line of tokens fits a terminal of 80 columns unbroken.
_WIDTH = 50
_MAX_PIECES = 160


def show_tokens(example: Batch, tokenizer: PreTrainedTokenizerBase) -> Item:
    """Write out each row of `example`, with its trained tokens apart from those that are read."""
    lines = []
    for row, sequence in enumerate(example.sequences()):
        mask = example["loss_mask"][row].tolist()
        lines.append(f"A sequence of {len(sequence)} tokens, {sum(mask)} of them trained:")
        for is_trained, stretch in groupby(zip(mask, sequence, strict=False), lambda pair: pair[0]):
            label = "TRAINED" if is_trained else "read"
            for text in _wrapped(_pieces([token for _, token in stretch], tokenizer)):
                lines.append(f"{label:<8}{text}")
                label = ""
    return Item("tokens", "ok", "\n".join(lines))


def _pieces(token_ids: Sequence[int], tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Quote each token. A long run of one, as for an image, is counted."""
    pieces = []
    for token, repeats in groupby(token_ids):
        piece, count = _quoted(token, tokenizer), len(list(repeats))
        pieces += [f"{piece}*{count}"] if count > 3 else [piece] * count
    if len(pieces) <= _MAX_PIECES:
        return pieces
    return [*pieces[: _MAX_PIECES // 2], "[...]", *pieces[-_MAX_PIECES // 2 :]]


def _quoted(token: int, tokenizer: PreTrainedTokenizerBase) -> str:
    text = decode(tokenizer, [token])
    # SentencePiece drops the space at the start of a text, and so that of a token on its own.
    if str(tokenizer.convert_ids_to_tokens(token)).startswith("\u2581"):
        text = text if text.startswith(" ") else f" {text}"
    return f"#{token}" if not text or "\ufffd" in text else repr(text)


def _wrapped(pieces: Sequence[str]) -> Iterator[str]:
    line = ""
    for piece in pieces:
        if line and len(line) + len(piece) >= _WIDTH:
            yield line
            line = ""
        line = f"{line} {piece}" if line else piece
    yield line
