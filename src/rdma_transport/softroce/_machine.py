"""What differs between processor architectures, and whether KVM is usable."""

import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from ._report import SoftRoceError

KVM_NODE = Path("/dev/kvm")
CPU_INFO = Path("/proc/cpuinfo")


@dataclass(frozen=True)
class Machine:
    debian_name: str
    qemu: str
    qemu_package: str
    board: str
    emulated_cpu: str
    avx_flags: str
    kernel_arguments: str
    kvm_cpu_flag: str | None  # A pattern for /proc/cpuinfo.


_MACHINES = {
    "x86_64": Machine(
        debian_name="amd64",
        qemu="qemu-system-x86_64",
        qemu_package="qemu-system-x86",
        board="pc",
        # NumPy needs SSE4.2. RDRAND seeds the kernel, which otherwise waits for entropy.
        emulated_cpu="Westmere,+rdrand",
        # Only xsaveopt makes QEMU offer the CPUID leaf without which Linux turns AVX off.
        avx_flags=",+xsave,+xsaveopt,+avx",
        # A busy host makes the kernel's checks of its timers fail.
        kernel_arguments="console=ttyS0 tsc=reliable no_timer_check",
        kvm_cpu_flag=r"\b(vmx|svm)\b",
    ),
    "aarch64": Machine(
        debian_name="arm64",
        qemu="qemu-system-aarch64",
        qemu_package="qemu-system-arm",
        board="virt,gic-version=max",
        # The architected pointer authentication is very slow to emulate.
        emulated_cpu="max,pauth-impdef=on",
        avx_flags="",
        kernel_arguments="console=ttyAMA0",
        kvm_cpu_flag=None,
    ),
}


def current() -> Machine:
    """The guest runs the host's programs, so it has the host's architecture."""
    system, name = platform.system(), platform.machine()
    if system != "Linux" or name not in _MACHINES:
        raise SoftRoceError(f"a guest needs Linux on x86_64 or aarch64; this is {system} on {name}")
    return _MACHINES[name]


def has_kvm(machine: Machine) -> bool:
    if not os.access(KVM_NODE, os.R_OK | os.W_OK):
        return False
    # Without hardware support /dev/kvm is a paravirtual kind, on which stock kernels hang.
    flag = machine.kvm_cpu_flag
    return flag is None or re.search(flag, CPU_INFO.read_text()) is not None
