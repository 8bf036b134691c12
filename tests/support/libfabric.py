"""The provider that the `ofi` tests run on: tcp, unless the environment names another."""

import functools
import os
import subprocess
import sys

VARIABLE = "RDMA_TRANSPORT_OFI_PROVIDER"
PROVIDER = os.environ.get(VARIABLE, "tcp")

_FIRST_ROUTE = """
import sys
from rdma_transport import ConfigError, _core
try:
    route = _core.list_ofi_routes(*sys.argv[1:])[0]
except ConfigError as error:
    sys.exit(str(error))
print(route.provider, route.name, route.host, sep=",", end="")
"""


def tuning(provider):
    """libfabric's variables. By default its rxm layer takes 80 MB for each lane."""
    # Its own queues grow with this, and would be too large for soft-RoCE.
    universe = {"FI_UNIVERSE_SIZE": "8"}
    if provider.startswith("verbs"):
        return universe
    sizes = {"BUFFER_SIZE": 1024, "EAGER_LIMIT": 16384, "MSG_RX_SIZE": 128}
    return universe | {f"FI_OFI_RXM_{name}": str(size) for name, size in sizes.items()}


@functools.cache
def _first_route():
    host = "127.0.0.1" if PROVIDER == "tcp" else ""
    command = [sys.executable, "-c", _FIRST_ROUTE, PROVIDER, host]
    return subprocess.run(command, capture_output=True, text=True)


def why_not():
    return _first_route().stderr if _first_route().returncode else None


def route():
    """The provider's full name, a device and its address, for a C program."""
    return _first_route().stdout.split(",")
