"""The keys that a member proves in its handshakes, and the files that hold a user's own."""

import contextlib
import itertools
import os
import pwd
import secrets
import shlex
import stat
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from rdma_transport._errors import ConfigError
from rdma_transport._settings import Settings

ADVICE = "set RDMA_TRANSPORT_SECRET to the same value on every member"
HOME_FILE = ".rdma_transport_key"
# Tried before any variable, since the variables of one user's processes may differ.
HOST_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")


@dataclass(frozen=True)
class Keys:
    """Two members accept each other if they have a key in common, or if neither has any."""

    values: tuple[bytes, ...] = field(repr=False)
    # Where they came from, for messages.
    source: str


def new_key() -> str:
    return secrets.token_hex(32)


def choose(settings: Settings, from_store: str | None = None) -> Keys:
    """Reads files anew each time: the process may have become another user."""
    if not settings.auth:
        if settings.secret:
            raise ConfigError("auth is off, yet a secret is set; unset one of the two")
        return Keys((), "auth=off")
    if settings.secret:
        return Keys((settings.secret,), "the secret setting")
    if from_store:
        return Keys((from_store.encode(),), "the key that rank 0 put in the store")
    # The home's key serves hosts that share the home, and the host's serves differing homes.
    paths = [path for path in (_home_file(), _host_file()) if path]
    if not paths:
        raise ConfigError(
            "there is nowhere to keep a key file: neither the home folder nor any of "
            f"{', '.join(_host_folders())} can be written to; {ADVICE}"
        )
    return Keys(tuple(map(_read, paths)), " and ".join(map(str, paths)))


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077


def _read(path: Path) -> bytes:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            key = file.read(4096).strip() if stat.S_ISREG(status.st_mode) else b""
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    else:
        if key and _is_private(status):
            return key
        if status.st_uid != os.geteuid():
            problem = f"belongs to another user ({status.st_uid})"
        elif key:
            problem = f"is open to other users (mode {status.st_mode & 0o777:o}, not 600)"
        else:
            problem = "is empty"
    raise ConfigError(
        f"the key file {path} {problem}; run 'rm {shlex.quote(str(path))}' to have a new one "
        f"made, or {ADVICE}"
    )


def _create(path: Path) -> bool:
    """Whether something is at `path` afterwards. Of processes that race, the first wins."""
    # link() publishes a whole file and never replaces one, on NFS too.
    with (
        contextlib.suppress(OSError),
        tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".rdma_transport_draft") as draft,
    ):
        # Some file systems ignore modes or change owners.
        if _is_private(os.fstat(draft.fileno())):
            print(new_key(), file=draft, flush=True)
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    return os.path.lexists(path)


def _home_file() -> Path | None:
    user = os.geteuid()
    try:
        home = Path(os.environ.get("HOME") or pwd.getpwuid(user).pw_dir)
        status = home.stat()
    except (KeyError, OSError):
        return None
    # With HOME=/tmp, any user could take the file's name.
    if not home.is_absolute() or status.st_mode & stat.S_IWOTH:
        return None
    # Under sudo -E, root must neither use nor displace the key of the home's owner.
    path = home / (HOME_FILE if status.st_uid == user else f"{HOME_FILE}.{user}")
    return path if os.path.lexists(path) or _create(path) else None


def _host_folders() -> list[str]:
    named = (os.environ.get(name, "") for name in ("XDG_RUNTIME_DIR", "TMPDIR"))
    return list(dict.fromkeys([*HOST_FOLDERS, *filter(os.path.isabs, named)]))


def host_file_name(user: int, number: int | str = 0) -> str:
    return f"rdma_transport_key.{user}.{number}"


def _is_own_file(path: Path) -> bool:
    try:
        status = path.lstat()
    except OSError:
        return False
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()


def _host_file() -> Path | None:
    """Anyone can write to these folders, so a name that another user has taken is passed over."""
    user, folders = os.geteuid(), list(map(Path, _host_folders()))
    # A key in a later folder was made by a process that cannot write to the earlier ones.
    for folder in reversed(folders):
        with contextlib.suppress(OSError):
            if own := sorted(filter(_is_own_file, folder.glob(host_file_name(user, "*")))):
                return own[0]
    for folder in folders:
        for number in itertools.count():
            path = folder / host_file_name(user, number)
            if not (os.path.lexists(path) or _create(path)):
                break
            if _is_own_file(path):
                return path
    return None
