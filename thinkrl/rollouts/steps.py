"""Cutting sampled tokens into steps, without encoding any text again."""

from collections.abc import Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from thinkrl.data.records import Trace
from thinkrl.utils.tokenizer import decode


class Span(NamedTuple):
    """A step: its tokens `[start, stop)` in a trace, and their text without any stop token."""

    start: int
    stop: int
    text: str


def split_steps(tokenizer: PreTrainedTokenizerBase, trace: Trace, separator: str) -> list[Span]:
    """Cut what follows the prompt after each token that completes a separator.

    Blank text goes with the step after it, or at the very end with the step before.
    """
    token_ids = trace.token_ids
    start = next((i for i, own in enumerate(trace.loss_mask) if own), len(token_ids))
    text_end = len(token_ids) - (trace.finish_reason == "stop_token")
    spans: list[Span] = []
    for stop in range(start + 1, text_end + 1):
        is_last = stop == text_end
        if is_last or _has_ended(tokenizer, token_ids[start:stop], separator):
            text = decode(tokenizer, token_ids[start:stop])
            if text.strip():
                spans.append(Span(start, stop, text))
                start = stop
    if start < len(token_ids):
        first, _, before = spans.pop() if spans else (start, start, "")
        rest = decode(tokenizer, token_ids[start:text_end])
        spans.append(Span(first, len(token_ids), before + rest))
    return spans


def _has_ended(
    tokenizer: PreTrainedTokenizerBase, token_ids: Sequence[int], separator: str
) -> bool:
    # A token is at least a byte, so a separator that has just been completed lies in this window.
    window = token_ids[-len(separator.encode()) - 1 :]
    counts = [decode(tokenizer, part).count(separator) for part in (window, window[:-1])]
    return counts[0] > counts[1]
