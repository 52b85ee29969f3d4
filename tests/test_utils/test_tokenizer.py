from types import SimpleNamespace

import pytest

from tests import tiny
from thinkrl import InputError
from thinkrl.utils.tokenizer import encode, find_stop_tokens, load_tokenizer, render_chat

MESSAGES = [{"role": "user", "content": "hi"}]


def test_a_missing_pad_token_is_filled_without_a_new_embedding(model_dir):
    tokenizer = load_tokenizer(str(model_dir))
    assert (tokenizer.pad_token_id, len(tokenizer)) == (tiny.EOS, tiny.VOCAB_SIZE)


@pytest.mark.parametrize("chat_template", [tiny.CHAT_TEMPLATE, None])
def test_there_is_exactly_one_bos(chat_template):
    tokenizer = tiny.make_tokenizer(chat_template=chat_template)
    chat = render_chat(tokenizer, MESSAGES, add_generation_prompt=True)
    for ids in (
        encode(tokenizer, chat, templated=True),
        encode(tokenizer, "hi"),
        encode(tokenizer, "<bos>hi"),
    ):
        assert (ids[0], ids.count(tiny.BOS)) == (tiny.BOS, 1)


def test_no_bos_is_given_to_a_model_that_uses_none():
    assert tiny.BOS not in encode(tiny.make_tokenizer(adds_bos=False), "hi")


def test_a_missing_chat_template_gets_a_plain_one():
    tokenizer = tiny.make_tokenizer(chat_template=None)
    assert render_chat(tokenizer, MESSAGES, add_generation_prompt=True) == "User: hi\n\nAssistant:"


def test_a_template_can_be_given_as_text_or_as_a_file(model_dir, tmp_path):
    (path := tmp_path / "chat.jinja").write_text("[{{ messages[0].content }}]")
    for template in (path.read_text(), str(path)):
        tokenizer = load_tokenizer(str(model_dir), chat_template=template)
        assert render_chat(tokenizer, MESSAGES, add_generation_prompt=True) == "[hi]"
    with pytest.raises(InputError, match="neither Jinja text nor a file"):
        load_tokenizer(str(model_dir), chat_template="absent.jinja")


def test_a_templates_refusal_is_passed_on():
    tokenizer = tiny.make_tokenizer(chat_template="{{ raise_exception('no users') }}")
    with pytest.raises(InputError, match="no users"):
        render_chat(tokenizer, MESSAGES, add_generation_prompt=True)
    assert find_stop_tokens(tokenizer, []) == {tiny.EOS}


def test_stop_tokens_come_from_the_tokenizer_the_configs_and_the_template():
    configs = [SimpleNamespace(eos_token_id=[8, 9]), SimpleNamespace(eos_token_id=None)]
    assert find_stop_tokens(tiny.make_tokenizer(), configs) == {tiny.EOS, tiny.END_OF_TURN, 8, 9}
