"""Our declarations of the driver, the choice of card, the doctor and the benchmark."""

import json
import subprocess
import sys

from gpu import only_on_double
from run import ROOT, header_folder

from rdma_transport import _core, bench
from rdma_transport._cluster import cards, rdma, topology
from rdma_transport._cluster.local_ranks import LocalRank
from rdma_transport._settings import read_settings
from rdma_transport.doctor import _cuda

DECLARATIONS = """
#include <cuda.h>
#include <string.h>
#include "memory/cuda/driver.h"
#define SAME(name, value) _Static_assert(name == value, #name);
RT_CUDA_CONSTANTS(SAME)
#define AT(ours, theirs) \\
    _Static_assert(offsetof(rt_cu_rows, ours) == offsetof(CUDA_MEMCPY2D, theirs) \\
    && sizeof ((rt_cu_rows *)0)->ours == sizeof ((CUDA_MEMCPY2D *)0)->theirs, #theirs);
#define SIDE(side, p) \\
    AT(side.x, p##XInBytes) AT(side.y, p##Y) AT(side.memory_type, p##MemoryType) \\
    AT(side.host, p##Host) AT(side.device, p##Device) \\
    AT(side.array, p##Array) AT(side.pitch, p##Pitch)
SIDE(from, src) SIDE(to, dst) AT(width, WidthInBytes) AT(height, Height)
_Static_assert(sizeof(rt_cu_rows) == sizeof(CUDA_MEMCPY2D), "rows");
_Static_assert(sizeof(rt_cu_handle) == sizeof(CUipcMemHandle), "handle");
#define rt_cu_rows CUDA_MEMCPY2D
#define rt_cu_handle CUipcMemHandle
#define TEXT(symbol) #symbol
#define MATCHES(name, suffix, parameters) \\
    _Static_assert(__builtin_types_compatible_p(__typeof__(name), unsigned parameters), #name); \\
    wrong += strcmp(TEXT(name), #name suffix) != 0;
int main(void) { int wrong = 0; RT_CUDA_FUNCTIONS(MATCHES) return wrong; }
"""


def test_our_declarations_agree_with_cuda_h(tmp_path):
    folders = [f"-I{it}" for it in (header_folder(), ROOT / "csrc", ROOT / "csrc/include")]
    command = ["gcc", *folders, "-x", "c", "-", "-o", tmp_path / "check"]
    subprocess.run(command, input=DECLARATIONS, text=True, check=True)
    subprocess.run([tmp_path / "check"], check=True)


def test_gpudirect_prefers_the_card_nearest_the_gpu(tmp_path, monkeypatch):
    places = {
        f"bus/pci/devices/{_core.survey_gpu(0)['bus']}": "pci0:1/0:1:0/0:2:0/gpu",
        "class/infiniband/far/device": "pci0:9/0:9:0/card",
        "class/infiniband/same_root/device": "pci0:1/0:5:0/card",
        "class/infiniband/same_switch/device": "pci0:1/0:1:0/0:3:0/card",
    }
    for link, place in places.items():
        (tmp_path / "sys" / link).parent.mkdir(parents=True)
        (tmp_path / "sys" / link).symlink_to(tmp_path / "sys/devices" / place)
    monkeypatch.setattr(topology, "ROOT", tmp_path)
    names = ["far", "same_root", "same_switch"]
    ports = [rdma.Port(bytes(16), 0, name, 1, 0, 4096, 0, "") for name in names]
    for wanted, order, own in ((True, names[::-1], 1), (False, names, 3)):
        settings = read_settings({"gpudirect": wanted, "cuda_device": 0})
        choices = cards.Chooser(settings, LocalRank()).choose(ports)
        assert [it.card.name for it in choices] == [f"{name}:1" for name in order]
        assert [it.own for it in choices] == [index < own for index in range(3)]


def test_the_doctor_names_the_gpu():
    assert _core.survey_gpu(0)["name"] in _cuda.check(read_settings({})).summary


@only_on_double
def test_the_doctor_says_why_the_driver_does_not_start(monkeypatch):
    monkeypatch.setenv("DOUBLE_HAS_NO_DEVICE", "1")
    command = [sys.executable, "-m", "rdma_transport.doctor"]
    text = subprocess.run(command, capture_output=True, text=True).stdout
    assert "CUDA_ERROR_NO_DEVICE (100)" in text
    assert "nvidia-smi" in text


@only_on_double
def test_the_check_fails_without_a_gpu(monkeypatch):
    monkeypatch.setenv("DOUBLE_HAS_NO_DEVICE", "1")
    command = [sys.executable, ROOT / "tests/cuda/check.py"]
    outcome = subprocess.run(command, capture_output=True, text=True)
    assert (outcome.returncode, outcome.stdout) == (1, "")
    assert outcome.stderr.startswith("There is no GPU here: the CUDA driver does not start")


def test_the_benchmark_sets_each_path_beside_its_limit(capsys):
    assert bench.main(["--device=cuda", "--sizes=1M", "--transport=shm", "--json=-"]) == 0
    report = json.loads(capsys.readouterr().out)["gpu"]
    assert set(report["share_of_limit"]) == {"shm, staged", "shm, ipc"}
    assert min(report["copy_bytes_per_second"].values()) > 0
