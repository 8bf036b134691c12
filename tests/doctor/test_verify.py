"""`doctor --verify`: alone, under a launcher, and with the faults of planting.py."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from consulting import COMMAND, tf_configs

from support import free_ports, libfabric, loopback_cluster

pytestmark = pytest.mark.slow

PLANTING = [sys.executable, Path(__file__).with_name("planting.py")]


def start(faults, *arguments, **variables):
    command = [*PLANTING, faults, "--json", *arguments]
    return subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True)


def report_of(process):
    report = json.loads(process.communicate()[0])
    failed = any(path["status"] == "failed" for path in report["paths"])
    assert (process.returncode, report["healthy"]) == (int(failed), not failed)
    return report


def paths_of(process):
    return {path["name"]: path for path in report_of(process)["paths"]}


def assert_failed(path, words):
    assert path["status"] == "failed"
    assert words in path["detail"]


def test_alone_it_verifies_what_the_host_has_and_shows_no_secret(tmp_path):
    variables = {"RDMA_TRANSPORT_SECRET": "hunter2"}
    if not libfabric.why_not():
        variables[libfabric.VARIABLE] = libfabric.PROVIDER
    command = [*COMMAND, "--verify", "--json", tmp_path / "report.json"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    written = (tmp_path / "report.json").read_text()
    paths = {path["name"]: path for path in json.loads(written)["paths"]}
    for name in ["shm", "tcp", *["ofi"] * (libfabric.VARIABLE in variables)]:
        assert re.search(rf"ok +{name} \(.+\): [\d.]+ GB/s", done.stdout)
        assert re.fullmatch(
            r"\d{3} transfers of 0 to \d{7,} bytes, and [1-9]\d* cut short", paths[name]["detail"]
        )
    assert all(path["detail"] in done.stdout for path in paths.values())
    assert os.uname().release in done.stdout
    assert "secret=(set)" in done.stdout
    assert not re.search("hunter2|rdma://", done.stdout + written)


def test_under_a_launcher_hosts_go_in_twos_and_rank_0_reports():
    environments = tf_configs(loopback_cluster(4), RDMA_TRANSPORT_INTERFACE="lo")
    first, *others = [
        start("none:", PRETENDED_HOST=host, **variables)
        for host, variables in zip("abac", environments, strict=True)
    ]
    report = report_of(first)
    assert [(it.communicate()[0], it.returncode) for it in others] == [("", 0)] * 3
    assert [(it["name"], it["members"]) for it in report["hosts"]] == [("a", 2), ("b", 1), ("c", 1)]
    measured = [it for it in report["paths"] if it["status"] == "ok" and it["bytes_per_second"]]
    assert [(it["name"], *it["hosts"]) for it in measured][:5] == [
        *(("shm", host) for host in "abc"),
        *(("tcp", "a", "b"), ("tcp", "c", "a")),
    ]
    assert report["healthy"]


def test_a_wrong_byte_and_a_byte_past_the_end_are_found():
    paths = paths_of(start("wrong byte:shm,overrun:tcp"))
    assert_failed(paths["shm"], "wrong bytes arrived: 1 in all, and the first, at offset 65536,")
    assert_failed(paths["tcp"], "wrong bytes arrived: 1 in all, and the first, at offset 65537,")


def test_a_late_write_is_found_and_a_fallback_is_no_pass():
    paths = paths_of(start("late write:tcp,fallback:shm"))
    assert_failed(paths["tcp"], "late bytes landed in memory that was given back: 1 in all")
    assert_failed(paths["shm"], "the link is tcp, not shm")


def test_a_crash_costs_only_its_own_path():
    paths = paths_of(start("crash:shm,crash:survey"))
    assert_failed(paths["shm"], 'died (Bus error); it printed "the driver\'s last words"')
    assert_failed(paths["verbs"], "while listing the devices: its process died (Bus error)")
    assert paths["tcp"]["status"] == "ok"
    assert paths["tcp"]["bytes_per_second"] > 0


def test_paths_that_hang_and_a_member_that_is_absent_are_reported_within_the_limit():
    cluster = loopback_cluster(2)
    report = report_of(start("hang:shm,hang:tcp", "--timeout", "4", **tf_configs(cluster)[0]))
    paths = {path["name"]: path for path in report["paths"]}
    for name in ("shm", "tcp"):
        assert_failed(paths[name], "it hung, or needs a longer --timeout")
    assert_failed(paths["member worker:1"], f"{cluster['worker'][1]}: nothing listens there")


def test_a_path_that_hangs_while_it_is_measured_fails_and_the_next_has_its_turn():
    paths = paths_of(start("late hang:shm", "--timeout", "30"))
    assert_failed(paths["shm"], "it hung")
    assert paths["tcp"]["bytes_per_second"] > 0


def test_the_wait_for_members_has_the_whole_limit():
    first = {"RANK": "0", "WORLD_SIZE": "2", "RDMA_TRANSPORT_ROOT": f"127.0.0.1:{free_ports(1)[0]}"}
    paths = paths_of(start("none:", "--timeout", "2", **first))
    assert_failed(paths["check-in"], "connect_timeout (2 s): worker:1 has not checked in")


def test_a_member_whose_rank_0_does_not_verify_says_so():
    plain, verifying = tf_configs(loopback_cluster(2))
    process = start("none:", **verifying)
    done = subprocess.run(COMMAND, env=os.environ | plain, capture_output=True, text=True)
    why = "the options differ: worker:1 has --verify, and worker:0 does not"
    assert_failed(paths_of(process)["check-in"], why)
    assert why in done.stdout


def test_a_bad_setting_is_the_one_failure():
    paths = paths_of(start("none:", RDMA_TRANSPORT_PEER_TIMEOUT="soon"))
    assert list(paths) == ["settings"]
    assert_failed(paths["settings"], "RDMA_TRANSPORT_PEER_TIMEOUT must be")
