"""The name under which test_footprint.py imports remote_process."""

from remote_process import LARGE, SMALL, converse, give, take  # noqa: F401
