import sys

from rdma_transport.doctor import main

if __name__ == "__main__":
    sys.exit(main())
