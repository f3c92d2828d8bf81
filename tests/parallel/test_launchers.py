import socket

import jax
import pytest

from jaxrl_llm.parallel import hosts, launchers


@pytest.mark.parametrize(
    ("coordinator", "address", "expected"),
    [
        ("node-0:99", "127.0.1.1", "[::]:99"),
        ("node-0:99", "192.0.2.7", "node-0:99"),
        ("localhost:99", "127.0.0.1", "localhost:99"),
        ("127.0.0.1:99", "127.0.0.1", "127.0.0.1:99"),
    ],
)
def test_the_first_host_listens_where_the_others_can_reach_it(monkeypatch, coordinator, address, expected):
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, port: [(0, 0, 0, "", (address, 0))])
    assert launchers.bind_address(coordinator) == expected


@pytest.mark.parametrize(("tasks", "visible"), [("2", "all"), ("16", "0")])
def test_one_task_a_node_has_all_its_gpus_and_sigterm_stays_ours(monkeypatch, tasks, visible):
    """JAX's own start is replaced by what it does under Slurm."""
    settings = {"jax_cuda_visible_devices": "all", "jax_rocm_visible_devices": "all"}
    monkeypatch.setattr(hosts.jax, "config", type("Config", (), {"values": settings, "update": settings.__setitem__}))
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: settings.update(jax_cuda_visible_devices="0"))
    monkeypatch.setenv("SLURM_STEP_NUM_NODES", "2")
    monkeypatch.setenv("SLURM_NTASKS", tasks)
    hosts.connect()
    assert (settings["jax_cuda_visible_devices"], settings["jax_enable_preemption_service"]) == (visible, False)
