"""Runs a command with the strict wrapper of strict_efa/ in place of libfabric.

    python tests/ofi/as_on_efa.py COMMAND...

It fails if the command does, or if any of its processes broke one of EFA's rules.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
CORE = HERE.parents[1] / "csrc"

_PRINT_REAL_LIBRARY = """
import ctypes
ctypes.CDLL("libfabric.so.1")
print(next(line.split()[-1] for line in open("/proc/self/maps") if "/libfabric.so" in line))
"""


def build_wrapper(folder):
    """Returns the variables under which a process finds it."""
    real = subprocess.check_output([sys.executable, "-c", _PRINT_REAL_LIBRARY], text=True).strip()
    flags = ["-std=c11", "-D_GNU_SOURCE", "-O1", "-g", "-Wall", "-Wextra", "-Werror", "-shared"]
    flags += ["-fPIC", "-fvisibility=hidden", f"-I{CORE}", f"-I{CORE / 'include'}"]
    sources = [f'-DREAL_LIBRARY="{real}"', *sorted(HERE.glob("strict_efa/*.c"))]
    sources.append(CORE / "transport/ofi/callers.c")
    subprocess.run(["gcc", *flags, *sources, "-o", folder / "libfabric.so.1"], check=True)
    paths = filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
    # The real provider under the wrapper leaks a little for each endpoint in 1.17.
    (folder / "leaks").write_text(f"leak:{Path(real).name}\n")
    return {
        "LD_LIBRARY_PATH": ":".join(paths),
        "LSAN_OPTIONS": f"suppressions={folder / 'leaks'}",
        "RDMA_TRANSPORT_OFI_PROVIDER": "efa",
    }


def main(command):
    if not command or command[0].startswith("-"):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report")
        report.touch()
        variables = {**build_wrapper(Path(folder)), "STRICT_EFA_REPORT": str(report)}
        status = subprocess.run(command, env=os.environ | variables).returncode
        # A test that kills processes would not notice one that the wrapper has aborted.
        violations = sorted(set(report.read_text().splitlines()))
    for violation in violations:
        print(f"strict EFA: {violation}", file=sys.stderr)
    return status or int(bool(violations))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
