"""Checks pyproject.toml's import-linter contracts.

import-linter reads only .py files, and would take an import of `_core` for one of the public
package. So it is given a copy of the package, with a .py file for each extension module.

Usage: check_python_layers.py [PACKAGE]
"""

import re
import shutil
import sys
import tempfile
from pathlib import Path

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output
from importlinter.application import contract_utils
from importlinter.cli import lint_imports

CHECKOUT = Path(__file__).resolve().parents[1]

_IMPORT = re.compile(r"^ *(from rdma_transport\S* import (?:\([^)]*\)|.*)|import rdma_.*)", re.M)


class PublicNames(Contract):
    """Each of `source_modules` imports no private module but its own."""

    source_modules = fields.ListField(subfield=fields.StringField())
    ignore_imports = fields.SetField(subfield=fields.ImportExpressionField(), required=False)

    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        contract_utils.remove_ignored_imports(
            graph, self.ignore_imports, contract_utils.AlertLevel.ERROR
        )
        faults = []
        for package in self.source_modules:
            own = {package, *graph.find_descendants(package)}
            faults += [
                f"{importer} -> {imported}"
                for importer in sorted(own)
                for imported in sorted(graph.find_modules_directly_imported_by(importer) - own)
                if "._" in imported
            ]
        return ContractCheck(kept=not faults, metadata={"faults": faults})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for fault in check.metadata["faults"]:
            output.print_error(f"{fault}, which is private")


def copy_with_extensions(package: Path, copy: Path) -> None:
    """Each extension module has a stub. Its stand-in has the imports of its Cython source."""
    shutil.copytree(package, copy, ignore=shutil.ignore_patterns("*.so", "__pycache__", "*.h"))
    for stub in copy.rglob("*.pyi"):
        cython = stub.with_suffix(".pyx")
        source = cython.read_text() if cython.exists() else ""
        for name in re.findall(r'^include "(.+)"', source, re.M):
            source += (stub.parent / name).read_text()
        stub.with_suffix(".py").write_text("\n".join(_IMPORT.findall(source)))


def main(package: Path) -> int:
    with tempfile.TemporaryDirectory() as folder:
        copy_with_extensions(package, Path(folder, "rdma_transport"))
        sys.path.insert(0, folder)
        return lint_imports(config_filename=str(CHECKOUT / "pyproject.toml"), no_cache=True)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]) if len(sys.argv) > 1 else CHECKOUT / "src/rdma_transport"))
