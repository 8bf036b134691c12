"""Which links this host can use at all."""

import rdma_transport as rt
from rdma_transport.bench._contender import LOOPBACK
from rdma_transport.bench._ours import open_endpoint
from rdma_transport.bench._pair import free_ports


def why_not(link: str) -> str | None:
    try:
        # With no cluster given, an endpoint under mpirun or srun would wait for the other tasks.
        open_endpoint([f"{LOOPBACK}:{free_ports(1)[0]}"], 0, link).close()
    except rt.ConfigError as error:
        return str(error)
    return None
