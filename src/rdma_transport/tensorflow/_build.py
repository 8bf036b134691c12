"""Compiles the plug-in. TensorFlow's C++ interface changes with every release, so each has one."""

import contextlib
import fcntl
import hashlib
import logging
import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rdma_transport import ConfigError

logger = logging.getLogger("rdma_transport")

PACKAGE = Path(__file__).parent
SOURCES = PACKAGE / "plugin"
OLDEST = (2, 22)
TESTED = "2.22.0"

_ADVICE = f"The plug-in is tested with TensorFlow {TESTED}"
# tf.sysconfig leaves out what a server needs beyond an op.
_MORE_HEADERS = ("external/grpc/include", "external/farmhash_archive/src")
_SERVER_LIBRARY = "libtensorflow_cc.so.2"


@dataclass(frozen=True)
class TensorFlow:
    version: str
    # Tells apart two builds of one version.
    build: str
    folder: Path
    compile_flags: tuple[str, ...]
    link_flags: tuple[str, ...]


def installed_tensorflow() -> TensorFlow:
    try:
        import tensorflow as tf
    except ModuleNotFoundError as error:
        if error.name != "tensorflow":
            raise
        raise MissingError(
            "TensorFlow is not installed: pip install 'rdma_transport[tensorflow]'"
        ) from None
    return TensorFlow(
        tf.__version__,
        f"{tf.__git_version__} {sorted(tf.sysconfig.get_build_info().items())}",
        Path(tf.sysconfig.get_lib()),
        tuple(tf.sysconfig.get_compile_flags()),
        tuple(tf.sysconfig.get_link_flags()),
    )


class MissingError(ConfigError, ImportError):
    """The plug-in cannot be had. A program that can do without it catches ImportError."""


def _check(tensorflow: TensorFlow) -> None:
    release = tuple(map(int, re.findall(r"\d+", tensorflow.version)[:2]))
    if not OLDEST <= release < (3,):
        raise MissingError(
            f"TensorFlow {tensorflow.version} is not supported: grpc+verbs needs "
            f"{OLDEST[0]}.{OLDEST[1]} or a later 2.x. {_ADVICE}"
        )


def _file_name(tensorflow: TensorFlow) -> str:
    digest = hashlib.sha256(f"{tensorflow.build} {platform.machine()}".encode())
    for source in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cc")]):
        digest.update(source.read_bytes())
    return f"plugin-{tensorflow.version}-{digest.hexdigest()[:16]}.so"


def _cache() -> Path:
    # The XDG specification says to ignore a relative path.
    base = os.environ.get("XDG_CACHE_HOME", "")
    folder = base if os.path.isabs(base) else os.path.expanduser("~/.cache")
    return Path(folder, "rdma_transport/tensorflow")


def _check_owners(cached: Path) -> None:
    """Under a shared folder such as /tmp, anyone could have left code under this name."""
    base = cached.parents[2]
    for path in (cached.parents[1], cached.parent, cached):
        if path.lstat().st_uid not in (0, os.geteuid(), base.stat().st_uid):
            raise MissingError(
                f"{path} belongs to another user, so no code is loaded from it. Set XDG_CACHE_HOME "
                "to a folder of your own"
            )


def _compiler() -> list[str]:
    try:
        named = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise MissingError(f"CXX is not a command: {error}") from None
    for command in [named] if named else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    problem = f"CXX names {named[0]!r}, which was not found" if named else "none was found"
    raise MissingError(
        f"grpc+verbs needs a C++ compiler once, and {problem}. Install g++, or run "
        "'python -m rdma_transport.tensorflow' where this environment or image is built"
    )


def _compile(tensorflow: TensorFlow, output: Path) -> None:
    command = [
        *_compiler(),
        *("-O1", "-w", "-DNDEBUG", "-fPIC", "-shared", "-pthread"),
        *tensorflow.compile_flags,
        *(f"-I{tensorflow.folder / 'include' / folder}" for folder in _MORE_HEADERS),
        *(str(SOURCES / "plugin.cc"), "-o", str(output)),
        *(*tensorflow.link_flags, f"-l:{_SERVER_LIBRARY}", "-Wl,-z,defs"),
    ]
    logger.warning(
        "compiling grpc+verbs for TensorFlow %s, once; this takes about a minute",
        tensorflow.version,
    )
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        lines = done.stderr.splitlines()
        errors = [line for line in lines if re.search("error|undefined", line)] or lines[-5:]
        raise MissingError(
            f"grpc+verbs does not compile against TensorFlow {tensorflow.version}. {_ADVICE} and "
            f"g++ 12. {command[0]} ended with status {done.returncode}:\n"
            + "\n".join(line[:400] for line in errors[:5])
        )


def _make_once(library: Path, make: Callable[[Path], object]) -> Path:
    """Of processes that start together, one makes it while the others wait."""
    # A name of its own, in case a network file system does not lock.
    draft = library.with_name(f"{library.stem}.{os.urandom(6).hex()}.part")
    library.parent.mkdir(parents=True, exist_ok=True)
    with open(library.with_suffix(".lock"), "a") as lock:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            if not library.exists():
                make(draft)
                draft.chmod(0o755)
                draft.replace(library)
        finally:
            draft.unlink(missing_ok=True)
            # Closing would not unlock it if another thread has forked meanwhile.
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_UN)
    return library


def is_built(tensorflow: TensorFlow) -> bool:
    name = _file_name(tensorflow)
    return any(os.path.exists(folder / name) for folder in (PACKAGE, _cache()))


def find_or_build(tensorflow: TensorFlow) -> Path:
    _check(tensorflow)
    name = _file_name(tensorflow)
    if os.path.exists(PACKAGE / name):
        return PACKAGE / name
    cached = _cache() / name
    try:
        if not os.path.exists(cached):
            _make_once(cached, lambda draft: _compile(tensorflow, draft))
    except OSError as error:
        raise MissingError(
            f"grpc+verbs cannot be compiled into {_cache()}: {error}. Set XDG_CACHE_HOME to a "
            "folder that can be written"
        ) from None
    _check_owners(cached)
    return cached


def install(tensorflow: TensorFlow) -> Path:
    """Into the package if that can be written, since an image often runs as another user."""
    _check(tensorflow)
    if not os.access(PACKAGE, os.W_OK):
        return find_or_build(tensorflow)
    library = PACKAGE / _file_name(tensorflow)
    cached = _cache() / library.name
    if os.path.exists(cached):
        _check_owners(cached)
        _make_once(library, lambda draft: shutil.copyfile(cached, draft))
    else:
        _make_once(library, lambda draft: _compile(tensorflow, draft))
    library.with_suffix(".lock").unlink(missing_ok=True)
    return library
