"""Runs a command on one CPU, as when a host has more members than cores."""

import os
import sys

if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    os.execvp(sys.argv[1], sys.argv[1:])
