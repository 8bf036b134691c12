import re
import sys
from pathlib import Path

import pytest

from support.namespaces import output_of

pytestmark = [pytest.mark.framework, pytest.mark.slow, pytest.mark.timeout(300)]

HERE = Path(__file__).parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]

FAIL_WITH_WORK_PENDING = """
import rdma_transport.torch, torch, torch.distributed as dist
dist.init_process_group("rdma")
dist.all_reduce(ones := torch.ones(1_000_000, dtype=torch.int32))
print("the total is", int(ones.sum()))
dist.barrier()
if dist.get_rank() == 0:
    dist.all_reduce(torch.ones(3), async_op=True).get_future().then(print)
    {ending}("a fault of the program's")
dist.recv(torch.ones(1), 0)
"""


def test_ddp_fsdp2_and_a_pipeline_give_the_gradients_of_one_process(node):
    status, printed = output_of(node.start(*TORCHRUN, HERE / "three_ways.py"), 280)
    assert status == 0, printed
    for name in ("DDP", "DDP beside Gloo", "FSDP2", "1F1B", "sparse DDP"):
        assert sorted(re.findall(rf"^{name} agrees on rank (\d)", printed, re.M)) == ["0", "1"]


def test_the_example_learns(node):
    example = HERE.parents[1] / "examples" / "torch_ddp.py"
    status, printed = output_of(node.start(*TORCHRUN, example), 280)
    assert status == 0, printed
    losses = [float(it) for it in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < losses[0] / 10


@pytest.mark.parametrize("ending", ["raise ValueError", "raise SystemExit"])
def test_across_hosts_an_exception_ends_a_program_that_has_work_pending(site, ending):
    switch, processes = site.switch(), []
    for rank in range(2):
        host = site.host(f"node{rank}")
        switch.plug(host, "eth0", f"192.0.2.{rank + 1}/24")
        master = {"MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500"}
        environment = {**master, "WORLD_SIZE": "2", "RANK": str(rank)}
        command = [sys.executable, "-c", FAIL_WITH_WORK_PENDING.format(ending=ending)]
        processes.append(host.start(*command, environment=environment))
    (first, its_words), (second, other_words) = map(output_of, processes)
    assert (first, second) == (1, 1), its_words + other_words
    assert "the total is 2000000" in its_words and "the total is 2000000" in other_words
    assert "a fault of the program's" in its_words
    assert re.search("DistBackendError: .* rank:0 is lost", other_words)
