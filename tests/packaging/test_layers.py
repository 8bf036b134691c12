"""The layering checks of `make lint` pass on this tree, and fail on one with a planted fault."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


def check(script, folder, tmp_path, file, text):
    """Returns what the script complains of, once `text` has been added to a copy of `file`."""
    copy = tmp_path / "copy"
    shutil.copytree(CHECKOUT / folder, copy, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    (copy / file).parent.mkdir(exist_ok=True)
    with (copy / file).open("a") as source:
        source.write(f"{text}\n")
    command = [sys.executable, CHECKOUT / "scripts" / script, copy]
    done = subprocess.run(command, capture_output=True, text=True)
    return " ".join((done.stdout + done.stderr).split()) if done.returncode else None


@pytest.mark.parametrize(
    ("file", "text", "complaint"),
    [
        ("worker/wait.c", '#include "base/list.h"', None),
        ("base/list.h", '/*\n#include "worker/engine.h"\n*/', None),
        ("include/rdma_transport.h", "/* On verbs, shm\n * and CUDA. */", None),
        ("base/list.h", '#include "memory/region.h"', "base includes memory/region.h"),
        ("payload/path.c", "# include <worker/engine.h>", "payload includes worker/engine.h"),
        ("transport/shm/shm.c", '#include "../../protocol/wire.h"', "transport includes ../"),
        ("include/rdma_transport.h", '#include "base/list.h"', "include includes base/list.h"),
        ("extra/new.c", "", "extra is not one of the layers"),
        ("include/rdma_transport.h", "void rt_shm_open(void);", "rt_shm_open names"),
        ("include/rdma_transport.h", "enum { RT_CUDA };", "RT_CUDA names"),
        ("include/rdma_transport.h", '#include "rdma_transport_verbs.h"', "_verbs names"),
    ],
)
def test_c_layers(tmp_path, file, text, complaint):
    said = check("check_c_layers.py", "csrc", tmp_path, file, text)
    assert said is None if complaint is None else complaint in said


@pytest.mark.parametrize(
    ("file", "text", "complaint"),
    [
        ("ps/_server.py", "from rdma_transport import Endpoint, interop", None),
        ("_keys.py", "from rdma_transport import _endpoint", "_keys is not allowed to import"),
        ("_keys.py", "from rdma_transport import Endpoint", "_keys is not allowed to import"),
        ("_binding/scope.pxi", "from rdma_transport import _default", "_core is not allowed"),
        ("_new.py", "", "are not listed as layers: - rdma_transport._new"),
        ("ps/_server.py", "from rdma_transport import _core", "rdma_transport._core, which is"),
        ("ps/_server.py", "from rdma_transport._core import Engine", "._core, which is private"),
        ("tensorflow/_ops.py", "from rdma_transport import _exit", "._exit, which is private"),
        ("ps/_worker.py", "from .._cluster import keys", ".keys, which is private"),
        ("torch/__init__.py", "import rdma_transport.ps._share", "._share, which is"),
    ],
)
def test_python_layers(tmp_path, file, text, complaint):
    said = check("check_python_layers.py", "src/rdma_transport", tmp_path, file, text)
    assert said is None if complaint is None else complaint in said
