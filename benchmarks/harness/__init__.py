"""What the benchmarks share. It builds on the workloads and checks of rdma_transport.bench."""
