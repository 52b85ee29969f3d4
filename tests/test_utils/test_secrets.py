import base64
import html
import json
from pathlib import Path
from urllib.parse import quote

import pytest

import thinkrl
from thinkrl.utils.errors import describe_exception
from thinkrl.utils.secrets import hide_secrets, without_key

KEY = "sk-Made/Up+4Tests&7qZx=19vKw83Lm"


@pytest.mark.parametrize(
    "echo",
    [
        KEY,
        KEY.upper(),
        KEY[:20],
        KEY[-14:],
        KEY.replace("/", "\\/"),
        json.dumps(KEY.replace("/", "\\/"))[1:-1],
        "".join(f"\\u{ord(character):04X}" for character in KEY),
        quote(KEY, safe=""),
        quote(quote(KEY, safe="")),
        html.escape(KEY).replace("/", "&#x2F;"),
        "\n  ".join((KEY[:9], KEY[9:18], KEY[18:27], KEY[27:])),
        base64.b64encode(KEY[:30].encode()).decode(),
    ],
)
def test_a_key_is_masked_however_it_is_echoed(echo):
    around = "İ 100% &amp; \\n said: {}, twice: {}."
    assert without_key(around.format(echo, echo), KEY) == around.format("[key]", "[key]")


def test_a_key_in_the_environment_leaves_an_exception(monkeypatch):
    monkeypatch.setenv("GRADER_API_KEY", "exported0123456789")
    assert describe_exception(OSError("401 for exported0123456789")) == "OSError: 401 for [key]"


def test_settings_lose_their_keys_and_nothing_else():
    keys = {
        "api_key": "short",
        "openai_key": "a1B2c3D4e5F6g7",
        "login": "Bearer abcdefghijklmnop",
        "url": "https://example.test/score?api_key=abc",
        "database": "postgres://me:pass@127.0.0.1/db",
    }
    plain = {
        "api_key_env": "MY_KEY",
        "answer_key": "gold_answer_2",
        "secret": "apple",
        "eos_token": "<|reserved_123456789012|>",
        "only": {"password": "hunter2"},
        "max_new_tokens": 5,
    }
    hidden = dict.fromkeys(keys, "[hidden]")
    assert hide_secrets({"rewards": [keys | plain]}) == {"rewards": [hidden | plain]}


def test_a_key_in_a_rewards_options_reaches_no_file_and_is_asked_for_again(config, cli):
    key = "option0123456789abcdef"
    Path("mine.py").write_text(
        "def reward(completion, prompt, api_key):\n"
        "    assert api_key.startswith('option')\n"
        "    return {}[api_key] if ord(completion[:1] or 'a') % 5 == 0 else 1.0\n"
    )
    config["rewards"] = [{"name": "mine.py:reward", "api_key": key, "rehearse": False}]
    config["train"] |= {"steps": 1, "max_reward_failure_rate": 1}
    thinkrl.train(config, progress=False)
    again = ("--config", "run/config.yaml", "train.max_reward_failure_rate=1")

    refused = [cli("train", "--resume", *again), cli("eval", *again, "--out", "no")]
    given = f"rewards.0.api_key={key}"
    accepted = [cli("train", "--resume", *again, given), cli("eval", *again, given, "--out", "yes")]

    assert [(status, "api_key' is [hidden]" in said) for status, _, said in refused] == [
        (2, True)
    ] * 2
    assert [status for status, _, _ in accepted] == [0, 0]
    files = [path for name in ("run", "yes") for path in Path(name).rglob("*") if path.is_file()]
    written = b"".join(map(Path.read_bytes, files)) + repr(accepted).encode()
    assert (b"KeyError: '[key]'" in written, key.encode() in written) == (True, False)
