"""Runs this folder's suite on a GPU, or else on the double: run.py tests/cuda [options].

It needs a process of its own, since a process has one libcuda.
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


def why_no_gpu():
    try:
        code = ctypes.CDLL("libcuda.so.1").cuInit(0)
    except OSError as error:
        return f"the CUDA driver cannot be loaded ({error})"
    return f"the CUDA driver does not start (cuInit gave {code})" if code else None


def has_verbs_header():
    command = ["gcc", "-E", "-include", "infiniband/verbs.h", "-x", "c", os.devnull]
    return subprocess.run(command, capture_output=True).returncode == 0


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


def use_gpu():
    os.environ["CUDA_SUITE"] = "gpu"
    # JAX would take three quarters of the GPU's memory, which the tests' processes share.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def use_double():
    print("The suite runs against the test double of libcuda, and not on a GPU.", flush=True)
    os.environ["CUDA_SUITE"] = "double"
    prepend("LD_LIBRARY_PATH", build("double.c", "libcuda.so.1").parent)
    prepend("PYTHONPATH", HERE / "stand_ins")
    if has_verbs_header():
        prepend("LD_PRELOAD", build("card.c", "card.so"))


def main():
    if why_no_gpu():
        use_double()
    else:
        use_gpu()
    os.execv(sys.executable, [sys.executable, "-m", "pytest", *sys.argv[1:]])


if __name__ == "__main__":
    main()
