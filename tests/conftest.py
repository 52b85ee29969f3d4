import gc
import os
import shutil
import sys

# Set before any library reads them. No test may reach the network.
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    DO_NOT_TRACK="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    OMP_NUM_THREADS="1",
)
# Hundreds of subprocesses would each compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import pytest
import torch
from hypothesis import settings

from tests import tiny
from tests.devices import IS_SIMULATED
from thinkrl.models.kernels import native
from thinkrl.scripts.cli import main
from thinkrl.utils.logging import logger

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Tracing makes a test two thirds slower, and these reach few lines that others do not.
UNTRACED = (
    "test_docs/",
    "test_examples/",
    "test_real_templates.py",
    "test_experts/test_runs.py",
    "test_optimizers/test_runs.py",
    "test_every_algorithm.py::test_reward_rises",
    "test_every_algorithm.py::test_held_out",
    "test_gpu/test_compile.py",
    "test_environments/test_training.py",
    "test_vllm_training.py",
    "test_every_estimator_raises_the_reward",
    "test_reasoning/test_training.py::test_a_model_learns",
    "test_train.py::test_a_tiny_model_learns",
    "test_train.py::test_an_interrupted_run_resumes_exactly",
    "test_each_method_trains_resumes_reloads_and_exports",
    "test_each_shipped_config_runs",
    "test_a_real_run_is_told_of_its_symptom_once",
    "test_release/",
    "test_device_map.py",
    "test_pacing.py",
    "test_closed_form.py",
)
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def pytest_configure():
    # At the default of 700, walking the libraries' objects takes a sixteenth of the tests' time.
    gc.set_threshold(100_000)
    if IS_SIMULATED:
        import bitsandbytes  # noqa: F401

        from thinkrl.diagnostics.simulation.backend import simulate

        simulate(total_memory=24 * 2**30)


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not (IS_SIMULATED or torch.cuda.is_available()):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("exhaustive") and not os.environ.get("THINKRL_TEST_ALL"):
            item.add_marker(pytest.mark.skip(reason="runs under make test-all"))
        if item.get_closest_marker("slow") or any(name in item.nodeid for name in UNTRACED):
            item.add_marker(pytest.mark.no_cover)


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), initializer_range=0.05)


@pytest.fixture
def config(model_dir, tmp_path):
    """A complete run that takes a fraction of a second."""
    rows = [{"prompt": f"{a}+{b}=", "answer": str(a + b)} for a in range(8) for b in range(8)]
    return {
        "model": {"name": str(model_dir), "device": "cpu"},
        "algorithm": {"name": "grpo", "learning_rate": 3e-3},
        "data": {"train": str(tiny.write_jsonl(tmp_path / "rows.jsonl", rows))},
        "rewards": [{"name": "tests.tiny:share_of_digits"}],
        "rollout": {"prompts_per_step": 3, "samples_per_prompt": 4, "max_new_tokens": 6},
        "train": {"steps": 4, "output_dir": str(tmp_path / "run"), "save_every": 2},
    }


@pytest.fixture
def no_model_loading(monkeypatch):
    """Fails the test if weights are loaded."""
    monkeypatch.setattr(
        "transformers.AutoModelForCausalLM.from_pretrained",
        lambda *args, **kwargs: pytest.fail("the model was loaded"),
    )


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command in a scratch folder, and returns its status, output and error output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logger, "handlers", [])

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def page():
    """A page in headless Chromium. Its event loop ends with the module, as others would meet it."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        yield browser.new_page()
        browser.close()


@pytest.fixture
def c_kernels():
    if sys.platform != "linux" or not shutil.which("gcc"):
        pytest.skip("needs Linux and GCC")
    assert native.library() is not None
    return native.library()


@pytest.fixture
def without_c_kernels(monkeypatch):
    monkeypatch.setattr(native, "library", lambda: None)
