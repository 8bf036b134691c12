"""docs/settings.md agrees with the table in the code."""

import re
from pathlib import Path

import pytest

import rdma_transport as rt
from rdma_transport._settings import FIELDS, read_settings

PAGE = Path(__file__).parents[2] / "docs" / "settings.md"


@pytest.fixture
def rows():
    lines = [line for line in PAGE.read_text().splitlines() if line.startswith("| `")]
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return {name.strip("`"): rest for name, *rest in cells}


def test_it_lists_every_setting_with_its_default(rows):
    assert list(rows) == list(FIELDS)
    for name, (default, *_) in rows.items():
        text = default.strip("`")
        written = None if text == "none" else getattr(read_settings({name: text}, {}), name)
        assert written == FIELDS[name].default, name


def test_it_lists_tensorflows_variables(rows):
    for name, field in FIELDS.items():
        listed = re.findall(r"`(RDMA_\w+)`", " ".join(rows[name]))
        assert tuple(listed) == field.metadata["also"]


def test_its_ranges_are_those_that_are_enforced(rows):
    ranges = {
        name: (int(found[1]), int(found[2]))
        for name, cells in rows.items()
        for cell in cells
        if (found := re.fullmatch(r"(\d+) to (\d+)", cell))
    }
    assert ranges
    for name, (low, high) in ranges.items():
        for inside, outside in [(low, low - 1), (high, high + 1)]:
            assert getattr(read_settings({name: inside}, {}), name) == inside
            with pytest.raises(rt.ConfigError):
                read_settings({name: outside}, {})
