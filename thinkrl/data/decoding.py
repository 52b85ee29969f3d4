"""Decoding whole completions. A step has millions of tokens, and a tokenizer takes its time."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from tokenizers.decoders import ByteLevel
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from thinkrl.utils.tokenizer import decode

# A byte-level vocabulary writes these bytes as themselves, and the others as characters from 256.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class _Vocabulary:
    """The bytes of every token, end to end."""

    def __init__(self, tokens: list[bytes]) -> None:
        self._bytes = np.frombuffer(b"".join(tokens), np.uint8)
        self._lengths = np.array([len(token) for token in tokens], np.intp)
        self._ends = self._lengths.cumsum()

    def holds(self, token_ids: NDArray[Any]) -> bool:
        return bool(len(token_ids) and 0 <= token_ids.min() <= token_ids.max() < len(self._ends))

    def join(self, token_ids: NDArray[Any]) -> bytes:
        lengths = self._lengths.take(token_ids)
        shifts = np.repeat(self._ends.take(token_ids) - lengths.cumsum(), lengths)
        joined: NDArray[np.uint8] = self._bytes.take(shifts + np.arange(len(shifts)))
        return joined.tobytes()


_vocabularies: WeakKeyDictionary[PreTrainedTokenizerBase, _Vocabulary] = WeakKeyDictionary()


def decode_array(tokenizer: PreTrainedTokenizerBase, token_ids: NDArray[Any]) -> str:
    """Return what `decode` does. For a byte-level tokenizer, that joins each token's bytes."""
    if (vocabulary := _vocabularies.get(tokenizer)) is None:
        vocabulary = _vocabularies[tokenizer] = _Vocabulary(_bytes_of_tokens(tokenizer))
    if vocabulary.holds(token_ids):
        return vocabulary.join(token_ids).decode(errors="replace")
    return decode(tokenizer, token_ids.tolist())


def _bytes_of_tokens(tokenizer: Any) -> list[bytes]:
    """Return none if the tokenizer may do more than join them."""
    is_plain = all(
        getattr(getattr(tokenizer, name, None), "__func__", None)
        is getattr(PreTrainedTokenizerFast, name)
        for name in ("decode", "_decode")
    )
    if not is_plain or not isinstance((backend := tokenizer.backend_tokenizer).decoder, ByteLevel):
        return []
    table = [_bytes_of(backend.id_to_token(i) or "") for i in range(backend.get_vocab_size())]
    # Releases of `tokenizers` differ in whether an added token passes through the decoder.
    added = (i for i in backend.get_added_tokens_decoder() if i < len(table))
    agrees = all(table[i].decode(errors="replace") == decode(tokenizer, [i]) for i in added)
    return table if agrees else []


def _bytes_of(token: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, token))
    except KeyError:
        return token.encode()
