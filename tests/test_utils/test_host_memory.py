"""Limits on the host's memory."""

import psutil
import pytest

from thinkrl.utils import host_memory

LIMIT = psutil.virtual_memory().total // 3
LAYOUTS = {
    "container": ("0::/", {"memory.max": LIMIT}),
    "slurm": ("0::/job/step", {"job/memory.max": LIMIT, "job/step/memory.max": "max"}),
    "version 1": ("3:cpu:/\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": LIMIT}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_limit_of_a_cgroup_counts(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "_ROOT", tmp_path)
    assert host_memory.total_host_memory() == psutil.virtual_memory().total
    groups, limits = LAYOUTS[layout]
    files = {f"sys/fs/cgroup/{name}": value for name, value in limits.items()}
    for name, value in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")

    assert host_memory.total_host_memory() == LIMIT
    assert host_memory.free_host_memory() < LIMIT
