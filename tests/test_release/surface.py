"""The public surface as lines of text, and the rules for what may change in them.

`make surface` records additions in surface.txt, and any break that has its upgrade step.
"""

import ast
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.test_release.surface_metrics import metrics
from tests.test_release.surface_names import commands, components, config_keys, python_names

STORED = Path(__file__).with_name("surface.txt")
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"
HEADER = """\
# What users may rely on. `make surface` records changes; CONTRIBUTING.md has the rules.
# After a name comes its signature or its default, and in braces the values that it accepts.
# A metric is followed by the runs that log it. `...` is a default that is not pinned.
"""


def describe(scratch):
    """Return what the code offers now, as a detail for each name."""
    return python_names() | commands() | config_keys() | components() | metrics(scratch)


def read(path=STORED):
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    entries = (line.partition(": ") for line in lines if line and not line.startswith("#"))
    return {name: detail for name, _, detail in entries}


def record(current, path=STORED, changelog=CHANGELOG):
    """Store the surface, unless it has a break that the next release's upgrade steps lack."""
    unreleased = changelog.read_text(encoding="utf-8").partition("## Unreleased")[2]
    steps = unreleased.partition("\n## ")[0].partition("To upgrade")[2]
    explained = set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]+)`", steps))))
    unexplained = [
        fault
        for name, fault in breaks(read(path), current).items()
        if re.split(r"[ ./]", name)[-1] not in explained
    ]
    if unexplained:
        advice = "These break users' programs. If users gain, name each in an upgrade step:\n"
        sys.exit(advice + "\n".join(unexplained))
    lines = (f"{name}: {current[name]}" if current[name] else name for name in sorted(current))
    path.write_text(HEADER + "\n".join(lines) + "\n", encoding="utf-8")


def breaks(stored, current):
    """Describe, by name, each change that could break code or a config written for `stored`."""
    faults = {name: f"{name} is gone" for name in stored.keys() - current.keys()}
    for name, detail in current.items():
        if name in stored:
            if not _is_compatible(stored[name], detail):
                faults[name] = f"{name} was `{stored[name]}` and is now `{detail}`"
        elif detail.startswith(("required", "abstract")):
            owner = re.sub(r"[ .][^ .]+$", "", name)
            if owner in stored:
                faults[name] = f"{name} is new and {detail.split()[0]}"
    return dict(sorted(faults.items()))


def _is_compatible(old, new):
    if old.startswith("abstract "):
        old, new = old.removeprefix("abstract "), new.removeprefix("abstract ")
    # A class without a constructor has no detail.
    if new.startswith("(") and (old or "()").startswith("("):
        return _takes_the_same_calls(old or "()", new)
    (old_default, old_choices), (new_default, new_choices) = _split(old), _split(new)
    keeps_choices = new_choices is None or (old_choices is not None and old_choices <= new_choices)
    return keeps_choices and old_default in ("required", new_default)


def _split(detail):
    match = re.fullmatch(r"(.*?) ?in \{([^{}]*)\}", detail)
    return (match[1], set(match[2].split(", "))) if match else (detail, None)


def _takes_the_same_calls(old, new):
    old_order, old_keywords, old_stars, old_defaults = _parameters(old)
    order, keywords, stars, defaults = _parameters(new)
    required = {*order, *keywords} - defaults.keys()
    return (
        order[: len(old_order)] == old_order
        and old_keywords <= keywords
        and old_stars <= stars
        and ("*" not in old_stars or order == old_order)
        and old_defaults.items() <= defaults.items()
        and required <= {*old_order, *old_keywords}
    )


def _parameters(signature):
    """Return the names by position, those by keyword, any stars, and the defaults."""
    given = ast.parse(f"def f{signature}: pass").body[0].args
    order = [argument.arg for argument in given.posonlyargs + given.args]
    keywords = {argument.arg for argument in given.args + given.kwonlyargs}
    stars = {star for star, argument in (("*", given.vararg), ("**", given.kwarg)) if argument}
    defaults = dict(zip(reversed(order), reversed(given.defaults), strict=False))
    defaults |= {a.arg: d for a, d in zip(given.kwonlyargs, given.kw_defaults, strict=True) if d}
    return order, keywords, stars, {name: ast.unparse(node) for name, node in defaults.items()}


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        record(describe(Path(folder)))
