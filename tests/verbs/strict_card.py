"""Builds the strict wrapper around libibverbs (strict_card.c), and reads its report."""

import collections
import os
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
CORE = HERE.parents[1] / "csrc"


def without_wrapper():
    ours = ("LD_PRELOAD", "STRICT_CARD_REPORT")
    return {name: value for name, value in os.environ.items() if name not in ours}


def _compile(target, *arguments):
    flags = ["-std=c11", "-D_GNU_SOURCE", f"-I{CORE}", f"-I{CORE / 'include'}"]
    subprocess.run(["gcc", *flags, "-o", target, *arguments], check=True, env=without_wrapper())
    return target


def build_wrapper(folder):
    return _compile(folder / "strict_card.so", "-shared", "-fPIC", HERE / "strict_card.c")


def build_counter(folder):
    return _compile(folder / "counting.so", "-shared", "-fPIC", HERE / "counting.c")


def build_offender(folder):
    """With the core's own loader, so that it meets the wrapper as the core does."""
    loader = [CORE / "transport/verbs/library.c", CORE / "base/error.c"]
    return _compile(folder / "offender", HERE / "offender.c", *loader)


def variables(wrapper, report):
    report.touch()
    return {"LD_PRELOAD": str(wrapper), "STRICT_CARD_REPORT": str(report)}


def read(report, kind):
    """Counts the lines of a kind: "violation", "connected", "route", "reset" or "sending"."""
    lines = (line.partition(": ") for line in report.read_text().splitlines())
    return collections.Counter(text for start, _, text in lines if start == kind)
