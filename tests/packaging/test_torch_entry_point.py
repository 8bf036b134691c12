"""`import torch` loads our entry point in every program, also in those that do not use us."""

import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.framework]

USE_THE_BACKEND = """
import torch.distributed as dist
try:
    dist.init_process_group("rdma", store=dist.HashStore(), rank=0, world_size=1)
    print(dist.get_backend())
except ImportError as error:
    print(error)
"""
IMPORT_TORCH = "import sys, torch; assert 'rdma_transport' not in sys.modules"


def run(program, folder):
    return subprocess.check_output([sys.executable, "-c", program], cwd=folder, text=True).strip()


def test_importing_torch_registers_the_backend_without_importing_the_package(tmp_path):
    assert run(IMPORT_TORCH + USE_THE_BACKEND, tmp_path) == "rdma"


def test_a_package_that_cannot_be_imported_fails_only_the_backend(tmp_path):
    (tmp_path / "rdma_transport").mkdir()
    (tmp_path / "rdma_transport" / "__init__.py").write_text("raise ImportError('no core')")
    assert run(IMPORT_TORCH + USE_THE_BACKEND, tmp_path) == "no core"


def test_without_autoloading_importing_our_module_registers_the_backend(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    assert run("import rdma_transport.torch" + USE_THE_BACKEND, tmp_path) == "rdma"


def test_a_torch_that_refuses_the_backend_can_still_be_imported(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "distributed.py").write_text("")
    (tmp_path / "torch" / "__init__.py").write_text(
        "from importlib.metadata import entry_points\n"
        "entry_points(group='torch.backends')['rdma'].load()()"
    )
    assert run("import torch; print('imported')", tmp_path) == "imported"
