"""Builds C test programs with the core under sanitizers. Each source is compiled once for each.

With C_TARGET=aarch64 they are cross-compiled, and run under qemu-user with UBSan alone. C_EFFORT
scales the numbers of seeds.
"""

import functools
import math
import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CORE = ROOT / "csrc"
FLAGS = [
    *(
        "-std=c11",
        "-D_GNU_SOURCE",
        "-O1",
        "-fopenmp-simd",
        "-g",
        "-pthread",
        "-Wall",
        "-Wextra",
        "-Werror",
    ),
    *(f"-I{folder}" for folder in (CORE, CORE / "include", ROOT / "tests")),
]
TARGET = os.environ.get("C_TARGET")
EMULATOR = [f"qemu-{TARGET}", "-L", f"/usr/{TARGET}-linux-gnu"] if TARGET else []
_GCC = f"{TARGET}-linux-gnu-gcc" if TARGET else "gcc"
# Under qemu-user ASan takes seconds to start. LSan's allocator has the count that the tests read.
_ADDRESS = [f"-fsanitize={'leak' if TARGET else 'address'},undefined", "-fno-sanitize-recover=all"]
COMPILERS = {
    "address": [_GCC, *_ADDRESS],
    # With the sizes at which a payload changes path 256 times smaller.
    "scaled": [_GCC, *_ADDRESS, "-DRT_SCALE=256"],
    # The fences that TSan cannot follow order shared memory, which it cannot follow either.
    # Nor does it see a memcpy or memset that GCC has expanded in line.
    "thread": [_GCC, "-fsanitize=thread", "-Wno-tsan", "-fno-builtin"],
    # For libfabric's verbs provider, whose memory monitor patches the allocator.
    "none": [_GCC],
    # As setup.py builds the reductions.
    "optimized": [_GCC, "-O3", "-fno-trapping-math", "-ffp-contract=off"],
    "libfuzzer": ["clang", *_ADDRESS, "-fsanitize=fuzzer"],
}
OPTIONS = {
    "ASAN_OPTIONS": "abort_on_error=1:detect_leaks=1",
    # The search for leaks needs ptrace, which qemu-user lacks.
    **({"LSAN_OPTIONS": "detect_leaks=0"} if TARGET else {}),
    "UBSAN_OPTIONS": "abort_on_error=1:print_stacktrace=1",
    "TSAN_OPTIONS": "halt_on_error=1:second_deadlock_stack=1",
}


def core_sources(*libraries):
    """All of the core, as it is built with only these of "verbs" and "ofi"."""

    def is_built(path):
        optional = path.with_name("absent.c").exists()
        return not optional or (path.name == "absent.c") != (path.parent.name in libraries)

    return [path for path in sorted(CORE.rglob("*.c")) if is_built(path)]


def transport_sources(*libraries):
    """Those of them up to the transports, which use nothing above."""
    layers = ("base", "memory", "transport")
    return [path for path in core_sources(*libraries) if path.relative_to(CORE).parts[0] in layers]


def seeds(count):
    return math.ceil(count * float(os.environ.get("C_EFFORT", 1)))


def cases_in(source, macro):
    """The first arguments of a macro that lists a C file's cases."""
    names = re.findall(rf"^\s+{macro}\(\s*(\w+)", source.read_text(), re.MULTILINE)
    assert names
    return names


@functools.cache
def _fixed_addresses():
    # GCC's sanitizers before version 14 fail at random where vm.mmap_rnd_bits is 32.
    allowed = subprocess.run("setarch -R true", shell=True, capture_output=True).returncode == 0
    return ["setarch", "-R"] if allowed else []


def _attempt(command):
    # A sanitized Python's runtime would clash with the program's own.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    return subprocess.run(
        list(map(str, command)),
        env={**environment, **OPTIONS},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        timeout=600,
    )


def _output(result):
    if result.returncode != 0:
        words = " ".join(result.args)
        pytest.fail(f"{words} gave {result.returncode}:\n{result.stdout}", pytrace=False)
    return result.stdout


def attempt(program, *arguments):
    return _attempt([*_fixed_addresses(), *EMULATOR, program, *arguments])


def run(program, *arguments):
    """Returns the output, or fails the test with it."""
    return _output(attempt(program, *arguments))


def _compile(sanitizer, *arguments):
    compiler, *options = COMPILERS[sanitizer]
    _output(_attempt([compiler, *FLAGS, *options, *arguments]))


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="rdma_transport-c-")


@functools.cache
def _compiled(sanitizer, source):
    name = "-".join(source.relative_to(ROOT).with_suffix(".o").parts)
    target = Path(_folder().name, f"{sanitizer}-{name}")
    _compile(sanitizer, "-c", source, "-o", target)
    return target


@functools.cache
def build(name, sanitizer, *sources, wrap=()):
    """Returns the program. Calls to each function in `wrap` go to its __wrap_ namesake."""
    if TARGET and sanitizer == "thread":
        pytest.skip("TSan is not used under qemu-user")
    program = Path(_folder().name, f"{name}-{sanitizer}")
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 8)) as pool:
        objects = list(pool.map(functools.partial(_compiled, sanitizer), sources))
    wraps = [f"-Wl,--wrap={function}" for function in wrap]
    _compile(sanitizer, *wraps, *objects, "-lm", "-ldl", "-o", program)
    return program


def suite_sources(*libraries):
    """Of the suite that every transport must pass."""
    stems = ("suite", "rig", "mock", "frames", "streams", "puts", "gets", "arming", "lifetime")
    return [*(ROOT / f"tests/transport/{stem}.c" for stem in stems), *transport_sources(*libraries)]


def transport_suite(sanitizer, *libraries):
    return build("-".join(["transport_suite", *libraries]), sanitizer, *suite_sources(*libraries))


def build_with_world(name, sanitizer, *sources):
    """With the members and pretended links of tests/protocol/world.h."""
    world = ("heap", "ops", "links", "oracle", "paths", "report", "tensors", "world")
    return build(
        name,
        sanitizer,
        *sources,
        *(ROOT / "tests" / "protocol" / f"{stem}.c" for stem in world),
        *core_sources(),
        wrap=("malloc", "calloc", "realloc"),
    )
