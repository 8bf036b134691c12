"""Boots two guests, which play a script that is written with scenes.py."""

import json
import subprocess
import sys
from pathlib import Path


def play_in_two_guests(script, tmp_path_factory, *options):
    """Returns a function that gives, for a scene's name, what each of the two hosts saw."""
    out = tmp_path_factory.mktemp(Path(script).stem)
    softroce = [sys.executable, "-m", "rdma_transport.softroce", "--timeout", "600", "--out", out]
    command = [sys.executable, "-X", "faulthandler", Path(__file__).with_name(script)]
    done = subprocess.run(
        [*softroce, "--hosts", "2", *options, "--", *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, f"status {done.returncode}: {done.stdout[-6000:]}"

    def read(name):
        hosts = [json.loads((out / f"{name}-{host}.json").read_text()) for host in (0, 1)]
        assert not (failures := [it["failure"] for it in hosts if "failure" in it]), failures
        return hosts

    return read
