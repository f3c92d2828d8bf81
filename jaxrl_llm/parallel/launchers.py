"""What a host can tell of its cluster from its name and from its launcher's variables."""

import ipaddress
import socket
from collections.abc import Mapping


def bind_address(coordinator: str) -> str:
    """Where host 0 listens: at the address given, or on all interfaces if the others could not reach that.

    Debian and Ubuntu resolve a machine's own name to 127.0.1.1. Only "localhost" and a number stay on the loopback.
    """
    host, _, port = coordinator.rpartition(":")
    if host == "localhost" or _is_number(host):
        return coordinator
    try:
        addresses = [info[4][0] for info in socket.getaddrinfo(host, None)]
    except OSError:  # JAX will say that the name is unknown.
        return coordinator
    return f"[::]:{port}" if any(ipaddress.ip_address(x).is_loopback for x in addresses) else coordinator


def owns_visible_gpus(variables: Mapping[str, str]) -> bool:
    """Whether Slurm or Open MPI has started one process a node. JAX assumes one a GPU."""
    if "JAX_LOCAL_DEVICE_IDS" in variables:
        return False
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in variables:
        return variables["OMPI_COMM_WORLD_LOCAL_SIZE"] == "1"
    nodes = variables.get("SLURM_STEP_NUM_NODES") or variables.get("SLURM_NNODES")
    return nodes is not None and nodes == variables.get("SLURM_NTASKS")


def _is_number(host: str) -> bool:
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return False
    return True
