"""The pool and the index of regions, in C, with a mock device and a mock cgroup."""

from pathlib import Path

import pytest

from support.c_programs import CORE, build, cases_in, run

pytestmark = pytest.mark.slow

SOURCE = Path(__file__).with_name("regions.c")


@pytest.mark.parametrize("case", cases_in(SOURCE, "CASE"))
def test_regions(case):
    memory = [CORE / "memory" / f"{stem}.c" for stem in ("arena", "heap", "pool", "region")]
    run(build("regions", "address", SOURCE, *memory, CORE / "base" / "table.c"), case)
