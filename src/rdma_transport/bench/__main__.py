"""Entry point of ``python -m rdma_transport.bench``."""

import sys

from rdma_transport.bench import main

if __name__ == "__main__":
    sys.exit(main())
