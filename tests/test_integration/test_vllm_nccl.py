"""The trainer's end of NCCL, with fakes for CUDA and for what it imports from vLLM."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from tests.test_integration.servers import settings
from thinkrl.integration.vllm.bridge import NCCLBridge
from thinkrl.integration.vllm.plugin.thinkrl_worker import WorkerExtension
from thinkrl.integration.vllm_client import VLLMClient
from thinkrl.sampling.vllm import check_server
from thinkrl.utils.errors import InputError


@pytest.fixture
def vllm(monkeypatch, stand_in):
    """Stands for each of vLLM's modules, in a trainer whose GPU has the UUID `a`."""
    stand_in.settings.update(backend="nccl", extension="thinkrl_worker.WorkerExtension", gpus=["b"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="a"))
    module = MagicMock(__spec__=ModuleSpec("vllm", None))
    module.PyNcclCommunicator.return_value.disabled = False
    module.StatelessProcessGroup.create = lambda *_, listen_socket, **__: listen_socket.close()
    for name in ("device_communicators.pynccl", "utils", "weight_transfer.packed_tensor"):
        monkeypatch.setitem(sys.modules, f"vllm.distributed.{name}", module)
    monkeypatch.setitem(sys.modules, "vllm", module)
    return module


def test_a_shared_gpu_is_refused_before_any_rendezvous(stand_in, vllm):
    check_server(settings(stand_in))
    worker = WorkerExtension()
    worker.device = torch.device("cuda", 0)
    stand_in.settings["gpus"] = ["b", worker.thinkrl_gpu_uuid()]
    advice = r"trainer's own GPU.*CUDA_VISIBLE_DEVICES.*colocate=true"
    with pytest.raises(InputError, match=advice):
        check_server(settings(stand_in))
    with VLLMClient(settings(stand_in)) as client, pytest.raises(InputError, match=advice):
        client.update_weights([])
    assert "/init_weight_transfer_engine" not in dict(stand_in.requests)


def test_a_bucket_is_one_packed_broadcast(stand_in, vllm, monkeypatch):
    packed = []

    def pack(iterator, group, src, post_iter_func):
        assert (group, src) == (vllm.PyNcclCommunicator.return_value, 0)
        packed.append([post_iter_func(item).tolist() for item in iterator])

    vllm.packed_nccl_broadcast_producer = pack
    monkeypatch.setattr(NCCLBridge, "stage", lambda _, tensors: tensors)
    for route in ("post_init_weight_transfer_engine", "post_update_weights"):
        setattr(stand_in.engine, route, lambda **_: None)
    with VLLMClient(settings(stand_in)) as client:
        client.update_weights([("a", torch.ones(1)), ("b", torch.zeros(2))])
    sent = dict(stand_in.requests)
    assert sent["/init_weight_transfer_engine"]["init_info"]["packed"] is True
    assert sent["/update_weights"]["update_info"].keys() == {"names", "dtype_names", "shapes"}
    assert packed == [[[1], [0, 0]]]
