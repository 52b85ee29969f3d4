import base64
import hashlib
import json
import re
from html.parser import HTMLParser

import pytest

from thinkrl.reasoning.page import render_page

MARKUP = '</script></title><!--<script><img src=x onerror="alert(1)">&amp; $script'
HOSTILE = MARKUP + " \x00\x1b\u202e\ud800 \u00e9\U0001f600"
HOSTILE_AS_SHOWN = MARKUP + " \\u0000\\u001b\\u202e\\ud800 \u00e9\U0001f600"


def node(text, *children, **fields):
    blank = dict.fromkeys(["score", "prior", "value", "answer", "correct"])
    usual = {"text": text, "status": "open", "visits": 0, "chosen": False}
    return blank | usual | {"children": list(children)} | fields


def problem(prompt, tree, **fields):
    usual = {"gold": "4", "answer": "4", "correct": True, "tokens": 9}
    return usual | {"prompt": prompt, "tree": tree} | fields


def page_of(text):
    tree = node("", node(text, status="finished", answer=text))
    return render_page(text, {text: text}, [problem(text, tree, gold=text, answer=text)])


class Elements(HTMLParser):
    """A page's elements in order, each as its attributes, tag and leading text."""

    def __init__(self, page):
        super().__init__()
        self.all = []
        self.current = {"text": ""}
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.current = dict(attrs) | {"tag": tag, "text": ""}
        self.all.append(self.current)

    def handle_endtag(self, tag):
        self.current = {"text": ""}

    def handle_data(self, data):
        self.current["text"] += data

    def one(self, key, value):
        (found,) = [element for element in self.all if element.get(key) == value]
        return found

    def data(self, name):
        return json.loads(self.one("id", name)["text"], parse_constant=pytest.fail)


def test_markup_in_any_text_adds_no_element():
    page, plain = Elements(page_of(MARKUP)), Elements(page_of("plain"))
    assert [each["tag"] for each in page.all] == [each["tag"] for each in plain.all]
    assert {page.one("tag", tag)["text"] for tag in ("title", "h1", "dt", "dd")} == {MARKUP}


def test_any_text_survives_in_the_data_and_can_be_written():
    source = page_of(HOSTILE)
    page = Elements(source)
    assert source.isascii()
    assert page.data("problems")[0]["prompt"] == HOSTILE
    assert page.data("tree-0")["children"][0]["text"] == HOSTILE
    assert "<" not in page.one("id", "tree-0")["text"]


def test_numbers_that_are_not_finite_become_missing():
    tree = node("NaN", score=float("nan"), value=float("-inf"), prior=0.25)
    page = Elements(render_page("Run", {}, [problem("2+2", tree)]))
    assert page.data("tree-0") == node("NaN", prior=0.25)


def test_the_page_loads_nothing_and_allows_only_its_own_code():
    source = page_of("plain")
    page = Elements(source)
    assert not re.search(r"https?:|url\(|@import|\b(src|href)=", source)
    policy = page.one("http-equiv", "Content-Security-Policy")["content"].split("; ")
    assert "default-src 'none'" in policy
    code = [each for each in page.all if each["tag"] in ("style", "script") and "type" not in each]
    assert [each["tag"] for each in code] == ["style", "script"]
    for each in code:
        digest = base64.b64encode(hashlib.sha256(each["text"].encode()).digest()).decode()
        assert f"{each['tag']}-src 'sha256-{digest}'" in policy


READER = """
addEventListener("load", () => {
  const all = (selector) => [...document.querySelectorAll(selector)];
  const texts = (selector) => all(selector).map((element) => element.textContent);
  const press = (key) =>
    all("#tree")[0].dispatchEvent(new KeyboardEvent("keydown", {key}));
  const corner = (box) => `${box.offsetLeft} ${box.offsetTop}`;
  const seen = {
    nodes: texts(".node .text"),
    places: new Set(all(".node").map(corner)).size,
    edges: all("#edges path").length,
    layout: getComputedStyle(all("#tree")[0]).display,
    chosen: texts(".node.chosen .text"),
    marks: texts(".node .mark"),
    prompt: texts("#prompt"),
    solution: texts("#steps p"),
    images: all("img").length,
  };
  ["ArrowUp", "ArrowRight", "ArrowDown"].forEach(press);
  seen.neighbour = texts("#steps p");
  seen.numbers = texts("#steps li:first-child dd");
  ["ArrowUp", "Enter"].forEach(press);
  seen.folded = texts(".node .text");
  all("#unfold")[0].click();
  seen.unfolded = texts(".node .text");
  Object.assign(all("#outcome")[0], {value: "wrong"}).dispatchEvent(new Event("change"));
  seen.filtered = texts("#list label:not([hidden]) .text");
  all("#list label:not([hidden])")[0].click();
  seen.next = texts(".node .text");
  document.body.id = "seen";
  document.body.textContent = JSON.stringify(seen);
});
"""


@pytest.mark.integration
def test_a_browser_draws_the_tree_and_keeps_text_as_text(page, tmp_path):
    right = node("so 4", status="finished", correct=True, chosen=True)
    wrong = node("so 5", status="finished", correct=False, score=float("nan"))
    tree = node(
        "",
        node("guess", wrong, score=60, prior=0.25, visits=3, value=0.5),
        node(HOSTILE, right, chosen=True),
        chosen=True,
    )
    problems = [problem(HOSTILE, tree), problem("3+3", node("", node("7")), correct=False)]
    # The policy binds only what follows it, so the reader runs while the page stays under it.
    source = render_page(HOSTILE, {HOSTILE: HOSTILE}, problems)
    path = tmp_path / "page.html"
    path.write_text(source.replace("<head>", f"<head><script>{READER}</script>", 1))
    page.goto(path.as_uri())

    everything = ["Start", HOSTILE_AS_SHOWN, "so 4", "guess", "so 5"]
    assert Elements(page.content()).data("seen") == {
        "nodes": everything,
        "places": 5,
        "edges": 4,
        "layout": "grid",
        "chosen": everything[:3],
        "marks": ["\u2713", "\u2717"],
        "prompt": [HOSTILE_AS_SHOWN],
        "solution": [HOSTILE_AS_SHOWN, "so 4"],
        "images": 0,
        "neighbour": ["guess", "so 5"],
        "numbers": ["1", "60", "0.25", "3", "0.5"],
        "folded": everything[:4],
        "unfolded": everything,
        "filtered": ["3+3"],
        "next": ["Start", "7"],
    }
