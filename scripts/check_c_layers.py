"""Checks that each folder of the C core includes only earlier ones, and that the public header
declares nothing of one transport or of CUDA.

Usage: check_c_layers.py [CSRC]
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = ("include", "base", "memory", "transport", "protocol", "payload", "worker")
LAYERS += ("collective", "publish")
PUBLIC_HEADER = "include/rdma_transport.h"

_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|/\*.*?\*/|//[^\n]*', re.DOTALL)
_INCLUDE = re.compile(r'\s*#\s*include\s*["<](.+?)[">]')
_SPECIFIC_NAME = re.compile(r"\w*(?:verbs|ibv_|shm|cuda)\w*", re.IGNORECASE)


def lines_of_code(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered, and without comments."""
    code = _COMMENT.sub(lambda it: it[1] or "\n" * it[0].count("\n"), path.read_text())
    return enumerate(code.split("\n"), 1)


def layer_of_header(name: str, includer: Path, csrc: Path) -> str | None:
    """Looks where the compiler does. None for a system header."""
    for folder in (includer.parent, csrc, csrc / "include"):
        header = (folder / name).resolve()
        if header.is_file() and header.is_relative_to(csrc):
            return header.relative_to(csrc).parts[0]
    return None


def faults(csrc: Path) -> Iterator[str]:
    for path in sorted(csrc.rglob("*.[ch]")):
        layer = path.relative_to(csrc).parts[0]
        if layer not in LAYERS:
            yield f"{path}: {layer} is not one of the layers: {', '.join(LAYERS)}"
            continue
        for number, line in lines_of_code(path):
            include = _INCLUDE.match(line)
            if include and layer_of_header(include[1], path, csrc) in later_than(layer):
                yield f"{path}:{number}: {layer} includes {include[1]}, which is of a later layer"
    for number, line in lines_of_code(csrc / PUBLIC_HEADER):
        for name in _SPECIFIC_NAME.findall(line):
            yield f"{csrc / PUBLIC_HEADER}:{number}: {name} names verbs, shm or CUDA"


def later_than(layer: str) -> tuple[str, ...]:
    return LAYERS[LAYERS.index(layer) + 1 :]


if __name__ == "__main__":
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "csrc"
    sys.exit("\n".join(faults(root.resolve())) or 0)
