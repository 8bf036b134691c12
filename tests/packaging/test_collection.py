import collections
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import sys, pytest
assert pytest.main(["--collect-only", "-qq", "-p", "no:cacheprovider"]) == 0
print("imported:", sorted({"torch", "tensorflow", "jax", "grpc", "sklearn"} & set(sys.modules)))
"""


@pytest.mark.slow
def test_collecting_the_tests_imports_no_framework():
    """`make test-fast` installs none, and TensorFlow kills a guest that has no AVX."""
    checkout = Path(__file__).parents[2]
    said = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=checkout, text=True)
    assert said.splitlines()[-1] == "imported: []"


def test_no_two_modules_of_the_tests_share_a_name():
    """Their folders are all on one path, in an order that differs in other processes."""
    tests = Path(__file__).parents[1]
    modules = [it for it in tests.glob("*/*.py") if not (it.parent / "__init__.py").exists()]
    counts = collections.Counter(it.name for it in modules)
    assert [name for name, count in counts.items() if count > 1] == ["conftest.py"]
