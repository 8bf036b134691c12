"""The rendezvous state machine by itself, driven from C under ASan and UBSan."""

from pathlib import Path

import pytest

from support.c_programs import build_with_world, cases_in, run, seeds

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

HERE = Path(__file__).resolve().parent
STEMS = ("races", "relinking", "restoring", "backlog", "bounds", "definitions", "protocol_errors")
CASES = [HERE / f"{stem}.c" for stem in STEMS]
RACES, RELINKING, RESTORING, BACKLOG, BOUNDS, DEFINITIONS, PROTOCOL_ERRORS = (
    cases_in(source, "SCENARIO") for source in CASES
)


@pytest.fixture
def scenario():
    return build_with_world("scenario", "address", HERE / "scenario.c", *CASES)


@pytest.fixture
def simulate():
    return build_with_world("simulate", "address", HERE / "simulate.c")


@pytest.mark.parametrize("name", RACES)
def test_race(scenario, name):
    run(scenario, name)


@pytest.mark.parametrize("name", RELINKING)
def test_linking_again(scenario, name):
    run(scenario, name)


@pytest.mark.parametrize("name", RESTORING)
def test_restoring(scenario, name):
    run(scenario, name)


@pytest.mark.parametrize("name", BACKLOG)
def test_backlog(scenario, name):
    run(scenario, name)


@pytest.mark.parametrize("name", BOUNDS)
def test_bounds(scenario, name):
    run(scenario, name)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_short_headers(scenario, name):
    run(scenario, name)


@pytest.mark.parametrize("name", PROTOCOL_ERRORS)
def test_faulty_peer(scenario, name):
    run(scenario, name)


def test_random_schedules_keep_the_guarantees(simulate):
    run(simulate, seeds(100_000))


def test_a_seed_gives_the_same_trace_each_time(simulate):
    trace = run(simulate, "--seed", 7)
    assert " ends " in trace
    assert run(simulate, "--seed", 7) == trace
