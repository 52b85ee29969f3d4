"""What the `openai` SDK gets from the endpoint, and what is recorded of it."""

import json
import threading
import time
from contextlib import suppress

import httpx
import openai
import pytest

from tests.test_rollouts.scripted import Reciter, make_tokenizer
from tests.test_rollouts.test_agents.agents import client_for, post, run_agent, user

TOOL = {"type": "function", "function": {"name": "times", "parameters": {"type": "object"}}}
CALL = '<tool_call>{"name": "times", "arguments": {"a": 6, "b": 7}}</tool_call>'
TOKENIZER = make_tokenizer()


def run_with_client(act, lines, **settings):
    """`act` gets a function that asks the model. An assertion that fails in it fails the test."""

    def agent(base_url, api_key, model):
        with client_for(base_url, api_key, max_retries=0) as client:
            return act(lambda *m, **o: client.chat.completions.create(model=model, messages=m, **o))

    (episode,) = run_agent(agent, lines, **settings)
    assert not episode.failures
    return episode


def trained_texts(episode):
    return [TOKENIZER.decode(trace.completion_ids) for trace in episode.traces]


def test_a_tool_loop_is_one_trace_of_the_sampled_tokens():
    def act(ask):
        first = ask(user("6*7?"), tools=[TOOL])
        (choice,) = first.choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert (call.function.name, json.loads(call.function.arguments)) == (
            "times",
            {"a": 6, "b": 7},
        )
        assert first.usage.completion_tokens == len(CALL) + 1
        result = {"role": "tool", "tool_call_id": call.id, "content": "forty-two"}
        (last,) = ask(user("6*7?"), choice.message, result, tools=[TOOL]).choices
        assert (last.finish_reason, last.message.content) == ("stop", "Yes.")
        return 0.5

    episode = run_with_client(act, [CALL, "Yes."])

    assert trained_texts(episode) == [f"{CALL}<|end|>Yes.<|end|>"]
    assert [turn["role"] for turn in episode.turns] == ["assistant", "tool", "assistant"]
    assert (episode.environment_reward, episode.completion, episode.notes) == (0.5, "Yes.", {})


def test_the_sdk_puts_a_stream_together():
    def agent(base_url, api_key, model):
        asked = {"messages": [user("6*7?")], "tools": [TOOL], "n": 2, "model": model}
        with client_for(base_url, api_key) as client:
            assert [listed.id for listed in client.models.list()] == [model]
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            usage = {"include_usage": True}
            for chunk in client.chat.completions.create(**asked, stream=True, stream_options=usage):
                state.handle_chunk(chunk)
        seen.append(state.get_final_completion())

    seen = []
    (episode,) = run_agent(agent, [f"Wait.{CALL}"])

    assert [choice.message.content for choice in seen[0].choices] == ["Wait."] * 2
    assert [c.message.tool_calls[0].function.name for c in seen[0].choices] == ["times"] * 2
    assert seen[0].usage.completion_tokens == sum(t.num_completion_tokens for t in episode.traces)
    assert len(episode.traces) == 2


@pytest.mark.parametrize(
    ("template", "said", "sent_back", "cause", "shared"),
    [
        ("json", "a b", "a c", "history", "a "),
        ("json", "is 42", "is 42", "rendering", "is "),
        ("forgetful", "<think>x</think>y", "<think>x</think>y", "rendering", ""),
    ],
)
def test_a_call_that_extends_no_trace_forks(template, said, sent_back, cause, shared):
    def act(ask):
        assert ask(user("q")).choices[0].message.content == said
        ask(user("q"), {"role": "assistant", "content": sent_back}, user("r"))

    episode = run_with_client(act, [said, "z"], template=template)

    assert trained_texts(episode) == [f"{said}<|end|>", "z<|end|>"]
    before = TOKENIZER.encode(f"<|start|>user\n>q<|end|>\n<|start|>assistant\n>{shared}")
    assert episode.notes["forks"] == [{"call": 2, "tokens": len(before), "cause": cause}]
    assert episode.environment_reward is None


def test_two_calls_that_continue_one_reply_train_it_once():
    def act(ask):
        first = ask(user("q")).choices[0].message
        for text in "ab":
            ask(user("q"), first, user(text))

    episode = run_with_client(act, ["x", "y", "z"])

    assert trained_texts(episode) == ["x<|end|>y<|end|>", "z<|end|>"]
    assert [turn["content"] for turn in episode.turns] == list("xaybz")


def test_a_reply_that_never_arrived_is_not_trained():
    has_left = threading.Event()

    class Slow(Reciter):
        def sample(self, requests):
            has_left.wait(30)
            return super().sample(requests)

    def act(ask):
        with pytest.raises(openai.APITimeoutError):
            ask(user("q"), timeout=0.5)
        # The endpoint has seen the connection close by the time that it refuses another request.
        with pytest.raises(openai.BadRequestError):
            ask(user("q"), logprobs=True)
        has_left.set()
        return len(ask(user("q")).choices[0].message.content)

    episode = run_with_client(act, ["lost", "found"], sampler=Slow, max_turns=1)

    (trained,) = trained_texts(episode)
    assert len(trained) == episode.environment_reward + len("<|end|>")


def test_an_agent_that_times_out_and_retries_for_ever_meets_its_deadline():
    class Slow(Reciter):
        def sample(self, requests):
            time.sleep(0.4)
            return super().sample(requests)

    def agent(base_url, api_key):
        for _ in range(40):
            with suppress(httpx.TimeoutException):
                post(base_url, api_key, json={"messages": [user("q")]}, timeout=0.1)

    (episode,) = run_agent({"name": agent, "deadline": 0.5}, ["a"] * 40, sampler=Slow)

    assert "did not return in 0.5 s" in episode.failures["agent"]
    assert "client's timeout" in episode.failures["agent"]


def test_a_call_that_the_agent_cuts_short_itself_does_not_truncate_the_episode():
    episode = run_with_client(lambda ask: len(ask(user("q"), max_tokens=1).choices), ["yes"])
    assert (trained_texts(episode), episode.status) == (["y"], "finished")


def test_a_reply_that_comes_back_with_other_spacing_is_shown_once():
    def act(ask):
        ask(user("q"))
        ask(user("q"), {"role": "assistant", "content": "a\nb"}, user("r"))

    assert [turn["content"] for turn in run_with_client(act, ["ab", "z"]).turns] == ["ab", "r", "z"]


def test_a_refusal_that_the_agent_swallows_is_the_episodes_reason():
    def agent(base_url, api_key):
        post(base_url, api_key, json={"messages": [user("q")], "tool_choice": "required"})

    (episode,) = run_agent(agent, [])
    assert "tool_choice" in episode.failures["agent"]


def test_the_clients_stop_string_is_left_out_and_its_length_holds():
    def act(ask):
        assert ask(user("q"), stop=[";"]).choices[0].message.content == "ab"
        (cut,) = ask(user("r"), max_completion_tokens=2, tools=[TOOL]).choices
        assert (cut.message.content, cut.finish_reason) == ("<t", "length")
        (plain,) = ask(user("s"), tools=[TOOL], tool_choice="none").choices
        assert (plain.message.content, plain.message.tool_calls) == (CALL, None)
        (broken,) = ask(user("t"), tools=[TOOL]).choices
        assert (broken.message.content, broken.finish_reason) == ("<tool_call>{", "stop")

    run_with_client(act, ["ab;", CALL, CALL, "<tool_call>{"])


@pytest.mark.parametrize(
    ("settings", "out_of_turns"), [({"max_turns": 2}, True), ({"max_new_tokens": 6}, False)]
)
def test_an_agent_that_runs_out_is_truncated_and_has_not_failed(settings, out_of_turns):
    def act(ask):
        while True:
            ask(user("q"))

    episode = run_with_client(act, ["ab"] * 2, **settings)

    assert trained_texts(episode) == ["ab<|end|>"] * 2
    assert (episode.status, episode.out_of_turns) == ("truncated", out_of_turns)
    assert (episode.environment_reward, episode.was_rewarded) == (0, False)
    assert "used up rollout." in episode.notes["agent_error"]


def test_what_cannot_be_honoured_is_refused_in_openais_form():
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    refusals = [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"presence_penalty": 0.5}, "presence_penalty"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs"),
        ({"max_token": 5}, "max_token"),
        ({"n": 0}, "n"),
        ({"stop": ""}, "stop"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "messages"),
        ({"messages": [user([image])]}, "messages"),
        ({"messages": [user("a" * 400)]}, "messages"),
        ({"tools": [{"type": "web_search"}]}, "messages"),
    ]
    access = []

    def agent(base_url, api_key):
        access.append((base_url, api_key))
        good = {"messages": [user("q")], "presence_penalty": 0, "user": "u", "top_p": None}
        for options, param in refusals:
            reply = post(base_url, api_key, json=good | options)
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
        assert post(base_url, api_key, content=b"[").status_code == 400
        assert post(base_url, api_key, content=b" " * (2**24 + 1)).status_code == 413
        assert (
            "chat completions" in post(base_url, api_key, "/responses").json()["error"]["message"]
        )
        assert post(base_url, "sk-other", json=good).status_code == 401
        if len(access) == 2:
            assert post(*access[0], json=good).json()["error"]["code"] == "invalid_api_key"
        assert post(base_url, api_key, json=good).status_code == 200

    config = {"name": agent, "max_concurrent": 1}
    group = run_agent(config, ["a", "b"], seeds=(0, 1), context=300)

    assert [episode.failures for episode in group] == [{}, {}]
    assert access[0][0].startswith("http://127.0.0.1:")
    with pytest.raises(httpx.ConnectError):
        post(*access[1])
