"""`python -m rdma_transport.bench`, as it is run."""

import contextlib
import fcntl
import json
import os
import pty
import signal
import socket
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from rdma_transport.bench import _workloads, main
from rdma_transport.bench._errors import BenchError
from rdma_transport.bench._job import Job
from rdma_transport.bench._ours import Ours
from rdma_transport.bench._pair import run_pair
from support import eventually, free_ports


@pytest.fixture
def bench():
    with contextlib.ExitStack() as stack:

        def start(*arguments, stderr=subprocess.PIPE):
            command = [sys.executable, "-m", "rdma_transport.bench", *map(str, arguments)]
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def hosts():
    return ",".join(f"127.0.0.1:{port}" for port in free_ports(2))


def finish(process, status=0):
    output, errors = process.communicate()
    assert process.returncode == status, errors
    return output, errors


def workers_of(process):
    def both():
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        return len(children) == 2 and [int(child) for child in children]

    return eventually(both, 60)


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.slow
def test_by_default_it_measures_every_link_and_resnet50(bench, tmp_path):
    output, _ = finish(bench("--json", tmp_path / "out.json"))
    report = json.loads((tmp_path / "out.json").read_text())
    assert {*report["results"], *report["left_out"]} == {"shm", "tcp", "verbs", "ofi"}
    for link in ("shm", "tcp"):
        *by_size, resnet = report["results"][link]
        assert [it["bytes"] for it in by_size[::2]] == list(_workloads.DEFAULT_SIZES)
        assert all(0 < it["median_seconds"] <= it["p99_seconds"] for it in by_size[::2])
        assert all(it["bytes_per_second"] > 0 for it in by_size[1::2])
        assert (resnet["tensors"], resnet["bytes"]) == (161, 4 * 25_557_032)
    assert output.count("ResNet-50 round trip") == len(report["results"])
    assert output.count("99th percentile") == len(report["results"])


@pytest.mark.slow
def test_it_takes_sizes_and_a_transport(bench, link):
    output, errors = finish(bench("--sizes", "3k,1", "--transport", link, "--json", "-"))
    results = json.loads(output)["results"]
    assert list(results) == [link]
    assert [it["bytes"] for it in results[link]] == [1, 1, 3072, 3072]
    assert "3 KiB" in errors


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(bench):
    terminal, device = pty.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with open(terminal, "rb", buffering=0) as screen, open(device, "wb"):
        finish(bench("--sizes", 8, "--transport", "tcp", stderr=device))
        assert b"0/2" in screen.read(4096)


@pytest.mark.slow
@pytest.mark.framework
def test_it_compares_with_grpc_and_gloo(bench):
    output, errors = finish(bench("--sizes", "2M", "--transport=tcp", "--compare", "--json=-"))
    report = json.loads(output)
    latencies = {name: run[0]["median_seconds"] for name, run in report["results"].items()}
    times = {it["over"]: it["times"] for it in report["speedups"] if it["workload"] == "latency"}
    assert times == pytest.approx({it: latencies[it] / latencies["tcp"] for it in ("gRPC", "Gloo")})
    assert "tcp vs Gloo" in errors


def test_comparing_with_nothing_says_what_to_install(monkeypatch, capsys):
    for module in ("grpc", "torch"):
        monkeypatch.setitem(sys.modules, module, None)
    assert main(["--compare"]) == 1
    assert "pip install grpcio" in capsys.readouterr().err


def test_a_transport_that_cannot_be_had_is_a_failure(monkeypatch, capsys):
    monkeypatch.setenv("RDMA_DEVICE", "no_such_device")
    assert main(["--transport", "verbs"]) == 1
    assert "verbs cannot be used" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--sizes", "8,big"], "'big' is not a size"),
        (["--sizes", "0"], "less than one byte"),
        (["--sizes", "900T"], "no memory for three tensors"),
        (["--transport", "udp"], "invalid choice"),
        (["--json", "/no/such/folder/out.json"], "cannot write"),
        (["--rank", "0"], "go together"),
        (["--hosts", "127.0.0.1:1", "--rank", "0"], "not two addresses"),
        (["--hosts", "127.0.0.1:1,127.0.0.1:1", "--rank", "0"], "not two addresses"),
        (["--hosts", "127.0.0.1,127.0.0.1:2", "--rank", "0"], "host:port"),
        (["--hosts", "127.0.0.1:1,127.0.0.1:2", "--rank", "0", "--compare"], "one host only"),
    ],
)
def test_bad_arguments_are_refused(arguments, complaint, capsys):
    assert main(arguments) == 2
    assert complaint in capsys.readouterr().err


class Corrupting(Ours):
    """Rank 1 is handed the last tensor of a window in the place of the first."""

    def exchange(self, outgoing, incoming):
        return super().exchange(outgoing, incoming[::-1])


def connect_corrupting(place):
    return Corrupting.connect("tcp", place)


def test_a_corrupted_payload_in_a_worker_fails_the_run():
    results = []
    with pytest.raises(BenchError, match=r"payload was corrupted.* rank 1 received wrong data"):
        run_pair(Job(connect_corrupting, [_workloads.stream(64)], 0.01), results.append)
    assert results == []


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_the_command(bench, number):
    process = bench()
    workers = workers_of(process)
    process.send_signal(number)
    _, errors = finish(process, 130 if number == signal.SIGINT else -number)
    assert "Traceback" not in errors
    eventually(lambda: not any(map(is_running, workers)), 30)


@pytest.mark.slow
def test_the_death_of_a_worker_is_reported(bench):
    process = bench()
    victim, survivor = workers_of(process)
    os.kill(victim, signal.SIGKILL)
    assert f"process {victim}) died" in finish(process, 1)[1]
    assert not is_running(survivor)


@pytest.mark.slow
def test_between_two_hosts_rank_0_decides_and_reports(bench, hosts):
    second = bench("--hosts", hosts, "--rank", 1, "--sizes", 99)
    first = bench("--hosts", hosts, "--rank", 0, "--sizes", "4KiB", "--json", "-")
    report = json.loads(finish(first)[0])
    assert {*report["results"], *report["left_out"]} == {"shm", "tcp", "verbs", "ofi"}
    for link in ("shm", "tcp"):
        assert [it["bytes"] for it in report["results"][link]] == [4096, 4096]
    assert finish(second)[0] == ""


def test_between_two_hosts_a_refusal_at_one_ends_both(bench, hosts):
    busy = int(hosts.rpartition(":")[2])
    with socket.create_server(("127.0.0.1", busy)):
        ranks = [bench("--hosts", hosts, "--rank", rank, "--transport", "tcp") for rank in (0, 1)]
        for process in ranks:
            assert "tcp cannot be used: at rank 1" in finish(process, 1)[1]


@pytest.mark.slow
def test_between_two_hosts_a_lost_rank_is_reported(bench, hosts):
    first, second = (bench("--hosts", hosts, "--rank", rank) for rank in (0, 1))
    assert "between" in first.stdout.readline()
    second.kill()
    assert "the other rank is gone" in finish(first, 1)[1]


@pytest.mark.parametrize("answer", [b"HTTP/1.1 400 Bad Request\r\n", b'{"other": 1}\n', b"[]\n"])
def test_another_program_at_rank_0s_address_is_reported(bench, hosts, answer):
    port = int(hosts.split(",")[0].rpartition(":")[2])
    with socket.create_server(("127.0.0.1", port)) as listener:
        process = bench("--hosts", hosts, "--rank", 1)
        with listener.accept()[0] as connection:
            connection.sendall(answer)
            assert "not this version of the benchmark" in finish(process, 1)[1]
