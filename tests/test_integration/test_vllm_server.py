import ast
import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.test_integration.servers import KEY
from thinkrl.integration.vllm import plugin
from thinkrl.integration.vllm.plugin.thinkrl_guard import KeyGuard
from thinkrl.integration.vllm.server import serve
from thinkrl.utils.errors import InputError

PLUGINS = Path(plugin.__file__).parent


@pytest.fixture
def launch(monkeypatch):
    """Returns the arguments and the environment that vLLM would get."""
    calls = []
    monkeypatch.setattr(os, "execve", lambda _, *given: calls.append(given))
    monkeypatch.delenv("VLLM_HOST_IP", raising=False)

    def run(model="a/model", **options):
        serve(model, **{"executable": sys.executable, **options})
        return calls.pop()

    return run


def value_of(flag, arguments):
    return arguments[arguments.index(flag) + 1]


def test_vllm_is_started_on_loopback_and_ready_for_updates(launch):
    arguments, environment = launch(transport="nccl", extra=["--tensor-parallel-size", "2"])
    assert arguments[1:5] == ["serve", "a/model", "--tensor-parallel-size", "2"]
    assert value_of("--host", arguments) == environment["VLLM_HOST_IP"] == "127.0.0.1"
    assert value_of("--logprobs-mode", arguments) == "processed_logprobs"
    assert json.loads(value_of("--weight-transfer-config", arguments)) == {"backend": "nccl"}
    assert environment["VLLM_SERVER_DEV_MODE"] == environment["VLLM_NO_USAGE_STATS"] == "1"
    assert environment["VLLM_API_KEY"] == KEY
    assert KEY not in " ".join(arguments)


def test_without_a_gpu_the_gloo_plugin_is_loaded(launch, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    arguments, environment = launch()
    folder = Path(environment["PYTHONPATH"].split(os.pathsep)[0])
    assert json.loads(value_of("--weight-transfer-config", arguments)) == {"backend": "gloo"}
    for flag in ("--worker-extension-cls", "--middleware"):
        module, name = value_of(flag, arguments).split(".")
        assert f"class {name}:" in (folder / f"{module}.py").read_text()


@pytest.mark.parametrize(
    ("config", "extra", "count"),
    [
        ({"num_experts": 8}, ["--tensor-parallel-size", "2"], 1),
        ({"text_config": {"num_local_experts": 8}}, [], 1),
        ({"num_experts": 8}, ["--enable-return-routed-experts"], 1),
        ({"num_experts": None}, [], 0),
        ({"num_experts": 8, "quantization_config": {"quant_method": "fp8"}}, [], 0),
        ({"num_experts": 8}, ["-pp", "2"], 0),
        ({"num_experts": 8}, ["--no_enable_prefix_caching"], 0),
    ],
)
def test_a_mixture_reports_its_experts_where_vllm_allows_it(
    launch, monkeypatch, tmp_path, config, extra, count
):
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    exists = Path.exists
    monkeypatch.setattr(Path, "exists", lambda path: path.name == "nvidiactl" or exists(path))
    arguments, _ = launch(str(tmp_path), extra=extra)
    assert arguments.count("--enable-return-routed-experts") == count
    assert "--enable-return-routed-experts" not in launch(str(tmp_path / "missing"))[0]


def test_data_parallel_engines_hear_of_an_adapter_through_one_api_process(launch):
    arguments, _ = launch(extra=["--enable-lora", "--data-parallel-size=2"])
    assert value_of("--api-server-count", arguments) == "1"


def test_a_public_address_needs_a_key(launch, monkeypatch):
    arguments, environment = launch(host="0.0.0.0")
    assert value_of("--host", arguments) == "0.0.0.0"
    assert "VLLM_HOST_IP" not in environment
    monkeypatch.setenv("VLLM_API_KEY", "")
    launch(host="localhost")
    for host in ("0.0.0.0", "::", "", "node7"):
        with pytest.raises(InputError, match="VLLM_API_KEY"):
            launch(host=host)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extra": ["--api_key=secret"]}, "Set VLLM_API_KEY"),
        ({"extra": ["--hos", "0.0.0.0"]}, "--hos is thinkrl serve's"),
        ({"extra": ["--weight-transfer-config.backend", "ipc"]}, "--weight-transfer-config is"),
        ({"transport": "glo"}, "Did you mean 'gloo'"),
        ({"port": 70000}, "not a port"),
        ({"executable": "/nowhere/vllm"}, "Install vLLM"),
    ],
)
def test_faulty_options_are_refused(launch, options, message):
    with pytest.raises(InputError, match=message) as caught:
        launch(**options)
    assert "secret" not in str(caught.value)


@pytest.mark.integration
def test_serving_does_not_import_torch():
    code = "import sys, thinkrl.integration.vllm.server; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_plugins_need_nothing_that_vllm_lacks():
    nodes = [
        node for file in PLUGINS.glob("*.py") for node in ast.walk(ast.parse(file.read_text()))
    ]
    modules = [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {name.split(".")[0] for name in modules} - sys.stdlib_module_names == {"torch", "vllm"}


@pytest.mark.parametrize(
    ("key", "path", "header", "status"),
    [
        (KEY, "/collective_rpc", f"Bearer {KEY}", 204),
        (KEY, "/collective_rpc", f"Bearer {KEY}x", 401),
        (KEY, "/collective_rpc", "", 401),
        (KEY, "/health_generate", "", 401),
        (KEY, "/health", "", 204),
        ("", "/collective_rpc", "", 204),
    ],
)
def test_the_guard_admits_only_the_key(monkeypatch, key, path, header, status):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 204, "headers": []})
        await send({"type": "http.response.body"})

    async def ask():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(KeyGuard(app))) as client:
            headers = {"Authorization": header} if header else {}
            return await client.post(f"http://127.0.0.1{path}", headers=headers)

    monkeypatch.setenv("VLLM_API_KEY", key)
    assert asyncio.run(ask()).status_code == status
