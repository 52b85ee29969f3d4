"""Agents that know only the `openai` SDK, and what runs them against a scripted model."""

import asyncio
import ssl
import sys
import time

import httpx
import openai
import psutil

from tests import tiny
from tests.test_rollouts.scripted import Reciter, make_tokenizer
from thinkrl.data.config import DataConfig
from thinkrl.data.records import Row
from thinkrl.environments import Environment, Step
from thinkrl.rollouts.building import build_rollout
from thinkrl.rollouts.config import RolloutConfig

# Loading the system's certificates for each client would take most of the tests' time.
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def client_for(base_url, api_key, **options):
    http = openai.DefaultHttpxClient(verify=NO_CERTIFICATES)
    return openai.OpenAI(base_url=base_url, api_key=api_key, http_client=http, **options)


def async_client_for(base_url, api_key):
    http = openai.DefaultAsyncHttpxClient(verify=NO_CERTIFICATES)
    return openai.AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=http)


def user(text):
    return {"role": "user", "content": text}


def post(base_url, api_key, path="/chat/completions", **options):
    headers = {"Authorization": f"Bearer {api_key}"}
    return httpx.post(base_url + path, headers=headers, verify=NO_CERTIFICATES, **options)


def run_agent(agent, lines, template="json", seeds=(0,), context=None, sampler=None, **settings):
    """Return the episodes of one row, in which the model says `lines` in turn."""
    tokenizer = make_tokenizer(template)
    config = RolloutConfig.parse({"agent": agent, **settings})
    rollout = build_rollout(tokenizer, DataConfig(), config, context)
    task = rollout.renderer(Row({"prompt": "6*7?", "answer": "42"}, "row 1"))
    (group,) = rollout([task], (sampler or Reciter)(tokenizer, lines), config.params(), [seeds])
    return group


def two_turns(prompt, base_url, api_key, model):
    messages, total = [user(prompt)], 0.0
    with client_for(base_url, api_key) as client:
        for _ in range(2):
            (choice,) = client.chat.completions.create(model=model, messages=messages).choices
            if choice.finish_reason == "length":
                break
            total += tiny.share_of_digits(choice.message.content)
            messages += [choice.message, user("so?")]
    return total


class TwoTurns(Environment):
    turns = 0

    def step(self, message):
        self.turns += 1
        return Step("so?" if self.turns < 2 else None, tiny.share_of_digits(message["content"]))


async def edits_and_asks_in_parallel(prompt, base_url, api_key, model):
    async with async_client_for(base_url, api_key) as client:

        async def ask(*messages, n=1):
            options = {"max_tokens": 3, "n": n, "stream": True, "temperature": 0}
            stream = await client.chat.completions.create(model=model, messages=messages, **options)
            texts = [chunk.choices[0].delta.content or "" async for chunk in stream]
            return {"role": "assistant", "content": "".join(texts)}

        first = await ask(user(prompt))
        await asyncio.gather(*(ask(user(prompt), first, user(text)) for text in "ab"))
        last = await ask(user(f"so {first['content'][::-1]}"), n=2)
    return tiny.share_of_digits(last["content"])


def unreliable(prompt, base_url, api_key):
    """By the sum in its prompt, it raises, exits, hangs or finishes."""
    reply = post(base_url, api_key, json={"messages": [user(prompt)]}, timeout=None).json()
    kind = prompt[0] if prompt[2] == "0" else ""
    if kind == "0":
        raise RuntimeError(f"no luck with {api_key}")
    if kind == "1":
        sys.exit(3)
    while kind == "2":
        time.sleep(0.05)
    return tiny.share_of_digits(reply["choices"][0]["message"]["content"])


def is_alive(pid):
    deadline = time.monotonic() + 10
    while psutil.pid_exists(pid) and time.monotonic() < deadline:
        if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
            return False
        time.sleep(0.02)
    return psutil.pid_exists(pid)
