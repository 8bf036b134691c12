"""The one script that every launcher runs: each member passes a tensor to the next."""

import os

import numpy as np

import rdma_transport as rt

me = rt.init()
before, after = (me.rank - 1) % me.size, (me.rank + 1) % me.size
rt.send("ring", np.full(1 << 18, me.rank), dst=after)
(value,) = np.unique(rt.recv("ring", src=before))
link = rt.stats()["peers"][me.members[before]]["transport"]
# In one write, so that the members' lines do not mix.
os.write(1, f"ring: {me.name} of {me.size} got {value} over {link}\n".encode())
