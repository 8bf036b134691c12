"""Compiles the plug-in for the installed TensorFlow ahead of time, and prints where it is.

It goes into this package's folder, where every user finds it, or else into this user's cache.
"""

import argparse
import sys

from rdma_transport import ConfigError
from rdma_transport.tensorflow import _build

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m rdma_transport.tensorflow", description=__doc__)
    parser.parse_args()
    try:
        print(_build.install(_build.installed_tensorflow()))
    except ConfigError as error:
        sys.exit(f"rdma_transport: {error}")
