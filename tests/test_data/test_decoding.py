import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from thinkrl.data.decoding import decode_array


class Shouting(PreTrainedTokenizerFast):
    def _decode(self, *args, **kwargs):
        return super()._decode(*args, **kwargs).upper()


@pytest.mark.parametrize(
    ("kind", "decoder"),
    [
        (PreTrainedTokenizerFast, decoders.ByteLevel()),
        (PreTrainedTokenizerFast, decoders.Metaspace()),
        (Shouting, decoders.ByteLevel()),
    ],
)
def test_any_tokens_decode_as_the_tokenizer_has_it(kind, decoder):
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġthe", "Ã©", "âĤ", "ðŁĺ", "▁a"]
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, []))
    backend.decoder = decoder
    tokenizer = kind(tokenizer_object=backend, eos_token="<end▁of▁text>")
    tokenizer.add_tokens(["<think>", " two é", "é"])
    rng = np.random.default_rng(0)
    # Random bytes are mostly broken UTF-8. A model's vocabulary may exceed its tokenizer's.
    for ids in (rng.integers(len(tokenizer), size=5000), np.arange(250, 280), np.arange(0)):
        assert decode_array(tokenizer, ids) == tokenizer.decode(ids.tolist())
