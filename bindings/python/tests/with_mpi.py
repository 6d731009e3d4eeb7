"""mpi4py and pmix in one process. The argument names the one that starts first."""

import sys

from harness import client, expect_success, make_info, make_proc, make_string, me
from pmix import *

if sys.argv[1] == "pmix":
    me.update(expect_success(client.init([])))
from mpi4py import MPI

assert client.initialized()
if sys.argv[1] == "mpi":
    me.update(expect_success(client.init([])))
world = MPI.COMM_WORLD
assert world.rank == me["rank"]

expect_success(client.put(PMIX_GLOBAL, "key", make_string(str(world.rank))))
expect_success(client.commit())
expect_success(client.fence([], [make_info(PMIX_COLLECT_DATA)]))
seen = [
    expect_success(client.get(make_proc(rank), "key", []))["value"] for rank in range(world.size)
]
assert seen == world.allgather(str(world.rank))
expect_success(client.finalize([]))

assert client.initialized()
assert world.allreduce(1) == world.size


def repeat_get(*_results):
    client.get_nb(None, "key", [], repeat_get)


# Callbacks are still due when Python exits, and MPI finalizes after that.
repeat_get()
print("ok")
