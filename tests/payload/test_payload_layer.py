"""The payload layer and the protocol on mock lanes, driven from C under ASan and UBSan."""

from pathlib import Path

import pytest

from support.c_programs import CORE, build, cases_in, run, seeds

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

HERE = Path(__file__).resolve().parent
WORLD = (
    "world",
    "links",
    "lanes",
    "callers",
    "tensors",
    "memory",
    "tasks",
    "gpu",
    "oracle",
    "bonds",
)
# memory.c stands in for the pool and the heap.
BENEATH = (
    *("base/error", "base/table", "transport/poller", "transport/transport"),
    *("memory/copy", "memory/description", "memory/domain", "memory/layout", "memory/region"),
    "memory/structure",
)


def program(name):
    return build(
        f"payload-{name}",
        "scaled",
        *(HERE / f"{stem}.c" for stem in (name, *WORLD)),
        *(CORE / f"{stem}.c" for stem in BENEATH),
        *sorted(CORE.glob("transport/bond/*.c")),
        *sorted(CORE.glob("protocol/*.c")),
        *sorted(CORE.glob("payload/*.c")),
        wrap=("malloc", "calloc", "realloc", "clock_gettime"),
    )


@pytest.mark.parametrize("name", cases_in(HERE / "scenarios.c", "SCENARIO"))
def test_scenario(name):
    run(program("scenarios"), name)


@pytest.mark.parametrize("name", cases_in(HERE / "failover.c", "SCENARIO"))
def test_with_two_cards(name):
    run(program("failover"), name)


def test_random_schedules_keep_the_guarantees():
    run(program("simulate"), seeds(8_000))


def test_a_seed_gives_the_same_trace_each_time():
    trace = run(program("simulate"), "--seed", 7)
    assert " ends " in trace
    assert run(program("simulate"), "--seed", 7) == trace
