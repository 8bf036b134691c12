"""A Ray driver that runs the scenarios it is told to. It must be on a host with loopback alone."""

import os
import socket
import sys
import tempfile
import traceback


def serve(parent):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        PYTHONPATH=os.pathsep.join(filter(None, sys.path)),
        OMP_NUM_THREADS="1",
    )
    import ray
    import ray_scenarios

    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder:
        try:
            ray.init(
                address="local",
                num_cpus=1,
                num_gpus=0,
                include_dashboard=False,
                object_store_memory=100 << 20,
                _node_ip_address="127.0.0.1",
                _temp_dir=folder,
            )
            actors = ray_scenarios.Actors()
            parent.say()
            while request := parent.hear(600):
                name, *arguments = request
                try:
                    getattr(ray_scenarios, name)(actors, *arguments)
                    parent.say()
                except Exception:
                    parent.say(traceback.format_exc())
        finally:
            ray.shutdown()
