"""`rdma-transport NAME`, which does what `python -m rdma_transport.NAME` does."""

import argparse
import importlib
import sys

from rdma_transport import __version__

COMMANDS = ("bench", "doctor", "ps", "softroce")


def main() -> int:
    parser = argparse.ArgumentParser(prog="rdma-transport")
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS, help="each takes --help")
    command = parser.parse_args(sys.argv[1:2]).command
    return int(importlib.import_module(f"rdma_transport.{command}").main(sys.argv[2:]))
