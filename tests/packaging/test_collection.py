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
