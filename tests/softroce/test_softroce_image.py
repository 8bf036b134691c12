"""Building the guest image from a fake apt."""

import lzma
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from rdma_transport.softroce import _image, _kernel, _machine, _modules, _programs, _scripts
from rdma_transport.softroce._report import SoftRoceError

DEBIAN_13 = {"linux-image-amd64": ["linux-image-6.12.48+deb13-amd64"]}
DEBIAN_12 = {
    "linux-image-amd64": ["linux-image-6.1.0-40-amd64"],
    "linux-image-6.12-amd64": ["linux-image-6.12.43+deb12-amd64"],
}
UBUNTU_24 = {
    "linux-image-generic-hwe-22.04": ["linux-image-generic-hwe-24.04"],
    "linux-image-generic": [
        "linux-image-6.8.0-45-generic",
        "linux-modules-extra-6.8.0-45-generic",
        "linux-firmware",
    ],
    "linux-image-6.8.0-45-generic": ["kmod", "linux-modules-6.8.0-45-generic"],
}


class FakeApt:
    def __init__(self):
        self.lists = DEBIAN_13
        self.downloads = 0
        self.offline = False

    def call(self, name, *arguments, cwd=None, timeout=None):
        if name == "apt-cache":
            if arguments[-1] not in self.lists:
                raise SoftRoceError("E: No packages found")
            return "".join(f"  Depends: {each}\n" for each in self.lists[arguments[-1]]).encode()
        if name == "apt-get":
            if self.offline:
                raise SoftRoceError("E: Failed to fetch")
            self.downloads += 1
            (cwd / "kernel.deb").touch()
        else:
            root = arguments[-1]
            write(root / "boot/vmlinuz-6.12.48+deb13-amd64", b"kernel")
            for module in _image._REQUIRED_MODULES:
                write(root / f"usr/lib/modules/release/{module}.ko", b"")
        return b""


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    return _machine.current()


@pytest.fixture
def apt(tmp_path, monkeypatch):
    fake = FakeApt()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(_programs, "call", fake.call)
    monkeypatch.setattr(_programs, "require", lambda name: __file__)
    return fake


@pytest.mark.parametrize(
    ("lists", "packages"),
    [
        (DEBIAN_12, ["linux-image-6.12.43+deb12-amd64"]),
        (DEBIAN_13, ["linux-image-6.12.48+deb13-amd64"]),
        (
            UBUNTU_24,
            [f"linux-{part}-6.8.0-45-generic" for part in ("image", "modules", "modules-extra")],
        ),
    ],
)
def test_each_distribution_gets_its_packages(apt, machine, lists, packages):
    apt.lists = lists
    assert _kernel.choose(machine).packages == packages


def test_runs_that_start_together_build_once(apt, machine):
    with ThreadPoolExecutor(4) as pool:
        images = list(pool.map(_image.ensure, [machine] * 4))
    assert apt.downloads == 1
    assert [image.kernel.read_bytes() for image in images] == [b"kernel"] * 4


def test_a_changed_init_script_rebuilds(apt, machine, monkeypatch):
    _image.ensure(machine)
    monkeypatch.setattr(_scripts, "INIT", "a new script")
    assert b"a new script" in _image.ensure(machine).ram_disk.read_bytes()


def test_a_failed_build_leaves_nothing(apt, machine):
    apt.offline = True
    with pytest.raises(SoftRoceError, match="apt-get update"):
        _image.ensure(machine)
    assert [path.name for path in _image.locate(machine).folder.parent.iterdir()] == ["lock"]


def test_modules_come_after_what_they_depend_on(tmp_path):
    write(tmp_path / "a/top.ko.xz", lzma.compress(b"\0depends=mid-dle,inside\0"))
    write(tmp_path / "b/mid-dle.ko", b"\0depends=\0")
    write(tmp_path / "modules.builtin", b"kernel/drivers/inside.ko\n")
    modules = _modules.collect(tmp_path, ["top", "inside"], ["absent"])
    assert list(modules.items()) == [
        ("mid_dle", b"\0depends=\0"),
        ("top", b"\0depends=mid-dle,inside\0"),
    ]


@pytest.mark.skipif(shutil.which("zstd") is None, reason="needs zstd")
def test_zstd_modules_are_decompressed(tmp_path):
    write(tmp_path / "veth.ko", b"module")
    _programs.call("zstd", "--rm", tmp_path / "veth.ko")
    assert _modules.collect(tmp_path, ["veth"], []) == {"veth": b"module"}


def test_a_missing_module_is_named(tmp_path):
    with pytest.raises(SoftRoceError, match="no rdma_rxe module"):
        _modules.collect(tmp_path, ["rdma_rxe"], [])
