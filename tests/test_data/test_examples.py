import pytest

from tests import tiny
from thinkrl import InputError
from thinkrl.data.config import DataConfig
from thinkrl.data.examples import RENDERERS
from thinkrl.data.records import Row
from thinkrl.data.rendering import DroppedRowError


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def render(kind, columns, *, template=tiny.CHAT_TEMPLATE, limit=99, keep_tail=False, **settings):
    """Return each sequence as text with its trained tokens in brackets, and the rewards."""
    tokenizer = tiny.make_tokenizer(chat_template=template)
    renderer = RENDERERS[kind](tokenizer, DataConfig(**settings), limit, keep_tail=keep_tail)
    example = renderer(Row(columns, "here"))
    texts = [
        "".join(
            f"[{tokenizer.decode(token)}]" if trained else tokenizer.decode(token)
            for token, trained in zip(trace.token_ids, trace.loss_mask, strict=True)
        ).replace("][", "")
        for trace in example.traces
    ]
    return texts, example.rewards


def test_only_the_assistants_turns_are_trained():
    texts, _ = render("demonstrations", {"messages": chat("a", "b", "c", "d", "e")})
    assert texts == ["<bos>u:a<end>\na:[b<end>]\nu:c<end>\na:[d<end>]"]


def test_a_template_that_rewrites_earlier_turns_gives_a_sequence_per_turn():
    template = tiny.CHAT_TEMPLATE.replace(
        "m.content", "m.content if loop.last else m.content.split('?')[-1]"
    )
    texts, _ = render(
        "demonstrations", {"messages": chat("a", "x?b", "c", "y?d")}, template=template
    )
    assert texts == [
        "<bos>u:a<end>\na:[x?b<end>]",
        "<bos>u:a<end>\na:b<end>\nu:c<end>\na:[y?d<end>]",
    ]


@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        ({"prompt": "a", "completion": "b"}, {}, "<bos>u:a<end>\na:[b<end>]"),
        ({"question": "a", "answer": 7}, {}, "<bos>u:a<end>\na:[7<end>]"),
        ({"prompt": "a", "completion": ""}, {}, "<bos>u:a<end>\na:[<end>]"),
        ({"prompt": "a", "completion": "b"}, {"keep_tail": True}, "<bos>u:a<end>\na:[b<end>\n]"),
        ({"prompt": "a", "completion": "b"}, {"chat": False}, "<bos>a[b<eos>]"),
        ({"prompt": "a", "completion": "b<eos>"}, {"chat": False}, "<bos>a[b<eos>]"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, {"chat": False}, "<bos>a[b<eos>]"),
        ({"text": "ab"}, {}, "<bos>[ab<eos>]"),
        ({"messages": chat("a", "b")}, {"template": None}, "<bos>User: a\n\nAssistant:[ b<eos>]"),
        ({"text": "abcdef"}, {"limit": 4, "overlong": "truncate"}, "<bos>[abc]"),
    ],
)
def test_an_answer_has_one_terminator_unless_it_is_cut(columns, options, expected):
    assert render("demonstrations", columns, **options)[0] == [expected]


@pytest.mark.parametrize(
    "columns",
    [
        {"prompt": "a", "chosen": "b", "rejected": "c"},
        {"prompt": chat("a"), "chosen": chat("a", "b")[1:], "rejected": chat("a", "c")[1:]},
        {"chosen": chat("a", "b"), "rejected": chat("a", "c")},
        {"prompt": "a", "chosen": chat("a", "b"), "rejected": chat("a", "c")},
    ],
)
@pytest.mark.parametrize("kind", ["pairs", "labelled"])
def test_the_usual_forms_of_a_pair_are_the_same(kind, columns):
    expected = [f"<bos>u:a<end>\na:[{answer}<end>]" for answer in "bc"]
    assert render(kind, columns) == (expected, (1, 0))


def test_transcripts_are_split_where_they_part_and_not_wrapped_again():
    texts, _ = render("pairs", {"chosen": "q: why a: yes", "rejected": "q: why a: yet"})
    assert texts == ["<bos>q: why a:[ yes<eos>]", "<bos>q: why a:[ yet<eos>]"]


@pytest.mark.parametrize(("label", "reward"), [(True, 1), ("False", 0), (1, 1), ("0", 0)])
def test_labels(label, reward):
    assert render("labelled", {"prompt": "a", "completion": "b", "label": label})[1] == (reward,)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"prompt": "a", "chosen": "bbbbbx", "rejected": "bbbbby"}, "two completions are the same"),
        ({"prompt": "a" * 20, "chosen": "b", "rejected": "c"}, "no token of its completion"),
    ],
)
def test_a_pair_that_truncation_empties_is_dropped(columns, message):
    with pytest.raises(DroppedRowError, match=message):
        render("pairs", columns, limit=10, overlong="truncate")


@pytest.mark.parametrize(
    ("kind", "columns", "message"),
    [
        ("demonstrations", {"prompt": "a"}, r"data\.columns\.completion"),
        ("demonstrations", {"prompt": "a", "completion": None}, "'completion' is empty"),
        ("demonstrations", {"text": "a" * 99}, r"101 tokens.*train\.max_length"),
        ("pairs", {"prompt": "a", "completion": "b"}, r"data\.columns\.chosen"),
        ("pairs", {"chosen": "a", "rejected": "b"}, "share no start"),
        ("pairs", {"chosen": "a", "rejected": chat("a", "b")}, "both be text"),
        ("labelled", {"prompt": "a", "completion": "b", "label": "good"}, "true or false"),
    ],
)
def test_unusable_rows_are_named(kind, columns, message):
    with pytest.raises(InputError, match=f"here: .*{message}"):
        render(kind, columns)
