"""`doctor --verify` on the GPU paths. The faults are those of tests/doctor/planting.py."""

import json
import os
import subprocess
import sys

import pytest
from gpu import only_on_double
from run import ROOT, build

from support import SLOWNESS

PATHS = ["GPU 0 staged, shm", "GPU 0 to 0, CUDA IPC", "GPU 0 staged, tcp"]
PLANTING = [sys.executable, ROOT / "tests/doctor/planting.py"]


def verify(faults, **variables):
    command = [*PLANTING, faults, "--json", "--timeout", str(60 * SLOWNESS)]
    done = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE)
    return done.returncode, {path["name"]: path for path in json.loads(done.stdout)["paths"]}


def test_every_gpu_path_passes_though_the_settings_are_off():
    status, paths = verify("only:GPU")
    names = [name for name in paths if "staged" in name or "CUDA IPC" in name]
    assert len(names) >= len(PATHS)
    assert {name: paths[name]["detail"] for name in names if paths[name]["status"] != "ok"} == {}
    assert all(paths[name]["bytes_per_second"] for name in names)
    assert status == 0


@only_on_double
def test_a_driver_that_corrupts_copies_fails_every_gpu_path(tmp_path):
    (tmp_path / "libcuda.so.1").symlink_to(build("corrupting.c", "corrupting.so"))
    status, paths = verify("only:GPU", LD_LIBRARY_PATH=str(tmp_path))
    assert status == 1
    for name in PATHS:
        assert paths[name]["status"] == "failed"
        assert "and the first, at offset 65536," in paths[name]["detail"]


@only_on_double
@pytest.mark.parametrize(("setting", "result"), [("off", "not run"), ("on", "failed")])
@pytest.mark.parametrize("slow", ["leader", "follower"])
def test_ipc_that_falls_back_to_staging_is_no_pass(setting, result, slow):
    """The other end must not give up before the slow one has looked at its link."""
    _, paths = verify(f"refusal:ipc,only:IPC,slow:{slow}", RDMA_TRANSPORT_CUDA_IPC=setting)
    assert paths[PATHS[1]]["status"] == result, paths[PATHS[1]]
    assert "cuIpcOpenMemHandle" in paths[PATHS[1]]["detail"]


@only_on_double
@pytest.mark.verbs
@pytest.mark.parametrize(("card", "result"), [("takes:dma-buf", "ok"), ("none:", "not run")])
def test_gpudirect_passes_only_on_a_card_that_takes_the_gpus_memory(card, result):
    status, paths = verify(f"{card},only:GPUDirect")
    assert paths["GPU 0, GPUDirect"]["status"] == result, paths["GPU 0, GPUDirect"]
    assert status == 0
