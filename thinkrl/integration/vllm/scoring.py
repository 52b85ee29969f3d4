"""Asking a vLLM server for the log-probs of given tokens, as of a teacher."""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from thinkrl.integration.http.client import HttpClient, map_in_threads
from thinkrl.integration.http.config import HttpConfig
from thinkrl.utils.errors import InputError, ThinkRLError
from thinkrl.utils.tokenizer import decode

_PROBE_TOKENS = 2000


class PromptScorer:
    """Scores sequences by their `prompt_logprobs`. It needs no more than a stock `vllm serve`.

    Args:
        config: The server.
        model: The name that it serves the model under, if it has several.
        tokenizer: The one whose token ids will be sent.
    """

    def __init__(
        self, config: HttpConfig, model: str | None, tokenizer: PreTrainedTokenizerBase
    ) -> None:
        self._http, self._url = HttpClient(config), config.url.rstrip("/").removesuffix("/v1")
        self._named = {"model": model} if model else {}
        self._tokenizer, self.vocab_size = tokenizer, len(tokenizer)

    def check_tokenizer(self) -> int | None:
        """Refuse a server that has other tokens, and return the most that a sequence may have."""
        tokenizer, step = self._tokenizer, max(1, self.vocab_size // _PROBE_TOKENS)
        text = decode(tokenizer, [*range(0, self.vocab_size, step), *tokenizer.all_special_ids])
        reply = self._post("/tokenize", {"prompt": text, "add_special_tokens": False})
        if reply.get("tokens") != tokenizer.encode(text, add_special_tokens=False, verbose=False):
            raise InputError(
                f"teacher.server: {self._url} has another tokenizer than the student, but a "
                "teacher scores the student's own tokens. Serve a model of the student's family."
            )
        limit = reply.get("max_model_len")
        # The server has to write one token.
        return limit - 1 if isinstance(limit, int) else None

    def prompt_logprobs(self, sequences: Sequence[Sequence[int]]) -> list[list[float]]:
        """Return each token's log-prob at temperature 1, with 0 for a sequence's first."""
        return map_in_threads(self._score, sequences, self._http.config.max_concurrent)

    def close(self) -> None:
        """Send nothing more."""
        self._http.close()

    def _score(self, token_ids: Sequence[int]) -> list[float]:
        body = {"prompt": list(token_ids), "max_tokens": 1, "prompt_logprobs": 0}
        reply = self._post("/v1/completions", body)
        try:
            entries = zip(token_ids[1:], reply["choices"][0]["prompt_logprobs"][1:], strict=True)
            return [0.0, *(float(entry[str(token)]["logprob"]) for token, entry in entries)]
        except (LookupError, TypeError, ValueError):
            raise ThinkRLError(
                f"teacher.server: {self._url} gave no prompt_logprobs for the tokens that it was "
                "sent. Serve the teacher with vLLM."
            ) from None

    def _post(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        return self._http.post(f"{self._url}{route}", {**self._named, **body})
