"""Runs each case of lanes.c, and the transport suite on EFA cards that differ from the usual."""

import ofi_programs
import pytest

from support import libfabric
from support.c_programs import run, transport_suite

pytestmark = [pytest.mark.ofi, pytest.mark.slow]

EFA = ("efa", "efa_0-rdm", "")


@pytest.mark.parametrize("case", ofi_programs.lane_cases("tcp"))
def test_on_the_provider(case):
    run(ofi_programs.lanes("address"), case, *libfabric.route())


@pytest.mark.parametrize("case", ofi_programs.lane_cases("efa"))
def test_as_on_efa(as_efa, case):
    run(ofi_programs.lanes("address"), case, *EFA)


@pytest.mark.parametrize(
    ("trait", "case"),
    [
        ("no-write", "capabilities_are_consistent"),
        ("no-write", "streams_arrive_whole"),
        ("no-write", "puts_land_and_are_done_once"),
        ("old-kernel", "a_forked_child_lets_go_without_harm"),
    ],
)
def test_the_suite_on_another_host(as_efa, monkeypatch, trait, case):
    monkeypatch.setenv("STRICT_EFA", trait)
    run(transport_suite("address", "ofi"), case, "ofi", *EFA)
