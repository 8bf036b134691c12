"""Runs the benchmark's own command again, with --inside, where there is an RDMA device."""

import compileall
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import rdma_transport as rt
from harness import command


def run_inside(
    target: Path, report: str, options: Sequence[str] = (), files: Sequence[Path] = ()
) -> None:
    """That run finds `files` in $SOFTROCE_OUT, and leaves its `report` there."""
    command.prepare_output(target)
    # A guest cannot write bytecode, and compiles slowly.
    for folder in (Path(rt.__file__).parent, Path(__file__).parents[1]):
        compileall.compile_dir(folder, quiet=1)
    with tempfile.TemporaryDirectory() as out:
        for file in files:
            shutil.copy(file, out)
        again = [sys.executable, str(Path(sys.argv[0]).resolve()), *sys.argv[1:], "--inside"]
        softroce = [sys.executable, "-m", "rdma_transport.softroce", *options, "--out", out, "--"]
        if status := subprocess.run([*softroce, *again]).returncode:
            sys.exit(status)
        shutil.copy(Path(out, report), target)
    print(f"\nWrote {target}")
