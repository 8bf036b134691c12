import sys

from rdma_transport.ps import main

if __name__ == "__main__":
    sys.exit(main())
