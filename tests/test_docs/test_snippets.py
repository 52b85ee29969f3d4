"""Each page's blocks run in order, in an empty folder, with a tiny model for the hub's."""

import ast
import glob
import json
import re
import runpy
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import pytest
import typer
import yaml

import thinkrl
from docs._ext.api import public_names
from docs._ext.tables import options_of
from tests.test_docs import given
from tests.test_docs.blocks import PAGES, ROOT, Block, blocks_of
from thinkrl import registry
from thinkrl.config.files import read_config
from thinkrl.integration import SandboxConfig
from thinkrl.rewards.judging.grader import GraderConfig
from thinkrl.rollouts.command_config import CommandConfig
from thinkrl.scripts.cli import app
from thinkrl.utils.imports import import_object

# These promise to work as they stand, so nothing is supplied to them.
SELF_CONTAINED = ("docs/quickstart.md", "docs/own_task.md", "docs/extending.md")
# These are never run: they install, start a server, or have tests of their own.
OTHER_PROGRAMS = re.compile(
    r"(\S*/)?(\.|cd|git|make|pip|python3?|pytest|sh|bash|\S+\.sh"
    r"|llama-server|lm_eval|transformers|vllm)"
)
LAUNCHERS = ("torchrun", "accelerate")
NEEDS_A_SERVER = re.compile(r"thinkrl serve|--url|server\.url|sampler=vllm|Client\(")


class ConfigIsValidError(Exception):
    """Ends a command that is not to run, once its config has been read."""


class Reader:
    """Does what a page says."""

    def __init__(self, cli, monkeypatch, supply):
        self.cli, self.supply, self.stops_at_config = cli, supply, False
        for config_class in (thinkrl.Config, CommandConfig):
            shrinking = self._shrinking(config_class.from_mapping.__func__)
            monkeypatch.setattr(config_class, "from_mapping", classmethod(shrinking))

    def _shrinking(self, validate):
        def from_mapping(cls, values):
            validate(cls, values)
            if self.stops_at_config:
                raise ConfigIsValidError
            return validate(cls, given.at_a_tiny_size(values))

        return from_mapping

    @contextmanager
    def _only_validating(self):
        self.stops_at_config = True
        with pytest.raises(ConfigIsValidError):
            yield
        self.stops_at_config = False

    def follow(self, block):
        if block.language in ("sh", "bash", "python") and not block.why_not_run:
            assert not NEEDS_A_SERVER.search(block.text), "Mark it with <!-- not run: REASON -->"
        match block.language:
            case "sh" | "bash":
                for words in block.commands():
                    self._shell(words, is_run=not block.why_not_run)
            case "python":
                self._python(block)
            case "yaml":
                self._yaml(block)
            case "json":
                assert [json.loads(line) for line in block.text.splitlines()]
            case "toml":
                assert tomllib.loads(block.text)
            case language:
                assert language in ("text", "{toctree}"), "Name a language that is tested."

    def _shell(self, words, is_run):
        if words[0] in LAUNCHERS:
            assert not is_run, "Mark it with <!-- not run: REASON -->"
            words = words[words.index("-m") + 1 :]
        if words[0] != "thinkrl":
            _check_other_program(words)
            return
        self.supply(" ".join(words))
        name, *arguments = [path for word in words[1:] for path in _expand(word)]
        if is_run or name == "init":
            status, _, errors = self.cli(name, *arguments)
            assert status == 0, errors
        elif name in ("train", "check", "eval", "generate", "reason", "label-steps"):
            with self._only_validating():
                app([name, *arguments], standalone_mode=False)
        else:
            flags = typer.main.get_command(app).commands[name].make_context(name, arguments).params
            if name in ("rubrics", "pairs"):
                judge = {"model": flags["model"], "url": flags["url"]}
                GraderConfig.parse(read_config(judge, flags["overrides"] or ()))

    def _python(self, block):
        public = {**public_names(), "thinkrl.registry.algorithms": ["ALGORITHM_REGISTRY"]}
        for node in ast.walk(ast.parse(block.text)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("thinkrl"):
                assert {alias.name for alias in node.names} <= set(public.get(node.module, ()))
        if not block.why_not_run:
            self.supply(block.text)
            path = Path(block.file_name or "snippet.py")
            path.write_text(block.text)
            runpy.run_path(str(path.absolute()))

    def _yaml(self, block):
        values = yaml.safe_load(block.text)
        if block.why_not_run:
            return
        if block.file_name:
            self.supply(block.text)
        Path("block.yaml").write_text(block.text)
        values = {"model": {"name": "MODEL"}, "algorithm": "grpo", **read_config("block.yaml")}
        config = thinkrl.load_config(values)
        # These sections pass any key on, so that validating them finds no misspelt one.
        for section, names in [
            *((reward, registry.REWARD_REGISTRY) for reward in config.rewards),
            (config.rollout.environment, registry.ENVIRONMENT_REGISTRY),
            (config.rollout.method, registry.ROLLOUT_REGISTRY),
            (config.step_scorer, registry.STEP_SCORER_REGISTRY),
        ]:
            if section is not None and section.name in names:
                options = section.model_extra
                assert options.keys() <= options_of(names[section.name]).keys()
                SandboxConfig.parse(options.get("sandbox", {}))
                for tool in options.get("tools", ()):
                    assert callable(import_object(tool))
            elif section is not None:
                assert ":" in section.name, f"{section.name} is not built in."


def _check_other_program(words):
    """Check what a command that is not run names of this project: files, targets and extras."""
    assert OTHER_PROGRAMS.fullmatch(words[0]), f"{words[0]} is not a known program."
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for word in words:
        if word.startswith(("benchmarks/", "examples/", "tests/")):
            assert (ROOT / word).exists(), f"There is no {word}."
        elif extras := re.match(r"(?:\.|thinkrl)\[(.+?)\]", word):
            assert set(extras[1].split(",")) <= project["optional-dependencies"].keys(), word
        elif words[0] == "make" and re.fullmatch(r"(?!make$)[a-z][\w-]*", word):
            assert f"\n{word}:" in (ROOT / "Makefile").read_text(), f"There is no target {word}."


def _expand(word):
    return sorted(glob.glob(word)) if word.endswith("*") else [word]


@pytest.fixture(scope="module")
def hub_model(tmp_path_factory):
    return given.save_model(tmp_path_factory.mktemp("hub"))


@pytest.fixture
def folder(cli, hub_model, tmp_path, monkeypatch):
    # transformers takes a folder before the hub's model of the same name.
    for name in given.HUB_MODELS:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(hub_model)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    for names in vars(registry).values():
        if isinstance(names, registry.Registry):
            list(names)  # Plug-ins are looked for only once, so they must be in what is put back.
            monkeypatch.setattr(names, "_entries", dict(names._entries))


@pytest.mark.parametrize("page", [page for page in PAGES if any(blocks_of(page))])
def test_a_page_works_as_written(page, folder, cli, monkeypatch):
    supply = (lambda text: None) if page in SELF_CONTAINED else given.supply
    reader = Reader(cli, monkeypatch, supply)
    for block in blocks_of(page):
        if block.file_name:
            Path(block.file_name).write_text(block.text)
    for block in blocks_of(page):
        try:
            reader.follow(block)
        except BaseException as error:
            error.add_note(f"In the block at {block.place}")
            raise


@pytest.mark.parametrize(
    ("language", "text", "why_not_run", "message"),
    [
        ("sh", "thinkrl train --config grpo.yaml train.stepz=1", None, "stepz"),
        ("sh", "torchrun -m thinkrl train --config grpo.yaml train.stepz=1", "GPUs", "stepz"),
        ("sh", "thinkrl rubrics --model judge --uri x", "a server", "--uri"),
        ("sh", "thinkrl serve MODEL", None, "not run"),
        ("sh", "make quikstart", None, "quikstart"),
        ("sh", 'pip install ".[deep]"', None, "deep"),
        ("sh", "python examples/gone.py", None, "gone"),
        ("yaml", "rollout: {max_tokens: 3}", None, "max_tokens"),
        ("yaml", "rewards: [{name: math, colum: gold}]", None, "colum"),
        ("python", "from thinkrl.training.trainer import Trainer", "a reason", "Trainer"),
        ("python", "import thinkrl\nthinkrl.fit()", None, "fit"),
        ("", "anything", None, "language"),
    ],
)
def test_a_wrong_block_is_caught(language, text, why_not_run, message, folder, cli, monkeypatch):
    with pytest.raises(Exception, match=message):
        Reader(cli, monkeypatch, given.supply).follow(Block("", language, text, why_not_run))
