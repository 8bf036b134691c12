"""What the doctor says of one host."""

import json
import resource
import sys
from pathlib import Path

import pytest
from consulting import consult, finding_of, findings_of, problems_of, run

from rdma_transport import doctor
from rdma_transport.doctor import _host

CONTAINER = [sys.executable, str(Path(__file__).parents[1] / "failure/as_in_a_container.py")]
CHECKS = {"settings", "network", "verbs", "memlock", "reads", "cuda", "files", "launcher"}


def test_the_text_and_the_json_file_tell_the_same(capsys, tmp_path):
    status = doctor.main(["--json", str(tmp_path / "report.json")])
    text = capsys.readouterr().out
    report = json.loads((tmp_path / "report.json").read_text())
    findings = report["members"][0]["findings"]
    assert {finding["check"] for finding in findings} >= CHECKS
    for finding in findings:
        assert all(line in text for line in [*finding["summary"].splitlines(), finding["fix"]])
    assert "127.0.0.1" in finding_of(report, "network")["facts"]["lo"]
    assert (status == 0) == report["healthy"] == text.endswith("No problems.\n")


def test_a_disk_that_is_full_at_the_end_loses_no_finding(capsys):
    assert doctor.main(["--json", "/dev/full"]) == 2
    text, errors = capsys.readouterr()
    assert "launcher" in text
    assert "/dev/full: No space left" in errors


@pytest.mark.parametrize("seconds", ["0", "-1", "soon", "nan", "inf", ""])
def test_a_bad_timeout_is_refused(capsys, seconds):
    with pytest.raises(SystemExit, match="2"):
        doctor.main([f"--timeout={seconds}"])
    assert "a number of seconds above 0" in capsys.readouterr().err


def test_settings_are_shown_but_not_the_secret(capsys, monkeypatch):
    monkeypatch.setenv("RDMA_TRANSPORT_SECRET", "hunter2")
    monkeypatch.setenv("RDMA_QP_SL", "3")
    report = consult(capsys)
    assert finding_of(report, "settings")["facts"] == {
        "secret": "(set)",
        "verbs_service_level": "3",
    }
    assert "hunter2" not in json.dumps(report)


@pytest.mark.parametrize(
    ("variable", "value", "check", "cause"),
    [
        ("RDMA_TRANSPORT_PEER_TIMEOUT", "soon", "settings", "RDMA_TRANSPORT_PEER_TIMEOUT must be"),
        ("RDMA_TRANSPORT_INTERFASE", "lo", "settings", "did you mean RDMA_TRANSPORT_INTERFACE?"),
        ("RDMA_TRANSPORT_INTERFACE", "absent0", "settings", "lo (127.0.0.1)"),
        ("TF_CONFIG", "{'cluster': {}}", "launcher", "double quotes"),
        ("WORLD_SIZE", "2", "launcher", "RANK is not"),
    ],
)
def test_a_bad_variable_is_a_problem(capsys, monkeypatch, variable, value, check, cause):
    monkeypatch.setenv(variable, value)
    report = consult(capsys)
    (problem,) = [it for it in problems_of(report) if it["check"] == check]
    assert cause in problem["summary"]
    assert findings_of(report, "cuda")


@pytest.mark.parametrize(
    ("name", "variables"),
    [
        ("RANK and WORLD_SIZE", {"RANK": "2", "WORLD_SIZE": "4"}),
        ("torchrun", {"RANK": "2", "WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": "none"}),
        ("Open MPI", {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "4"}),
        ("MPICH", {"PMI_RANK": "2", "PMI_SIZE": "4"}),
        ("srun", {"SLURM_STEP_ID": "0", "SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "4"}),
    ],
)
def test_the_launcher_is_named(monkeypatch, name, variables):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    assert _host.check_launcher().summary == f"{name}, rank 2 of 4"


def test_ports_are_shown_as_they_are_typed(monkeypatch):
    monkeypatch.setenv("RDMA_TRANSPORT_PORTS", "30000-30001")
    assert _host.check_settings()[1][0].facts["ports"] == "30000-30001"


@pytest.mark.parametrize(("name", "cause"), [("no/file", "No such file"), (".", "Is a directory")])
def test_a_file_that_cannot_be_written_is_refused_before_any_check(capsys, tmp_path, name, cause):
    assert doctor.main(["--verify", "--json", str(tmp_path / name)]) == 2
    output, errors = capsys.readouterr()
    assert output == ""
    assert f"cannot write {tmp_path / name}: {cause}" in errors


def test_too_few_descriptors_for_the_cluster_are_a_problem(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 4096))
    assert _host.check_descriptors(64).status == "ok"
    finding = _host.check_descriptors(1000)
    assert (finding.status, finding.fix) == ("problem", "set 'ulimit -n 4060' or more")


@pytest.mark.slow
def test_refused_reads_are_noted_with_both_ways_out():
    finding = finding_of(run(*CONTAINER), "reads")
    assert (finding["status"], finding["facts"]) == ("note", {"allowed": False})
    assert "Operation not permitted" in finding["summary"]
    assert "rdma_transport.empty" in finding["fix"]
    assert "ptrace_scope" in finding["fix"]
