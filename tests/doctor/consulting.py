"""Runs the doctor, in this process or as a command."""

import contextlib
import io
import json
import os
import subprocess
import sys
from contextlib import closing

from rdma_transport import doctor
from support import SLOWNESS, Remote

COMMAND = [sys.executable, "-m", "rdma_transport.doctor"]


def findings_of(report, check, member=0):
    return [it for it in report["members"][member]["findings"] if it["check"] == check]


def finding_of(report, check, member=0):
    (finding,) = findings_of(report, check, member)
    return finding


def problems_of(report):
    findings = [it for member in report["members"] for it in member["findings"]]
    return [it for it in findings + report["pairs"] if it["status"] == "problem"]


def checked(report, status):
    """Whatever else a report says, every problem has a fix and decides the exit status."""
    assert all(problem["fix"] for problem in problems_of(report))
    assert (report["healthy"], status) == ((False, 1) if problems_of(report) else (True, 0))
    return report


def consult(capsys):
    status = doctor.main(["--json"])
    return checked(json.loads(capsys.readouterr().out), status)


def run(*wrapper, **variables):
    done = subprocess.run(
        [*wrapper, *COMMAND, "--json"],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=60 * SLOWNESS,
    )
    assert done.stderr == ""
    return checked(json.loads(done.stdout), done.returncode)


def _consult_as_a_member(parent, variables, arguments):
    os.environ.update(variables)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return doctor.main(arguments), output.getvalue()


def launch(environments, *arguments):
    """Runs one doctor in each environment at once. Returns each one's status and output."""
    with contextlib.ExitStack() as running:
        members = [
            running.enter_context(closing(Remote(_consult_as_a_member, variables, [*arguments])))
            for variables in environments
        ]
        return [member.hear(90) for member in members]


def tf_configs(cluster, **variables):
    tasks = [{"type": job, "index": index} for job in cluster for index in range(len(cluster[job]))]
    return [
        {"TF_CONFIG": json.dumps({"cluster": cluster, "task": task}), **variables} for task in tasks
    ]
