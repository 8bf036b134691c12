"""`python -m benchmarks`, with the contenders that need no installing."""

import ast
import functools
import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from rdma_transport.bench import BenchError
from support.namespaces import why_no_namespaces

CHECKOUT = Path(__file__).resolve().parents[2]
sys.path.append(str(CHECKOUT))

from benchmarks import tables  # noqa: E402
from benchmarks.__main__ import SUITES  # noqa: E402
from benchmarks.launch import Job  # noqa: E402
from benchmarks.turns import Contest  # noqa: E402


@pytest.fixture
def benchmarks(tmp_path):
    if why_no_namespaces():
        pytest.skip(why_no_namespaces())

    def run(*arguments, status=0):
        briefly = ["--repeats=1", "--seconds=0.01", f"--results={tmp_path}"]
        command = [sys.executable, "-m", "benchmarks", *briefly, *arguments]
        outcome = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
        assert outcome.returncode == status, outcome.stderr
        return outcome, {it.stem: json.loads(it.read_text())["runs"] for it in tmp_path.iterdir()}

    return run


def private_names(source):
    """Those that it imports from the package, and private attributes. `os._exit` is public."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                found = [it.name for it in names]
            case ast.ImportFrom(module, names):
                found = [f"{module}.{it.name}" for it in names]
            case ast.Constant(str(text)) if text.startswith("rdma_transport"):
                found = [text]
            case ast.Attribute(owner, name) if ast.unparse(owner) not in ("self", "os"):
                found = [f".{name}"]
            case _:
                found = []
        yield from (it for it in found if re.search(r"\._(?!\w*__$)", it))


def test_the_benchmarks_use_no_private_name():
    planted = """
import rdma_transport._core
from rdma_transport.bench import Ours, _pair
rt.ps._layout, load("rdma_transport.ps._share"), self._own, rt.__version__
"""
    assert len(list(private_names(planted))) == 4
    sources = list((CHECKOUT / "benchmarks").rglob("*.py"))
    assert len(sources) > len(SUITES)
    assert [(it.name, name) for it in sources for name in private_names(it.read_text())] == []


def test_a_ratio_is_against_the_best_median_and_turn_by_turn():
    times = {"ours (shm)": [1, 2, 4], "lucky once (shm)": [0.1, 9, 9], "best": [3, 3, 3]}
    runs = {name: {"row": [it * 1e-6 for it in turns]} for name, turns in times.items()}
    row = tables.Row("label", "rivals", "row", ["lucky once", "best"], "ours")
    [_, cells] = tables.versus("title", runs, [row])
    assert cells[2:] == ["2.00 µs", "3.00 µs", "1.50 (0.75\N{EN DASH}3.00)", "", "", ""]
    assert tables.speedup([2, 2, 2], [1, 1.5, 4], spread=False) == "**0.75**"
    assert tables.figure("Streaming, 1 MiB", [1e-9, 2e-10, 1e-10]) == "5.00 GB/s"


def test_the_page_has_the_tables_and_rows_of_every_suite(tmp_path):
    suites = [importlib.import_module(f"benchmarks.suites.{name}") for name in SUITES]
    blank = tables.merge(table for suite in suites for table in suite.tables({}))
    page, text = tmp_path / "page.md", (CHECKOUT / "docs/performance.md").read_text()
    page.write_text(text)

    def without_figures(text):
        return re.sub(r"(?m)^(\|[^|]*)\|.*", r"\1", text)

    # Some tables have the rows of several suites.
    for suite in suites:
        tables.update_page(page, tables.merge(suite.tables({})))
        assert without_figures(page.read_text()) == without_figures(text)
    assert all(f"{tables.markdown(it)}\n\n" in f"{page.read_text()}\n" for it in blank)
    assert not re.search(r"(?m)^\|.*\d (µs|ms|GB/s)", page.read_text())
    with pytest.raises(BenchError, match="no table that begins with 'Unknown'"):
        tables.update_page(page, [[["Unknown", "heading"]]])


def test_contenders_take_turns_row_by_row():
    order = []

    def turn(name, row):
        order.append(name + row)
        return len(order)

    contest = Contest(repeats=2, seconds=0)
    rows = {"a": "12", "b": "2"}
    contest.take_turns({name: (functools.partial(turn, name), it) for name, it in rows.items()})
    assert order == ["a1", "a2", "b2"] * 2
    assert contest.runs == {"a": {"1": [1, 4], "2": [2, 5]}, "b": {"2": [3, 6]}}
    contest.require_same("1", 0)
    with pytest.raises(BenchError, match="differ in '2'"):
        contest.require_same("2", 0.1)


def sum_the_ranks(faulty_row, folder, member):
    def turn(row):
        if row == faulty_row and member.rank:
            raise ValueError("a planted fault")
        return sum(member.gather(member.rank + 1)) + member.rank

    (folder / str(os.getpid())).touch()
    member.serve(turn)


@pytest.mark.slow
def test_a_contender_that_fails_is_reported_and_loses_only_its_own_figures(tmp_path, capsys):
    contest, faults = Contest(repeats=2, seconds=0), {"faulty": "second", "sound": None}
    jobs = {
        name: Job(functools.partial(sum_the_ranks, it, tmp_path)) for name, it in faults.items()
    }
    contest.run({name: (job, ["first", "second"]) for name, job in jobs.items()})
    assert contest.runs == {"sound": {"first": [4, 4], "second": [4, 4]}}
    assert contest.failed == ["faulty"]
    assert "ValueError: a planted fault" in capsys.readouterr().err
    assert [Path("/proc", it.name).exists() for it in tmp_path.iterdir()] == [False] * 4


@pytest.mark.slow
def test_a_suite_that_fails_does_not_lose_the_others(benchmarks):
    # The first has no such row.
    chosen = ["--rows=Latency, 8 B", "--contenders=rdma_transport .shm"]
    outcome, saved = benchmarks("serving", " Transfers ", *chosen, status=1)
    assert "serving failed" in outcome.stderr
    assert list(saved) == ["transfers"]
    assert re.search(r"\| Latency, 8 B \| MPI or UCXX \| [\d.,]+ [µm]s \|", outcome.stdout)
    assert benchmarks("--saved")[0].stdout == outcome.stdout


@pytest.mark.parametrize(
    ("argument", "complaint"),
    [("nothing", "is not one of"), ("--seconds=nan", "above 0"), ("--rows=(", "not a regular")],
)
def test_bad_arguments_are_refused(benchmarks, argument, complaint):
    assert complaint in benchmarks(argument, status=2)[0].stderr


@pytest.mark.slow
@pytest.mark.ofi
def test_ofi_runs_against_the_plain_loop(benchmarks):
    _, saved = benchmarks("ofi", "--rows=, 1 MiB")
    assert list(saved["ofi"]) == ["rdma_transport (tcp)", "plain loop"]


@pytest.mark.slow
def test_readers_get_their_own_shards_and_cost_the_publisher_little(benchmarks):
    chosen = ["--rows=readers|pages|^ResNet", "--contenders=rdma_transport .shm"]
    _, saved = benchmarks("serving", "memory", *chosen)
    assert len(saved["serving"]["rdma_transport (shm)"]) == 3
    [extra_bytes], [received_over_shard] = saved["memory"]["rdma_transport (shm)"].values()
    assert 0 < extra_bytes < 64 << 20
    assert 1 <= received_over_shard <= 1.05
