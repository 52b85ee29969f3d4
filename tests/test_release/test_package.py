"""What the source archive holds, and the wheel that is built from it."""

import ast
import contextlib
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from hatchling import build
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from thinkrl.config.files import copy_shipped_config, read_config, shipped_configs

ROOT = Path(__file__).parents[2]
# What comes with another dependency, at the version that it fixes, or with the notebook that runs.
INDIRECT = {"pydantic_core", "IPython"}


def files_in(folder, *patterns):
    paths = (path for pattern in patterns or ["*"] for path in folder.rglob(pattern))
    return {path.relative_to(folder).as_posix() for path in paths if path.is_file()}


SOURCES = files_in(ROOT / "thinkrl", "*.py", "*.c", "*.h", "*.html", "*.css", "*.js") | {"py.typed"}
CONFIGS = {f"configs/{name}" for name in files_in(ROOT / "configs", "*.yaml")}


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    with contextlib.chdir(ROOT):
        name = build.build_sdist(str(folder))
    shutil.unpack_archive(folder / name, folder, filter="data")
    return folder / name.removesuffix(".tar.gz")


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    with contextlib.chdir(sdist):
        name = build.build_wheel(str(folder))
    shutil.unpack_archive(folder / name, folder / "unpacked", "zip")
    return folder / "unpacked"


@pytest.fixture(scope="module")
def distribution(wheel):
    (found,) = metadata.distributions(path=[str(wheel)])
    return found


@pytest.fixture(scope="module")
def syntax():
    paths = (ROOT / "thinkrl").rglob("*.py")
    return [node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))]


def test_the_source_archive_holds_what_builds_the_wheel_and_nothing_stray(sdist):
    about = {"CHANGELOG.md", "LICENSE", "README.md", "SECURITY.md"}
    building = {".gitignore", "PKG-INFO", "pyproject.toml"}
    assert files_in(sdist) == {f"thinkrl/{name}" for name in SOURCES} | CONFIGS | about | building


def test_the_wheel_holds_the_code_the_configs_and_the_pages_and_nothing_stray(wheel, distribution):
    held = files_in(wheel / "thinkrl")
    assert held == SOURCES | CONFIGS
    assert {"configs/algos/grpo.yaml", "diagnostics/report/assets/page.html", "py.typed"} <= held
    assert set(os.listdir(wheel)) == {"thinkrl", f"thinkrl-{distribution.version}.dist-info"}
    assert distribution.read_text("licenses/LICENSE")


@pytest.mark.integration
def test_the_wheels_command_writes_the_wheels_own_config(wheel, distribution, tmp_path):
    installed = shutil.copytree(wheel, tmp_path / "installed")
    (installed / "thinkrl/configs/algos/grpo.yaml").write_text("# Not the checkout's.")
    script = distribution.entry_points["thinkrl"]
    program = f"from {script.module} import {script.attr} as main; main()"
    environment = os.environ | {"PYTHONPATH": str(installed)}

    command = [sys.executable, "-c", program, "init", "grpo"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True)

    assert (tmp_path / "grpo.yaml").read_text() == "# Not the checkout's."


def test_each_config_means_the_same_where_init_writes_it(tmp_path):
    """test_training/test_config.py validates the originals."""
    shipped = shipped_configs()
    assert len(shipped) == len(CONFIGS)
    for index, (name, original) in enumerate(shipped.items()):
        (folder := tmp_path / str(index)).mkdir()
        assert read_config(copy_shipped_config(name, folder)) == read_config(original)


def test_the_base_install_has_what_is_imported_and_no_more(distribution, syntax):
    modules = {alias.name for n in syntax if isinstance(n, ast.Import) for alias in n.names}
    modules |= {n.module for n in syntax if isinstance(n, ast.ImportFrom) and not n.level}
    modules = {name.partition(".")[0] for name in modules}
    modules -= {*sys.stdlib_module_names, "thinkrl", *INDIRECT}
    renamed = {"PIL": "pillow", "dotenv": "python-dotenv", "yaml": "pyyaml"}
    renamed |= {"ruamel": "ruamel.yaml", "mlflow": "mlflow-skinny"}
    renamed |= dict.fromkeys(("cupy", "cupyx"), "cupy-cuda12x")
    imported = {canonicalize_name(renamed.get(name, name)) for name in modules}
    requirements = [Requirement(text) for text in distribution.requires]
    base = {canonicalize_name(r.name) for r in requirements if r.marker is None}
    optional = {canonicalize_name(r.name) for r in requirements} - base

    assert base == imported - optional
    assert optional >= {"bitsandbytes", "cupy-cuda12x", "deepspeed", "flash-attn", "vllm", "wandb"}
    # An extra that named the project would have pip look for it on PyPI.
    assert "thinkrl" not in optional


def test_each_extra_that_a_message_names_exists(distribution, syntax):
    calls = (n for n in syntax if isinstance(n, ast.Call))
    calls = (call for call in calls if getattr(call.func, "id", "") == "require_extra")
    arguments = ([*call.args, *(keyword.value for keyword in call.keywords)] for call in calls)
    named = {extra.value for _, extra in arguments if isinstance(extra, ast.Constant)}
    assert "vision" in named
    assert named <= set(distribution.metadata.get_all("Provides-Extra"))
