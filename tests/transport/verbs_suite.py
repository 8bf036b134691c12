"""Builds the transport suite with verbs. Run it on the host first: a guest compiles slowly."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

from support.c_programs import CORE, FLAGS, ROOT, suite_sources

HERE = Path(__file__).resolve().parent
BUILT = ROOT / "build" / "transport_suite"


def program(folder):
    """The one in BUILT if it is up to date, or else a new one in `folder`."""
    sources = suite_sources("verbs")
    headers = sorted([*CORE.rglob("*.h"), *HERE.glob("*.h"), *ROOT.glob("tests/support/*.h")])
    name = hashlib.sha256(b"".join(path.read_bytes() for path in sources + headers)).hexdigest()
    if (BUILT / name).exists():
        return BUILT / name
    folder.mkdir(parents=True, exist_ok=True)
    environment = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
    command = ["gcc", *FLAGS, *sources, "-lm", "-ldl", "-o", folder / name]
    subprocess.run(command, check=True, env=environment)
    return folder / name


if __name__ == "__main__":
    current = program(BUILT)
    for path in set(BUILT.iterdir()) - {current}:
        path.unlink()
