"""The rendezvous state machine by itself, driven from C under ASan and UBSan."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
CORE = HERE.parents[1] / "csrc"
PROGRAMS = ("simulate", "scenario")
SCENARIO_FILES = ("races", "offences")
COMPILER = [
    *("gcc", "-std=c11", "-D_GNU_SOURCE", f"-I{CORE}", f"-I{CORE / 'include'}", "-O1", "-g"),
    *("-Wall", "-Wextra", "-Werror", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
]


def run(*command):
    # The programs bring their own sanitizers and settings; a sanitized Python's would clash.
    foreign = ("LD_PRELOAD", "ASAN_OPTIONS", "UBSAN_OPTIONS")
    environment = {name: value for name, value in os.environ.items() if name not in foreign}
    result = subprocess.run(
        [str(word) for word in command],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        timeout=600,
        check=False,
    )
    if result.returncode != 0:
        pytest.fail(f"{command[0]} gave {result.returncode}:\n{result.stdout}", pytrace=False)
    return result.stdout


def scenarios(stem):
    names = re.findall(r"SCENARIO\(\s*(\w+),", (HERE / f"{stem}.c").read_text())
    assert names
    return names


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state_machine")
    sources = [
        *HERE.glob("*.c"),
        *CORE.glob("protocol/*.c"),
        *(CORE / name for name in ("memory/layout.c", "util/error.c", "util/table.c")),
    ]

    def compile_one(source):
        target = folder / f"{source.stem}.o"
        run(*COMPILER, "-c", source, "-o", target)
        return source.stem, target

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        objects = dict(pool.map(compile_one, sources))
    mains = {name: objects.pop(name) for name in PROGRAMS}
    cases = [objects.pop(name) for name in SCENARIO_FILES]
    run(*COMPILER, mains["simulate"], *objects.values(), "-o", folder / "simulate")
    run(*COMPILER, mains["scenario"], *cases, *objects.values(), "-o", folder / "scenario")
    return folder


@pytest.mark.parametrize("name", scenarios("races"))
def test_race(programs, name):
    run(programs / "scenario", name)


@pytest.mark.parametrize("name", scenarios("offences"))
def test_faulty_peer(programs, name):
    run(programs / "scenario", name)


def test_random_schedules_keep_the_guarantees(programs):
    run(programs / "simulate", 10_000)


@pytest.mark.slow
def test_many_random_schedules_keep_the_guarantees(programs):
    run(programs / "simulate", 100_000, 10_000)


def test_a_seed_gives_the_same_trace_each_time(programs):
    trace = run(programs / "simulate", "--seed", 7)
    assert " ends " in trace
    assert run(programs / "simulate", "--seed", 7) == trace
