"""What the pages say of keys, defaults and names is what the code has."""

import ast
import re

import pytest

from docs._ext import reference, tables
from tests.test_docs.blocks import PAGES, ROOT
from thinkrl import Config, registry
from thinkrl.integration import ChatConfig
from thinkrl.reasoning.runtime import ReasoningConfig


def _text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def generated():
    return reference.pages()


def test_the_committed_reference_is_current(generated):
    folder = ROOT / "docs" / "reference"
    committed = {path.name: path.read_text(encoding="utf-8") for path in folder.iterdir()}
    assert committed == generated, "Run `make docs`, and commit docs/reference."


def test_the_reference_gives_types_defaults_and_meanings(generated):
    for page, row in [
        ("config.md", "| `top_p` | number > 0, ≤ 1 | `1` | Draw from"),
        ("config.md", "| `bridge_port` | integer ≥ 0, ≤ 65535 | `51216` | The port"),
        ("algorithms.md", "| `kl_coef` | number ≥ 0 | `0` | The weight of the KL"),
        ("algorithms.md", "Its own defaults: `aggregation: sequence_mean`, `kl_coef: 0.04`."),
        ("rewards.md", "| `limit` | integer > 0 | required | The length that gets"),
        ("rewards.md", "| `retries` | integer ≥ 0 | `4` | How often"),
        ("commands.md", "| `--samples`, `-n` | `1` | Per prompt"),
    ]:
        assert row in generated[page]


def test_every_key_and_flag_has_a_meaning(generated):
    rows = [row for text in generated.values() for row in text.splitlines() if row.startswith("| ")]
    assert [row for row in rows if row.endswith("|  |")] == []


def test_every_dotted_key_in_the_text_exists():
    def keys_under(section):
        for name, field in section.model_fields.items():
            yield name
            for inner in tables.sections_in(field.annotation):
                yield from (f"{name}.{key}" for key in keys_under(inner))

    known = {*keys_under(Config), *keys_under(ReasoningConfig)}
    known |= {f"server.{key}" for key in keys_under(ChatConfig)}
    for algorithm in reference.built_in(registry.ALGORITHM_REGISTRY).values():
        known |= {f"algorithm.{key}" for key in keys_under(algorithm.config_class)}
    # The keys inside these are the user's, or a library's.
    free = ("data.columns.", "model.from_scratch.", "model.vision.image_options.")
    dotted = r"`((?:model|algorithm|data|rollout|peft|train|search|server)(?:\.\w+)+)[`:=]"
    named = {key for page in PAGES for key in re.findall(dotted, _text_of(page))}
    named = {key for key in named if not key.startswith(free) and not key.endswith(".jsonl")}
    assert len(named) > 50
    assert named - known == set()


def test_the_metrics_page_has_every_metric_that_a_run_logs():
    lines = (ROOT / "tests/test_release/surface.txt").read_text(encoding="utf-8")
    logged = set(re.findall(r"^metric ([^:\s]+)", lines, re.MULTILINE))
    # A capital stands for a name or a number, and held-out rows repeat the others' metrics.
    names = re.findall(r"`([\w/]+)`", _text_of("docs/metrics.md"))
    pattern = "|".join(re.sub(r"[A-Z]+", r"\\w+", name) for name in names)
    assert len(logged) > 50
    assert {name for name in logged if not re.fullmatch(f"(eval/)?({pattern})", name)} == set()


def test_every_path_in_the_text_exists():
    tops = [p.name for p in (ROOT / "thinkrl").iterdir() if p.is_dir()]
    # Paths in the package may be given from inside it. `data/dropped` and the like are metrics.
    in_package = rf"(?:{'|'.join(tops)})/[\w/]*(?:\.py|/)"
    in_root = rf"thinkrl/{in_package}|(?:configs|examples|benchmarks|tests)/[a-z0-9_/.]*"
    pattern = rf"`(?:python )?({in_package}|{in_root})[` ]"
    named = {path for page in PAGES for path in re.findall(pattern, _text_of(page))}
    assert len(named) > 20
    assert {
        p for p in named if not any((ROOT / top / p).exists() for top in ("", "thinkrl"))
    } == set()


def test_the_readmes_links_lead_to_files_and_headings():
    """Sphinx checks those of the other pages."""
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", _text_of("README.md"))
    assert links
    for path, anchor in links:
        assert (ROOT / path).exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", _text_of(path or "README.md"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize(
    ("term", "page"),
    [
        ("KV cache", "gpu"),
        ("continuous batching", "configs"),
        ("sequence packing", "algorithms/offline"),
        ("mixed precision", "models"),
        ("data parallel", "distributed"),
        ("all-reduce", "distributed"),
        ("gradient accumulation", "configs"),
        ("gradient checkpointing", "configs"),
        ("LoRA rank", "adapters"),
        ("early stopping", "runs"),
        ("sweep", "runs"),
        ("model card", "export"),
        ("agent", "agents"),
        ("function calling", "agents"),
    ],
)
def test_a_term_of_the_field_is_in_a_heading_which_the_search_ranks_first(term, page):
    assert re.search(rf"^#+ .*{term}", _text_of(f"docs/{page}.md"), re.MULTILINE | re.IGNORECASE)


def test_keys_that_an_earlier_table_has_are_only_named():
    write, keys = tables.KeyTables(), {name: tables.Key("text", "`1`", "Why.") for name in "abcd"}
    assert write("first", keys) == tables.key_table(keys)
    changed = {"d": keys["d"]._replace(default="`2`")}
    expected = f"As for `first`: `a`, `b`, `c`.\n\n{tables.key_table(changed)}"
    assert write("second", keys | changed) == expected


def test_a_public_method_has_a_docstring_or_implements_one_that_has():
    classes = [
        node
        for path in (ROOT / "thinkrl").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    ]
    methods = [m for c in classes for m in c.body if isinstance(m, ast.FunctionDef)]
    described = {m.name for m in methods if ast.get_docstring(m)}
    assert {m.name for m in methods if not m.name.startswith("_")} - described == set()
