"""docs/api.md is complete, and its examples run."""

import re
from pathlib import Path

import rdma_transport as rt

PAGE = Path(__file__).parents[2] / "docs" / "api.md"


def test_it_names_everything_public():
    assert set(rt.__all__) <= set(re.findall(r"\brt\.(\w+)", PAGE.read_text()))


def test_its_examples_run_in_order():
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    names = {}
    try:
        for example in examples:
            exec(example, names)
    finally:
        rt.shutdown()
    assert names["weights"].all()
    assert names["out"].all()
