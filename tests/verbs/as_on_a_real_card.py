"""Runs a command on soft-RoCE under the conditions of a real cluster.

    python tests/verbs/as_on_a_real_card.py COMMAND...

The command runs as an ordinary user, under `ulimit -l 8192`, behind the strict wrapper of
strict_card.c. It gets two devices joined by a cable, with Ethernet MTUs 1500 and 4200:
RDMA_DEVICE names the first, and the `endpoint` fixture puts every other endpoint on the second,
which has no shared receive queues.

It fails if the command does, if the wrapper saw a violation, or if the wrapper saw no queue pair.
Its mounts and devices are for a guest alone, so anywhere else it first boots one.
"""

import contextlib
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import strict_card

NOBODY = 65534
MEMLOCK = 8192 << 10
NARROW, WIDE = "narrow", "wide"


def in_guest():
    with contextlib.suppress(OSError):
        return b"/run/softroce/supervise" in Path("/proc/1/cmdline").read_bytes()
    return False


def run(*command):
    subprocess.run(command, check=True)


def open_the_way(scratch, undo):
    """Python and the checkout may lie under /root. An overlay takes its mode from its top layer."""
    needed = [Path.cwd(), strict_card.HERE, Path(sys.executable), *map(Path, sys.path)]
    folders = {it for path in needed for it in (path.resolve(), *path.resolve().parents)}
    for folder in sorted(folders):
        if folder.is_dir() and folder.stat().st_mode & 0o005 != 0o005:
            top = Path(tempfile.mkdtemp(dir=scratch))
            top.chmod(0o755)
            run("mount", "-t", "overlay", "-o", f"lowerdir={top}:{folder}", "overlay", folder)
            undo.callback(run, "umount", "--lazy", folder)


def add_devices(undo):
    """The cable drops what is too long for the end that receives it."""
    run("ip", "link", "add", NARROW, "type", "veth", "peer", "name", WIDE)
    undo.callback(run, "ip", "link", "delete", NARROW)
    for name, address, mtu in ((NARROW, "198.51.100.1", "1500"), (WIDE, "198.51.100.2", "4200")):
        # Both ends are this host's, so each hears from an address that it knows as its own.
        Path(f"/proc/sys/net/ipv4/conf/{name}/accept_local").write_text("1")
        Path(f"/proc/sys/net/ipv6/conf/{name}/accept_dad").write_text("0")
        run("ip", "address", "add", f"{address}/24", "dev", name)
        run("ip", "link", "set", name, "mtu", mtu, "up")
    for name in (NARROW, WIDE):
        run("rdma", "link", "add", f"rxe_{name}", "type", "rxe", "netdev", name)
        undo.callback(run, "rdma", "link", "delete", f"rxe_{name}")
    for node in Path("/dev/infiniband").glob("uverbs*"):
        node.chmod(0o666)
    second = dict.fromkeys(("OTHER_RDMA_DEVICE", "STRICT_CARD_WITHOUT_SRQ"), f"rxe_{WIDE}")
    return {"RDMA_DEVICE": f"rxe_{NARROW}", **second}


def run_as_nobody(command, home, variables):
    home.mkdir()
    os.chown(home, NOBODY, NOBODY)
    own = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(home))
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (MEMLOCK, MEMLOCK))
    return subprocess.run(
        command,
        env=os.environ | own | variables,
        cwd=Path.cwd(),  # Entered again, through the overlays.
        user=NOBODY,
        group=NOBODY,
        extra_groups=[],
    ).returncode


def judge(report):
    for kind in ("connected", "violation"):
        for text, count in sorted(strict_card.read(report, kind).items()):
            print(f"strict card: {kind} ({count} times): {text}", file=sys.stderr)
    if strict_card.read(report, "violation"):
        return 1
    if not strict_card.read(report, "connected"):
        print("strict card: no queue pair was connected, so nothing was checked", file=sys.stderr)
        return 1
    return 0


def main(command):
    if not command or command[0].startswith("-"):
        sys.exit(__doc__)
    if not in_guest():
        softroce = [sys.executable, "-m", "rdma_transport.softroce", "--guest", "--"]
        os.execv(sys.executable, [*softroce, sys.executable, __file__, *command])
    with contextlib.ExitStack() as undo:
        # Short, as the paths of Unix sockets under it have to be.
        scratch = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="")))
        scratch.chmod(0o755)
        report = scratch / "report"
        variables = strict_card.variables(strict_card.build_wrapper(scratch), report)
        report.chmod(0o666)
        open_the_way(scratch, undo)
        status = run_as_nobody(command, scratch / "home", variables | add_devices(undo))
        verdict = judge(report)
    return status or verdict


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
