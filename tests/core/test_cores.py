"""When a wait may spin: by the members' CPU masks, and by the control group's quota."""

import math
from pathlib import Path

import pytest

from support.c_programs import ROOT, build, run

pytestmark = pytest.mark.slow

NO_LIMIT = 2**64 - 1


@pytest.fixture
def conclude(tmp_path):
    """Returns whether the cores suffice, how many are spare, the quota and the memory limit."""
    sources = [Path(__file__).with_name("cores.c")]
    sources += [ROOT / "csrc" / name for name in ("base/cores.c", "base/cgroup.c")]
    program = build("cores", "address", *sources, wrap=("fopen", "sysconf", "sched_getaffinity"))

    def conclusion(own, *peers, groups="", files=None):
        files = {f"sys/fs/cgroup/{name}": text for name, text in (files or {}).items()}
        for name, text in {"proc/self/cgroup": groups, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        suffice, spare, quota, memory = run(program, tmp_path, *map(hex, (own, *peers))).split()
        return suffice == "1", int(spare), float(quota), int(memory)

    return conclusion


@pytest.mark.parametrize(
    ("own", "peers", "suffice", "spare"),
    [
        pytest.param(0b1, [0b10], True, 0, id="each pinned to a core"),
        pytest.param(0b1, [1 << it for it in range(1, 64)], True, 0, id="many pinned"),
        pytest.param(0b1, [], True, 0, id="pinned, with peers on other hosts"),
        pytest.param(0b1, [0b1], False, 0, id="pinned to the same core"),
        pytest.param(0b1, [0b11], True, 0, id="the peer can go elsewhere"),
        pytest.param(0b11, [0b11], True, 0, id="two on two cores"),
        pytest.param(0b11, [0b11, 0b11], False, 0, id="three on two cores"),
        pytest.param(0b11, [0, 0], False, 0, id="unknown masks count as ours"),
        pytest.param(0xFF, [0xFF], True, 3, id="two on eight cores"),
        pytest.param(0x0F, [0x0F, 0xF0, 0xF0], True, 1, id="pinned to sockets"),
    ],
)
def test_masks(conclude, own, peers, suffice, spare):
    assert conclude(own, *peers) == (suffice, spare, math.inf, NO_LIMIT)


@pytest.mark.parametrize(
    ("quota", "suffice", "spare"), [(1.5, False, 0), (2, True, 0), (4, True, 1)]
)
def test_a_quota_is_shared_by_the_hosts_members(conclude, quota, suffice, spare):
    files = {"cpu.max": f"{quota * 100_000:.0f} 100000"}
    assert conclude(0xFFFF, 0xFFFF, groups="0::/", files=files)[:3] == (suffice, spare, quota)


def test_the_tightest_ancestor_counts_in_version_2(conclude):
    files = {
        "job/cpu.max": "150000 50000",
        "job/memory.max": "max",
        "job/step/cpu.max": "800000 100000",
        "job/step/memory.max": 1 << 30,
        "job/step/task/cpu.max": "max 100000",
        "job/step/task/memory.max": 1 << 40,
    }
    assert conclude(1, groups="0::/job/step/task", files=files)[2:] == (3, 1 << 30)


def test_a_container_in_version_1_sees_its_group_at_the_mounts_root(conclude):
    groups = "5:memory:/docker/a:b\n2:cpu,cpuacct:/docker/a:b\n0::/"
    files = {
        "cpu,cpuacct/cpu.cfs_quota_us": 50_000,
        "cpu,cpuacct/cpu.cfs_period_us": 100_000,
        "memory/memory.limit_in_bytes": 1 << 28,
    }
    assert conclude(0b11, groups=groups, files=files) == (False, 0, 0.5, 1 << 28)


def test_version_1_has_its_own_numbers_for_no_limit(conclude):
    files = {"cpu/cpu.cfs_quota_us": -1, "memory/memory.limit_in_bytes": 2**63 - 4096}
    assert conclude(1, groups="2:cpu:/\n1:memory:/", files=files)[2:] == (math.inf, NO_LIMIT)
