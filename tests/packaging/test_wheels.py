"""What `make wheels` relies on, as far as that can be checked without building them."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import rdma_transport

CHECKOUT = Path(__file__).resolve().parents[2]
# Older headers give other symbols for the same source.
RENAMED = re.compile(r"[fl]?stat(at)?(64)?|__isoc23_\w+")


def glibc_symbols(library):
    """Pairs of a name and a version."""
    table = subprocess.check_output(["objdump", "-T", library], text=True)
    return [
        (name, int(minor)) for minor, name in re.findall(r"GLIBC_2\.(\d+)\S*\s+(\w+)$", table, re.M)
    ]


def test_the_extensions_call_nothing_that_glibc_2_28_lacks():
    """glibc keeps every version of a symbol, so its oldest says when it came."""
    glibc = set(re.findall(r"/\S+/lib[cm]\.so\.6", Path("/proc/self/maps").read_text()))
    old = {name for library in glibc for name, minor in glibc_symbols(library) if minor <= 28}
    extensions = Path(rdma_transport.__file__).parent.rglob("*.cpython-*.so")
    new = {name for it in extensions for name, minor in glibc_symbols(it) if minor > 28}
    assert "pthread_cond_wait" in old
    assert [name for name in new - old if not RENAMED.fullmatch(name)] == []


@pytest.mark.parametrize(
    ("command", "words"), [("build", "need micromamba"), ("install", "Run: make wheels")]
)
def test_the_script_says_what_it_lacks(tmp_path, command, words):
    (tmp_path / "bin").mkdir()
    for tool in ("bash", "dirname", "uname"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    script = shutil.copy(CHECKOUT / "scripts" / "wheels", tmp_path / "bin")
    outcome = subprocess.run(
        [script, command, "3.11"], env={"PATH": tmp_path / "bin"}, capture_output=True, text=True
    )
    assert outcome.returncode == 1
    assert words in outcome.stderr
