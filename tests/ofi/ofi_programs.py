"""Builds the C programs that use ofi lanes."""

from pathlib import Path

from support.c_programs import CORE, ROOT, build, cases_in, transport_sources

HERE = Path(__file__).resolve().parent
SUITE = ROOT / "tests" / "transport"


def lane_cases(provider):
    """Those for any provider, and those whose name begins with this one."""
    cases = cases_in(HERE / "lanes.c", "CASE")
    return [case for case in cases if case.split("_")[0] not in {"efa", "verbs"} - {provider}]


def lanes(sanitizer):
    rig = [SUITE / f"{stem}.c" for stem in ("rig", "mock", "puts")]
    return build("ofi_lanes", sanitizer, HERE / "lanes.c", *rig, *transport_sources("ofi"))


def offender():
    """With the core's own loader, so that it meets the wrapper as the core does."""
    loader = [CORE / "transport/ofi/library.c", CORE / "base/error.c"]
    return build("ofi_offender", "none", HERE / "offender.c", *loader)
