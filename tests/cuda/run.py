"""Runs this folder's suite on a GPU, or else on the double: run.py tests/cuda [options].

It needs a process of its own, since a process has one libcuda. REQUIRE_GPU=1 forbids the double.
"""

import ctypes
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILT = ROOT / "build" / "cuda-double"


def header_folder():
    """A toolkit's, or else that of the package nvidia-cuda-runtime."""
    homes = [
        os.environ.get("CUDA_HOME", "/usr/local/cuda"),
        *sorted(Path("/usr/local").glob("cuda-*")),
    ]
    homes += [Path(nvcc).resolve().parents[1] for nvcc in [shutil.which("nvcc")] if nvcc]
    homes += sorted(Path(sysconfig.get_path("purelib")).glob("nvidia/cu*"))
    for home in homes:
        if Path(home, "include/cuda.h").exists():
            return Path(home, "include")
    sys.exit("cuda.h is missing; run 'pip install nvidia-cuda-runtime'")


def has_gpu():
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def build(source, name):
    target = BUILT / name
    newest = max((HERE / it).stat().st_mtime for it in (source, "double.h"))
    if not target.exists() or target.stat().st_mtime < newest:
        BUILT.mkdir(parents=True, exist_ok=True)
        flags = ["-O1", "-shared", "-fPIC", "-D_GNU_SOURCE", "-Wall", "-Werror"]
        flags += [f"-I{header_folder()}", f"-Wl,-soname,{name}", "-ldl", "-pthread"]
        subprocess.run(["gcc", HERE / source, "-o", target, *flags], check=True)
    return target


def prepend(name, path):
    os.environ[name] = os.pathsep.join(filter(None, [str(path), os.environ.get(name)]))


def main():
    os.environ["CUDA_SUITE"] = "gpu" if has_gpu() else "double"
    if os.environ["CUDA_SUITE"] == "double":
        if os.environ.get("REQUIRE_GPU"):
            sys.exit("there is no GPU here")
        print("No GPU: the suite runs against the test double of libcuda.", flush=True)
        prepend("LD_LIBRARY_PATH", build("double.c", "libcuda.so.1").parent)
        prepend("LD_PRELOAD", build("card.c", "card.so"))
        prepend("PYTHONPATH", HERE / "stand_ins")
    os.execv(sys.executable, [sys.executable, "-m", "pytest", *sys.argv[1:]])


if __name__ == "__main__":
    main()
