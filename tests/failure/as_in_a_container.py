"""Runs a command where process_vm_readv is refused and /dev/shm holds 1 MB.

    python tests/failure/as_in_a_container.py COMMAND...

Both hold for the command and its descendants alone, and both are proved before it starts.
"""

import ctypes
import errno
import os
import subprocess
import sys
import tempfile

SHM_BYTES = 1 << 20
CANNOT_CONFINE = 125

_INSIDE = "--inside"
_ALLOW = 0x7FFF0000
_FAIL_WITH = 0x00050000
_libc = ctypes.CDLL(None, use_errno=True)


def give_up(why):
    print(f"as_in_a_container: {why}", file=sys.stderr)
    sys.exit(CANNOT_CONFINE)


def read_own_memory():
    """The errno, or 0. Only a filter refuses a process its own memory."""
    word = ctypes.c_long()
    span = (ctypes.c_size_t * 2)(ctypes.addressof(word), ctypes.sizeof(word))
    one, flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    failed = _libc.process_vm_readv(os.getpid(), span, one, span, one, flags) < 0
    return ctypes.get_errno() if failed else 0


def fill_shm(size):
    """The errno, or 0."""
    try:
        with tempfile.TemporaryFile(dir="/dev/shm") as file:
            os.posix_fallocate(file.fileno(), 0, size)
    except OSError as error:
        return error.errno
    return 0


def refuse_reads():
    try:
        seccomp = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        give_up("libseccomp is missing; run 'apt-get install libseccomp2'")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(_ALLOW))
    for call in (b"process_vm_readv", b"process_vm_writev"):
        number = seccomp.seccomp_syscall_resolve_name(call)
        seccomp.seccomp_rule_add_array(rules, _FAIL_WITH | errno.EPERM, number, 0, None)
    if code := seccomp.seccomp_load(rules):
        give_up(f"the seccomp filter cannot be loaded: {os.strerror(-code)}")


def run_inside(outer_namespace, command):
    if os.readlink("/proc/self/ns/mnt") == outer_namespace:
        give_up("there is no new mount namespace")
    if _libc.mount(b"shm", b"/dev/shm", b"tmpfs", ctypes.c_ulong(0), b"size=%d" % SHM_BYTES):
        give_up(f"/dev/shm cannot be mounted: {os.strerror(ctypes.get_errno())}")
    refuse_reads()
    if read_own_memory() != errno.EPERM:
        give_up("process_vm_readv is still allowed")
    if (fill_shm(SHM_BYTES), fill_shm(SHM_BYTES + 1)) != (0, errno.ENOSPC):
        give_up("/dev/shm does not hold exactly 1 MB")
    try:
        os.execvp(command[0], command)
    except OSError as error:
        give_up(f"{command[0]} cannot be run: {error.strerror}")


def run_outside(command):
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    unshare = ["unshare", *as_root, "--mount", "--propagation", "private"]
    if subprocess.run([*unshare, "true"]).returncode:
        give_up("a mount namespace cannot be made; that takes root or user namespaces")
    inside = [sys.executable, __file__, _INSIDE, os.readlink("/proc/self/ns/mnt")]
    os.execvp("unshare", [*unshare, *inside, *command])


if __name__ == "__main__":
    if sys.argv[1:] in ([], ["-h"], ["--help"]):
        give_up(__doc__)
    if sys.argv[1] == _INSIDE:
        run_inside(sys.argv[2], sys.argv[3:])
    run_outside(sys.argv[1:])
