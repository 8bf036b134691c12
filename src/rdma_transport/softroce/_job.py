"""The files that tell one guest who it is and what to run."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from rdma_transport._cluster import keys

from . import _programs, _scripts
from ._options import VARIABLE_NAME, Options
from ._report import WRAPPER_FAILED, SoftRoceError

# The rest describes the host's desktop, sockets and network, which a guest does not have.
_INHERITED_PREFIXES = ("RDMA_", "RDMAV_", "PYTHON", "PYTEST_", "PYENV_", "LC_")
_INHERITED_NAMES = frozenset(
    {
        "ASAN_OPTIONS",
        "CI",
        "COLUMNS",
        "CONDA_PREFIX",
        "FORCE_COLOR",
        "HOME",
        "LANG",
        "LD_LIBRARY_PATH",
        "LSAN_OPTIONS",
        "NO_COLOR",
        "TERM",
        "TSAN_OPTIONS",
        "TZ",
        "UBSAN_OPTIONS",
        "VIRTUAL_ENV",
    }
)
_GUESTS_OWN_FOLDERS = ("/dev", "/proc", "/run", "/sys")


def files(options: Options, index: int, key: str, *, emulated: bool) -> dict[str, bytes]:
    """Return the files to add to the RAM disk of guest `index`."""
    settings = {
        "name": _name(index),
        "addresses": " ".join(_address(index, nic) for nic in range(options.nics)),
        "mtu": str(options.mtus[index]),
        "key": key,
        "key_file": f"/dev/shm/{keys.host_file_name(0)}",
        "iproute2": _programs.require("ip"),
        "rdma": _programs.require("rdma"),
        "end_of_output": os.fsdecode(_scripts.END_OF_OUTPUT),
    }
    command = (
        f"cd {shlex.quote(str(_working_folder()))} || exit {WRAPPER_FAILED}\n"
        + _assignments(environment(options, index, emulated=emulated), "export ")
        + f"exec {shlex.join(options.command)}\n"
    )
    hosts = "127.0.0.1 localhost\n::1 localhost\n" + "".join(
        f"{_address(each)} {_name(each)}\n" for each in range(options.hosts)
    )
    texts = {
        "settings": _assignments(settings),
        "supervise": _scripts.SUPERVISE,
        "command": command,
        "hosts": hosts,
    }
    return {name: os.fsencode(text) for name, text in texts.items()}


def environment(options: Options, index: int, *, emulated: bool) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if (name in _INHERITED_NAMES or name.startswith(_INHERITED_PREFIXES))
        and VARIABLE_NAME.fullmatch(name)
    }
    return {
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",  # The output is a pipe, and should still arrive live.
        **inherited,
        "PATH": _programs.search_path(),
        "TMPDIR": _scripts.GUEST_TMP,
        "XDG_CACHE_HOME": f"{_scripts.GUEST_TMP}/cache",
        **options.environment,
        "SOFTROCE_HOST": str(index),
        "SOFTROCE_HOSTS": str(options.hosts),
        "SOFTROCE_ADDRESSES": ",".join(map(_address, range(options.hosts))),
        "SOFTROCE_OUT": _scripts.GUEST_OUT,
        **({"SOFTROCE_EMULATED": "1"} if emulated else {}),
    }


def _name(index: int) -> str:
    return f"guest{index}"


def _address(index: int, nic: int = 0) -> str:
    # Both ranges are reserved, for documentation and for benchmarks.
    subnet = f"198.18.{nic}" if nic else "192.0.2"
    return f"{subnet}.{index + 1}"


def _working_folder() -> Path:
    folder = Path.cwd()
    for hidden in _GUESTS_OWN_FOLDERS:
        if folder.is_relative_to(hidden):
            raise SoftRoceError(f"a guest has its own {hidden}, so it cannot start in {folder}")
    return folder


def _assignments(values: Mapping[str, str], prefix: str = "") -> str:
    return "".join(f"{prefix}{name}={shlex.quote(value)}\n" for name, value in values.items())
