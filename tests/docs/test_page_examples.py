"""Runs the examples of the README and the guide, as they are written there.

Each page's blocks are unpacked by position, so a block that is added without a test is an error.
"""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from manual_pages import CHECKOUT, blocks_of, sections_of

from support.namespaces import Site, output_of

README = (CHECKOUT / "README.md").read_text()
GUIDE = (CHECKOUT / "docs" / "guide.md").read_text()
BIN = Path(sys.executable).parent


def code_of(text, *languages):
    blocks = blocks_of(text)
    assert tuple(it.language for it in blocks) == languages, "every block needs a test"
    return [it.code for it in blocks]


def without_comments(lines):
    return [line.partition("#")[0].strip() for line in lines.splitlines()]


@pytest.fixture
def readme():
    names = ("example", "install", "make")
    return dict(zip(names, code_of(README, "python", "sh", "sh"), strict=True))


@pytest.fixture
def guide():
    names = ("install", "hello.py", "terminals", "secret", "hosts", "doctor")
    return dict(zip(names, code_of(GUIDE, "sh", "python", "sh", "sh", "sh", "sh"), strict=True))


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        yield site


class Terminal:
    """A shell on a host, in a home folder, that keeps its variables from one line to the next."""

    def __init__(self, host, home):
        home.mkdir(exist_ok=True)
        self.home = home
        self._host = host
        self._exports = []

    def enter(self, line):
        script = "\n".join(["cd", *self._exports, line])
        if line.startswith("export "):
            self._exports.append(line)
        environment = {"HOME": str(self.home), "PATH": f"{BIN}:{os.environ['PATH']}"}
        return self._host.start("sh", "-ec", script, environment=environment)


def finish(process):
    status, printed = output_of(process)
    assert status == 0, printed
    return printed


def follow(block, places):
    """Enters each line at the terminals that its comment names. Returns what each printed."""
    printed = []
    for line in block.splitlines():
        started = [terminal.enter(line) for terminal in places[line.rpartition("# ")[2]]]
        printed.append([finish(process) for process in started])
    return printed


def promised_output(section):
    [line] = re.findall(r"prints\s+`(.*?)`", sections_of(GUIDE)[section])
    return line


def test_the_readmes_example_runs_alone(readme):
    program = readme["example"] + "print(weights.shape, weights.min())"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"(4096, 4096) 1.0\n"


def test_the_install_lines_are_those_that_the_packaging_tests_run(readme, guide):
    tests = CHECKOUT / "tests" / "packaging" / "test_installed_package.py"
    assert 'readme_block("sh", "pip install")' in tests.read_text()
    run_there = runpy.run_path(str(tests))["readme_block"]("sh", "pip install")
    assert readme["install"] == guide["install"] == run_there


def test_ci_installs_the_system_packages_that_those_tests_take_for_granted(readme):
    [line] = re.findall(r"(?m)^sudo .*", readme["install"])
    assert line.startswith("sudo apt-get install ")
    [installed] = re.findall(r"(?m)^BUILD_PACKAGES := (.*)", (CHECKOUT / "Makefile").read_text())
    assert set(line.split()[3:]) <= set(installed.split())


@pytest.mark.slow
def test_the_make_lines_run_here_or_in_ci(readme, site):
    in_ci = without_comments((CHECKOUT / ".ci" / "run").read_text())
    [line] = [it for it in without_comments(readme["make"]) if it not in in_ci]
    # These tests run in what `build` made, so it must not be made again under them.
    script = f"cd {CHECKOUT}; {line} --assume-old=build BIN={BIN}"
    printed = finish(site.host("alone").start("sh", "-ec", script, environment={"MAKEFLAGS": ""}))
    assert "ResNet-50 round trip" in printed


def test_the_guide_in_two_terminals(guide, site, tmp_path):
    host = site.host("alone")
    terminals = [Terminal(host, tmp_path / "home") for _ in range(2)]
    (tmp_path / "home" / "hello.py").write_text(guide["hello.py"])
    lines = guide["terminals"].splitlines()
    started = [terminal.enter(line) for terminal, line in zip(terminals, lines, strict=True)]
    _, received = map(finish, started)
    assert promised_output("Two terminals") in received.splitlines()


@pytest.mark.slow
def test_the_guide_on_two_hosts(guide, site, tmp_path):
    switch, terminals = site.switch(), []
    for number in (0, 1):
        host = site.host(f"node{number}")
        switch.plug(host, "eth0", f"192.0.2.{number + 1}/24")
        host.resolve("node0", "192.0.2.1")
        terminals.append(Terminal(host, tmp_path / host.name))
    node0, node1 = terminals
    places = {"on node0": [node0], "on node1": [node1], "on both": terminals}

    (node0.home / "hello.py").write_text(guide["hello.py"])
    follow(guide["secret"], places)
    assert (node0.home / "secret").stat().st_mode & 0o077 == 0
    for name in ("secret", "hello.py"):
        shutil.copy(node0.home / name, node1.home)

    *_, (_, received) = follow(guide["hosts"], places)
    assert promised_output("Two hosts") in received.splitlines()
    assert "this host has no RDMA device" in received
    # These hosts share /tmp and the key file in it, so they would have linked without a secret.
    secrets = {finish(it.enter("printenv RDMA_TRANSPORT_SECRET")) for it in terminals}
    assert secrets == {(node0.home / "secret").read_text()}

    (report, _), (verified, _) = follow(guide["doctor"], places)
    assert re.search(r"ok +worker:0 - worker:1 +tcp", report)
    assert re.search(r"ok +tcp \(node0.+node1\)", verified), verified
