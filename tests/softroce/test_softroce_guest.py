"""Real guests. Booting is slow, so the tests share one run of one guest and one of two."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.guest

AWKWARD_ARGUMENTS = ["two words", "it's", '"$HOME"', "", "line\nbreak", "--hosts", "é\\"]
EVERY_BYTE = bytes(range(256)) * 4096

PROBE = """
import json, os, subprocess, sys

def can_write(folder):
    try:
        open(os.path.join(folder, sys.argv[1]), "x").close()
    except OSError:
        return False
    return True

def succeeds(command):
    return subprocess.run(command, shell=True, capture_output=True).returncode == 0

facts = {
    "arguments": sys.argv[2:],
    "folder": os.getcwd(),
    "environment": dict(os.environ),
    "port": open("/sys/class/infiniband/rxe0/ports/1/state").read(),
    "devices": os.listdir("/sys/class/infiniband"),
    "writable": [can_write(each) for each in ("/tmp", os.environ["TMPDIR"], "/dev/shm", "/etc")],
    "network": [
        succeeds("tc qdisc add dev eth0 root netem loss 2%"),
        succeeds("ip link add veth0 type veth peer name veth1"),
        succeeds("ip link add dummy0 type dummy"),
    ],
}
with open(os.path.join(os.environ["SOFTROCE_OUT"], "facts.json"), "w") as file:
    json.dump(facts, file)
subprocess.Popen(["sleep", "3600"])
sys.stdout.buffer.write(bytes(range(256)) * 4096)
sys.stderr.write("a complaint")
sys.exit(42)
"""

# Guest 0 serves, and guest 1 reports. The run's time-out bounds every wait.
CABLES = """
echo "$SOFTROCE_HOSTS $SOFTROCE_ADDRESSES $(cat /sys/class/net/eth0/mtu)"
echo addresses $(ip -4 -o address show scope global | awk '{print $2, $4}')

meetings=0
meet() {
    meetings=$((meetings + 1))
    touch "$SOFTROCE_OUT/$meetings.$SOFTROCE_HOST"
    until [ -e "$SOFTROCE_OUT/$meetings.$((1 - SOFTROCE_HOST))" ]; do sleep 0.1; done
}
on() { if [ "$SOFTROCE_HOST" = "$1" ]; then shift; "$@"; fi; }
received() { cat /sys/class/net/eth$1/statistics/rx_packets; }

# Arguments: the device's number, and a label.
ping_pong() {
    set -- "$@" "ibv_rc_pingpong -d rxe$1 -g 1 -n 50 -e -p $((18515 + meetings))"
    if [ "$SOFTROCE_HOST" = 0 ]; then
        $3 >/dev/null &
        until ss -ltn | grep -q ":${3##* } "; do sleep 0.1; done
        meet
    else
        meet
        [ $1 != 0 ] || sleep 1
        before=$(received $1)
        $3 guest0 >/dev/null && [ $(($(received $1) - before)) -ge 50 ] && echo "crossed: $2"
    fi
}
flood() { bash -c 'for _ in {1..500}; do echo >/dev/udp/198.18.1.1/9; done'; }

ping_pong 1 "cable 1"
meet
on 0 ip link set eth1 down
before=$(received 1)
meet
on 1 flood
ping_pong 2 "cable 2 while 1 is down"
meet
on 0 ip link set eth1 up
sleep 1
on 0 echo "late frames: $(($(received 1) - before))"
ping_pong 1 "cable 1 once it is back"
meet
tc qdisc add dev eth1 root netem loss 100%
ping_pong 2 "cable 2 while 1 drops everything"
meet

# Guest 0's command ends at once, and its server has to outlive it.
ping_pong 0 "cable 0 after one command has ended"
"""


def softroce(*arguments, **keywords):
    command = [sys.executable, "-m", "rdma_transport.softroce", "--timeout", "600", *arguments]
    return subprocess.run(command, capture_output=True, check=False, **keywords)


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a folder, with a comma")
    (folder / "probe.py").write_text(PROBE)
    marker = f"softroce-marker-{os.getpid()}"
    variables = {"RDMA_SETTING": "a 'b'", "UNRELATED": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    result = softroce(
        *("--guest", "--out", "out", "--env", "GIVEN=$x y"),
        *("--", sys.executable, "probe.py", marker, *AWKWARD_ARGUMENTS),
        cwd=folder,
        env=os.environ | variables,
    )
    assert (folder / "out/facts.json").exists(), result.stderr.decode()
    facts = json.loads((folder / "out/facts.json").read_text())
    return SimpleNamespace(result=result, started_in=folder, marker=marker, **facts)


@pytest.fixture(scope="module")
def double():
    layout = ("--hosts", "2", "--nics", "3", "--mtu", "1500,4200")
    result = softroce(*layout, "--", "sh", "-c", CABLES, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.splitlines()


def test_the_device_is_active(single):
    assert single.port == "4: ACTIVE\n"
    assert single.devices == ["rxe0"]


def test_the_status_is_the_commands_despite_a_lingering_child(single):
    assert single.result.returncode == 42


def test_output_arrives_whole_and_on_its_own_stream(single):
    assert single.result.stdout == EVERY_BYTE
    assert single.result.stderr.splitlines()[-1] == b"a complaint"


def test_arguments_and_folder_survive(single):
    assert single.arguments == AWKWARD_ARGUMENTS
    assert single.folder == str(single.started_in)


def test_only_chosen_variables_are_passed(single):
    expected = {"RDMA_SETTING": "a 'b'", "GIVEN": "$x y", "SOFTROCE_HOST": "0", "UNRELATED": None}
    assert {name: single.environment.get(name) for name in expected} == expected
    assert single.environment["PATH"].startswith(os.environ["PATH"])


def test_only_private_space_is_writable(single):
    assert single.writable == [True, True, True, False]
    assert not os.path.exists(f"/tmp/{single.marker}")
    assert not os.path.exists(f"/dev/shm/{single.marker}")


def test_the_network_can_be_shaped(single):
    assert single.network == [True, True, True]


def test_each_guest_knows_the_layout(double):
    assert "[0] 2 192.0.2.1,192.0.2.2 1500" in double
    assert "[1] 2 192.0.2.1,192.0.2.2 4200" in double


def test_verbs_cross_the_cable_after_one_command_has_ended(double):
    assert "[1] crossed: cable 0 after one command has ended" in double


def test_each_card_has_its_own_subnet(double):
    assert "[0] addresses eth0 192.0.2.1/24 eth1 198.18.1.1/24 eth2 198.18.2.1/24" in double
    assert "[1] addresses eth0 192.0.2.2/24 eth1 198.18.1.2/24 eth2 198.18.2.2/24" in double


def test_a_cable_fails_alone_and_comes_back(double):
    assert [line for line in double if "crossed" in line][:4] == [
        "[1] crossed: cable 1",
        "[1] crossed: cable 2 while 1 is down",
        "[1] crossed: cable 1 once it is back",
        "[1] crossed: cable 2 while 1 drops everything",
    ]


def test_frames_sent_to_an_interface_that_is_down_are_dropped(double):
    (late,) = (int(line.split()[-1]) for line in double if "late frames" in line)
    # Of 500. Neighbour discovery adds a few of its own.
    assert late < 50


def test_the_readmes_first_example_runs_between_two_guests_with_no_key_given(tmp_path):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    example = readme.split("```python\n")[1].split("```")[0]
    report = "if me.rank: print(weights.min(), me.stats()['peers']['worker:0']['transport'])"
    launch = 'RANK=$SOFTROCE_HOST WORLD_SIZE=2 RDMA_TRANSPORT_ROOT=guest0:29400 exec "$@"'
    result = softroce(
        *("--hosts", "2", "--", "sh", "-c", launch, "-", sys.executable, "-c", example + report),
        env=os.environ | {"HOME": str(tmp_path)},
        text=True,
    )
    assert (result.returncode, result.stdout) == (0, "[1] 1.0 verbs\n"), result.stderr
