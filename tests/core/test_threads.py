"""The whole core under many threads, through its public header, with TSan and with ASan.

THREADED_ROUNDS and THREADED_SEED make for longer and different runs.
"""

import os
from pathlib import Path

import pytest

from support.c_programs import TARGET, attempt, build, cases_in, core_sources, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

HERE = Path(__file__).resolve().parent
ROUNDS = os.environ.get("THREADED_ROUNDS", "2")
SEED = os.environ.get("THREADED_SEED", "1")


def threaded(sanitizer):
    own = [HERE / f"{stem}.c" for stem in ("cluster", "fetches", "lanes", "request", "threaded")]
    sources = [*own, *core_sources()]
    return build("threaded", sanitizer, *sources, wrap=("sched_getaffinity", "rt_shards_draft"))


@pytest.mark.parametrize("case", cases_in(HERE / "threaded.c", "CASE"))
@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("sanitizer", ["thread", "address"])
def test_threads(sanitizer, transport, case):
    run(threaded(sanitizer), case, transport, ROUNDS, SEED)


@pytest.mark.skipif(bool(TARGET), reason="only UBSan is used under qemu-user")
@pytest.mark.parametrize(
    ("sanitizer", "fault", "report"),
    [
        ("thread", "out_is_written_while_it_is_lent", "ThreadSanitizer: data race"),
        ("address", "out_is_freed_while_it_is_lent", "AddressSanitizer: heap-use-after-free"),
        ("address", "a_transfer_is_never_released", "LeakSanitizer: detected memory leaks"),
    ],
)
def test_the_sanitizers_catch_a_planted_fault(sanitizer, fault, report):
    result = attempt(threaded(sanitizer), fault, "shm", 10)
    assert result.returncode != 0
    assert report in result.stdout
    assert "csrc/" in result.stdout
