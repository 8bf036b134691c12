"""Over RDMA, large shards go from their memory to their memory."""

import numpy as np
import pytest

import rdma_transport as rt
from support import assert_same, pattern
from support.traffic import lacks_locked_memory


@pytest.mark.verbs
@pytest.mark.parametrize("link", ["verbs"])
@pytest.mark.parametrize(
    "columns", [slice(0, 1 << 20), slice(1 << 18, 3 << 18)], ids=["rows", "columns"]
)
def test_large_shards_are_not_staged(members, columns):
    *trainers, reader = members(3)
    # Each part is over 1 MiB, from which every device registers rather than copies.
    whole = pattern(8 << 20).reshape(8, 1 << 20)
    halves = [rt.Shard(whole[it : it + 4], (it, 0), whole.shape) for it in (0, 4)]
    out = rt.Shard(np.zeros_like(whole[1:, columns]), (1, columns.start), whole.shape)
    for trainer, half in zip(trainers, halves, strict=True):
        trainer.publish("w", {"w": half})
    reader.fetch("w", [0, 1], out={"w": out})
    assert_same(out.tensor, whole[1:, columns])
    if lacks_locked_memory("verbs"):
        return
    for member in (*trainers, reader):
        assert sum(it["bytes_staged"] for it in member.stats()["peers"].values()) < 4096
