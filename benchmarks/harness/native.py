"""Compiles the C files of this folder."""

import functools
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from rdma_transport.bench._errors import BenchError


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="rdma-benchmarks-")


@functools.cache
def compile_library(name: str) -> Path:
    """The shared library lasts as long as this process."""
    library = Path(_scratch().name, f"{name}.so")
    source = Path(__file__).with_name(f"{name}.c")
    compiler = shlex.split(os.environ.get("CC", "cc"))
    flags = ["-O2", "-shared", "-fPIC", "-pthread", "-D_GNU_SOURCE", "-Wall", "-Wextra"]
    if subprocess.run([*compiler, *flags, str(source), "-o", str(library), "-ldl"]).returncode:
        raise BenchError(f"{source} could not be compiled")
    return library
