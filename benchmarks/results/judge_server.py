"""FLAN-T5 as a judge of rubric items, behind OpenAI's chat API on loopback.

No chat model that two cores can afford judges better than chance. FLAN-T5 does, but it cannot write
JSON, so the server puts each item to it as a question of yes or no.
"""

import json
import math
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

JUDGE = "google/flan-t5-base"


@cache
def _load() -> tuple[Any, Any]:
    return AutoTokenizer.from_pretrained(JUDGE), AutoModelForSeq2SeqLM.from_pretrained(JUDGE)


@torch.no_grad()
def flan_t5(text: str, question: str) -> bool:
    """Return whether the model finds yes twice as likely as no.

    On nonsense it is undecided. At even odds, a policy can collapse to one such word that passes.
    """
    tokenizer, model = _load()
    inputs = tokenizer(f"{text}\n\n{question} Answer yes or no.", return_tensors="pt")
    start = torch.tensor([[model.config.decoder_start_token_id]])
    logits = model(**inputs, decoder_input_ids=start).logits[0, 0]
    yes, no = (logits[tokenizer.encode(word)[0]] for word in ("yes", "no"))
    return bool(yes - no > math.log(2))


@contextmanager
def serving(judge: Callable[[str, str], bool]) -> Iterator[str]:
    """Yield the URL of a server whose verdict is `judge(completion, criterion)`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            asked = request["messages"][-1]["content"]
            lines = re.findall(r"^(?:Answer|Criterion): (.*)", asked, re.MULTILINE)
            message = {"content": json.dumps({"met": judge(*map(json.loads, lines))})}
            self.send_response(200)
            self.end_headers()
            reply = {"choices": [{"message": message, "finish_reason": "stop"}]}
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_: Any) -> None:
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
