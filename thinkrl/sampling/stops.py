"""Where a completion ends."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence

from thinkrl.data.records import FinishReason
from thinkrl.sampling.sampler import SamplingParams

Decode = Callable[[Sequence[int]], str]


def wrote_stop_string(
    tokens: Sequence[int], length: int, stops: Sequence[str], decode: Decode
) -> bool:
    """Return whether a stop string is at the end of the first `length` tokens."""
    # A token is at least a byte. One more is decoded, as decoding may trim a leading space.
    return any(
        stop in decode(tokens[max(0, length - len(stop.encode()) - 1) : length]) for stop in stops
    )


def find_end(
    tokens: Sequence[int], params: SamplingParams, stop_tokens: Collection[int], decode: Decode
) -> tuple[int, FinishReason | None]:
    """Return how many of `tokens` a sampler that checks after each would write, and why it stops.

    The tokens are only searched and decoded as a whole, as a step has millions.
    """
    tokens = tokens[: params.max_new_tokens]
    found = [tokens.index(token) for token in frozenset(stop_tokens).intersection(tokens)]
    num_plain = min(found, default=len(tokens))

    def holds_stop_string(length: int) -> bool:
        text = decode(tokens[:length])
        return any(stop in text for stop in params.stop)

    if params.stop and num_plain:
        first = num_plain
        # A server ends at a stop string itself, so there is seldom one before the last token.
        if holds_stop_string(num_plain - 1):
            first = bisect_left(range(num_plain), True, key=holds_stop_string)
        for length in range(first, num_plain + 1):
            if wrote_stop_string(tokens, length, params.stop, decode):
                return length, "stop_string"
    if found:
        return num_plain + 1, "stop_token"
    return len(tokens), "length" if len(tokens) == params.max_new_tokens else None
