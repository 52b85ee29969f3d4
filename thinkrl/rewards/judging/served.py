"""A judge on a chat server."""

import json
from collections.abc import Sequence
from typing import Any

from thinkrl.integration.chat.client import ChatClient, ChatConfig, ChatError
from thinkrl.integration.http.client import map_in_threads
from thinkrl.rewards.base import Failure
from thinkrl.rewards.judging.base import Form


class ServedJudge:
    """A `Judge` that makes one greedy call for each distinct question.

    Args:
        config: The server and the model.
        max_new_tokens: The most tokens in one reply.
    """

    def __init__(self, config: ChatConfig, max_new_tokens: int) -> None:
        self._client = ChatClient(config)
        self._max_new_tokens = max_new_tokens
        self.usage = self._client.usage

    def ask(self, questions: Sequence[str], form: Form) -> list[Any]:
        distinct = list(dict.fromkeys(questions))
        num_threads = self._client.config.max_concurrent
        results = map_in_threads(lambda text: self._ask_one(text, form), distinct, num_threads)
        by_question = dict(zip(distinct, results, strict=True))
        return [by_question[question] for question in questions]

    def close(self) -> None:
        self._client.close()

    def _ask_one(self, question: str, form: Form) -> Any:
        try:
            reply = self._client.complete(
                [{"role": "user", "content": question}],
                max_new_tokens=self._max_new_tokens,
                schema=form.object_schema,
                check=form.read,
            )
        except ChatError as error:
            if error.is_general:
                raise
            return Failure(str(error))
        return form.read(json.loads(reply.text))
