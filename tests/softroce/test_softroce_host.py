"""Choosing where to run, and running on the host, against a fake sysfs and fake programs."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from rdma_transport.softroce import (
    _devices,
    _image,
    _load,
    _machine,
    _needs,
    _programs,
    _scripts,
    main,
)

ELF_HEADER = b"\x7fELF\x02\x01".ljust(32, b"\0") + (64).to_bytes(8, "little").ljust(22, b"\0")
ELF_HEADER += bytes([56, 0, 1, 0]).ljust(10, b"\0")
STATIC_PROGRAM = ELF_HEADER + b"\1".ljust(56, b"\0")
DYNAMIC_PROGRAM = ELF_HEADER + b"\3".ljust(56, b"\0")
SLEEP = shutil.which("sleep")


class FakeHost:
    def __init__(self, root):
        self.root = root

    def write(self, name, content=b""):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        path.chmod(0o755)

    def add_program(self, name, body=""):
        script = f'#!/bin/sh\necho "{name} $*" >>"{self.root}/calls"\n{body}\n'
        self.write(f"bin/{name}", script.encode())

    def add_device(self, name, *, state="4: ACTIVE", node_type="1: CA", node=True):
        self.write("sys/class/infiniband_verbs/uverbs0/ibdev", f"{name}\n".encode())
        self.write(f"sys/class/infiniband/{name}/node_type", f"{node_type}\n".encode())
        self.write(f"sys/class/infiniband/{name}/ports/1/state", f"{state}\n".encode())
        if node:
            self.write("dev/uverbs0")

    def equip_for_guests(self):
        for name in ("qemu-system-x86_64", "ip", "rdma", "apt-get", "dpkg-deb"):
            self.add_program(name)
        self.add_program("apt-cache", "echo '  Depends: linux-image-6.12.1-amd64'")
        self.write("bin/busybox", STATIC_PROGRAM)
        self.write("rxe.driver")

    def calls(self):
        log = self.root / "calls"
        return log.read_text().splitlines() if log.exists() else []


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A bare x86-64 host. No real program can be found, so none can change this machine."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(_programs, "SYSTEM_FOLDERS", ())
    monkeypatch.setattr(_devices, "SYSFS", tmp_path / "sys")
    monkeypatch.setattr(_devices, "NODES", tmp_path / "dev")
    monkeypatch.setattr(_machine, "KVM_NODE", tmp_path / "dev/kvm")
    monkeypatch.setattr(_machine, "CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(_needs, "RXE_PROVIDER", tmp_path / "rxe.driver")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    return FakeHost(tmp_path)


@pytest.fixture
def loadable(host, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(_load, "ACTIVE_SECONDS", 0.1)
    host.write("sys/class/net/fake0/mtu")
    host.write("rxe.driver")
    host.add_device("rxe_fake0")
    for name in ("modprobe", "rdma", "job"):
        host.add_program(name)
    return host


def test_an_active_device_needs_nothing_installed(host, capsys):
    host.add_device("mlx5_0")
    assert main(["--check"]) == 0
    assert "on this host, which has mlx5_0" in capsys.readouterr().out


@pytest.mark.parametrize("flaw", [{"state": "1: DOWN"}, {"node_type": "4: RNIC"}, {"node": False}])
def test_an_unusable_device_is_passed_over(host, flaw, capsys):
    host.add_device("card0", **flaw)
    host.equip_for_guests()
    assert main(["--check"]) == 0
    assert "in a guest" in capsys.readouterr().out


@pytest.mark.parametrize("flag", ["--guest", "--hosts=2", "--nics=1", "--mtu=1500"])
def test_some_flags_need_guests_despite_a_device(host, flag, capsys):
    host.add_device("mlx5_0")
    host.equip_for_guests()
    assert main([flag, "--check"]) == 0
    assert "guest" in capsys.readouterr().out


@pytest.mark.parametrize(("flags", "verdict"), [(b"fpu svm", "with KVM"), (b"fpu", "emulated")])
def test_kvm_is_used_only_with_hardware_support(host, flags, verdict, capsys):
    host.equip_for_guests()
    host.write("dev/kvm")
    host.write("cpuinfo", b"flags : " + flags)
    assert main(["--check"]) == 0
    assert verdict in capsys.readouterr().out


@pytest.mark.parametrize(
    ("architecture", "qemu"), [("x86_64", "qemu-system-x86"), ("aarch64", "qemu-system-arm")]
)
def test_one_line_installs_all_that_is_missing(host, architecture, qemu, monkeypatch, capsys):
    monkeypatch.setattr("platform.machine", lambda: architecture)
    for name in ("apt-get", "apt-cache", "dpkg-deb"):
        host.add_program(name)
    assert main(["--check"]) == 1
    assert capsys.readouterr().err.endswith(
        "sudo apt-get update && sudo apt-get install -y --no-install-recommends "
        f"busybox-static ibverbs-providers iproute2 {qemu} zstd\n"
    )


def test_a_dynamic_busybox_will_not_do(host, capsys):
    host.equip_for_guests()
    host.write("bin/busybox", DYNAMIC_PROGRAM)
    assert main(["--", "true"]) == 125
    assert capsys.readouterr().err.endswith("--no-install-recommends busybox-static\n")


def test_a_host_without_apt_is_told_the_alternatives(host, capsys):
    assert main(["--check"]) == 1
    assert "--load-on" in capsys.readouterr().err


def test_an_unknown_architecture_is_named(host, monkeypatch, capsys):
    monkeypatch.setattr("platform.machine", lambda: "riscv64")
    assert main(["--check"]) == 1
    assert "riscv64" in capsys.readouterr().err


def test_the_command_runs_on_the_hosts_device(host):
    host.add_device("mlx5_0")
    out = host.root / "new folder"
    script = 'echo "$SOFTROCE_HOST $SOFTROCE_HOSTS $SOFTROCE_ADDRESSES $A $0" >"$SOFTROCE_OUT/seen"'
    assert main(["--out", str(out), "--env", "A=b=c", "--", "/bin/sh", "-c", script, "it's"]) == 0
    assert (out / "seen").read_text() == "0 1 127.0.0.1 b=c it's\n"


@pytest.mark.parametrize(
    ("command", "status"),
    [(["/bin/sh", "-c", "exit 7"], 7), (["/bin/sh", "-c", "kill $$"], 143), (["absent"], 127)],
)
def test_statuses_on_the_host_are_a_shells(host, command, status):
    host.add_device("mlx5_0")
    assert main(["--", *command]) == status


def test_a_time_out_on_the_host_says_what_it_waited_for(host, capsys):
    host.add_device("mlx5_0")
    assert main(["--timeout", "0.1", "--", SLEEP, "600"]) == 125
    assert "after 0.1 s waiting for the command" in capsys.readouterr().err


def test_load_on_is_undone_after_a_failing_command(loadable):
    loadable.add_program("job", "exit 9")
    assert main(["--load-on", "fake0", "--", "job", "now"]) == 9
    assert loadable.calls() == [
        "modprobe rdma_rxe",
        "rdma link add rxe_fake0 type rxe netdev fake0",
        "job now",
        "rdma link delete rxe_fake0",
        "modprobe -r rdma_rxe",
    ]


def test_load_on_is_undone_after_a_signal(loadable):
    loadable.add_program("job", f"{SLEEP} 0.2; kill -TERM $PPID; exec {SLEEP} 600")
    assert main(["--load-on", "fake0", "--", "job"]) == 128 + signal.SIGTERM
    assert loadable.calls()[-2:] == ["rdma link delete rxe_fake0", "modprobe -r rdma_rxe"]


def test_load_on_keeps_a_module_that_was_there(loadable):
    loadable.write("sys/module/rdma_rxe/refcnt")
    assert main(["--load-on", "fake0", "--", "job"]) == 0
    assert not [call for call in loadable.calls() if call.startswith("modprobe")]


def test_load_on_deletes_no_link_that_it_did_not_add(loadable, capsys):
    loadable.add_program("rdma", "echo 'File exists' >&2; exit 1")
    assert main(["--load-on", "fake0", "--", "job"]) == 125
    assert "File exists" in capsys.readouterr().err
    assert loadable.calls()[2:] == ["modprobe -r rdma_rxe"]


def test_load_on_gives_up_on_an_interface_that_is_down(loadable, capsys):
    loadable.add_device("rxe_fake0", state="1: DOWN")
    assert main(["--load-on", "fake0", "--", "job"]) == 125
    assert "Is fake0 up?" in capsys.readouterr().err
    assert loadable.calls()[2:] == ["rdma link delete rxe_fake0", "modprobe -r rdma_rxe"]


def test_load_on_changes_nothing_when_checking_or_refusing(loadable, monkeypatch, capsys):
    assert main(["--load-on", "fake0", "--check"]) == 0
    assert main(["--load-on", "fake1", "--", "job"]) == 125
    assert "this host has fake0" in capsys.readouterr().err
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert main(["--load-on", "fake0", "--", "job"]) == 125
    assert "needs root" in capsys.readouterr().err
    assert loadable.calls() == []


@pytest.fixture
def fake_qemu(host):
    """Install a Python program as QEMU, beside a cached image. It gets the guest's ports."""
    host.equip_for_guests()
    image = _image.locate(_machine.current())
    host.write(image.kernel)
    host.write(image.ram_disk)

    def install(body):
        prelude = f"""#!{sys.executable}
import os, re, signal, socket, sys, time
with open({str(host.root / "pids")!r}, "a") as pids:
    print(os.getpid(), file=pids)
line = " ".join(sys.argv)
second = "mac=02:00:00:00:00:02" in line
control, *streams = (socket.socket(fileno=int(n)) for n in re.findall(r"port\\d,fd=(\\d+)", line))
heard = control.makefile()
def boot():
    control.sendall(b"ready\\n")
    heard.readline()
def finish(status):
    if status is not None:
        control.sendall(b"exit %d\\n" % status)
    heard.readline()
    for stream in streams:
        stream.sendall({_scripts.END_OF_OUTPUT!r})
"""
        host.write("bin/qemu-system-x86_64", f"{prelude}{body}\ntime.sleep(600)\n".encode())

    yield install
    pids = host.root / "pids"
    started = pids.read_text().split() if pids.exists() else []
    assert not [pid for pid in started if Path("/proc", pid).exists()]


def test_a_dead_guest_shows_its_console(fake_qemu, capfd):
    fake_qemu("boot(); sys.exit('Kernel panic {}')")
    assert main(["--", "true"]) == 125
    assert "the guest died.\nThe console of the guest ends with:\n  Kernel panic {}\n" in (
        capfd.readouterr().err
    )


def test_a_time_out_names_the_guests_it_waited_for(fake_qemu, capfd):
    fake_qemu("")
    assert main(["--hosts", "2", "--timeout", "0.3", "--", "true"]) == 125
    assert "after 0.3 s waiting for guest 0 and guest 1 to boot" in capfd.readouterr().err


def test_a_failure_stops_the_other_guest(fake_qemu, monkeypatch, capfd):
    monkeypatch.setattr("rdma_transport.softroce._cluster.GRACE_SECONDS", 0.1)
    fake_qemu("boot(); streams[0].sendall(b'so far'); finish(4 if second else None)")
    assert main(["--hosts", "2", "--", "true"]) == 4
    output = capfd.readouterr()
    assert sorted(output.out.splitlines()) == ["[0] so far", "[1] so far"]
    assert "stopping guest 0: guest 1 failed with status 4" in output.err


def test_a_broken_kvm_falls_back_to_emulation(host, fake_qemu, capfd):
    host.write("dev/kvm")
    host.write("cpuinfo", b"flags : vmx")
    fake_qemu("'-accel kvm' in line and sys.exit('KVM: entry failed'); boot(); finish(0)")
    assert main(["--", "true"]) == 0
    assert "KVM: entry failed\nThat was with KVM" in capfd.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_qemu(fake_qemu, number):
    if signal.getsignal(number) is signal.SIG_IGN:
        pytest.skip("the test run was started with this signal ignored")
    fake_qemu(f"boot(); second and os.kill(os.getppid(), {int(number)})")
    assert main(["--hosts", "2", "--", "true"]) == 128 + number
