"""Check-in through torch's TCPStore at MASTER_ADDR:MASTER_PORT."""

import asyncio
import contextlib
import datetime
import importlib
import socket
from typing import Any

from rdma_transport._addresses import Address
from rdma_transport._cluster import store
from rdma_transport._cluster.address_table import Joined
from rdma_transport._cluster.deadline import Deadline
from rdma_transport._cluster.launchers import Launch
from rdma_transport._cluster.store_client import CallThread, Store
from rdma_transport._errors import ConfigError
from rdma_transport._members import Members
from rdma_transport._settings import Settings

# One for each address, kept for later endpoints. Rank 0's may be the server too.
_clients: dict[Address, Store] = {}


def check_in(launch: Launch, master: Address, members: Members, settings: Settings) -> Joined:
    distributed = importlib.import_module("torch.distributed")
    serving = launch.rank == 0 and not launch.master_is_served
    deadline = Deadline(members, settings, f"at MASTER_ADDR:MASTER_PORT, {master}")
    deadline.set_absent([0])

    def knock() -> str:
        try:
            socket.create_connection(master, timeout=5).close()
        except OSError as error:
            return str(error)
        return ""

    def open_store() -> Any:
        # With multi_tenant, init_process_group can share the server, before us or after.
        return distributed.TCPStore(
            *master,
            is_master=serving,
            timeout=datetime.timedelta(seconds=min(settings.connect_timeout, 1e6)),
            wait_for_workers=False,
            multi_tenant=True,
        )

    async def connect() -> Any:
        with contextlib.closing(CallThread()) as thread:
            # torch would retry too, but with pages of C++ warnings and no word of who is missing.
            while not serving and (obstacle := await thread.submit(knock)):
                deadline.obstacle = obstacle
                await asyncio.sleep(0.1)
            return await thread.submit(open_store)

    if master not in _clients:
        try:
            _clients[master] = deadline.run(connect)
        except RuntimeError as error:
            busy = "another job seems to use that address: " if "EADDRINUSE" in str(error) else ""
            raise ConfigError(
                f"torch's store at {master} cannot be joined: {busy}{error}"
            ) from error
    return store.check_in(
        _clients[master],
        members,
        settings,
        job=launch.job,
        towards=master,
        all_restart=launch.master_is_served,
    )
