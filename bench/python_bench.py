"""Times fence, get and destruct with the installed pmix module, and prints the medians."""

import statistics
import sys
import time

from pmix import *

client = PMIxClient()
status, my_proc = client.init([])
assert status == PMIX_SUCCESS, status
job = {"nspace": my_proc["nspace"], "rank": PMIX_RANK_WILDCARD}
size = client.get(job, PMIX_JOB_SIZE, [])[1]["value"]
all_procs = [{"nspace": my_proc["nspace"], "rank": rank} for rank in range(size)]


def measure_call(name, call, prepare=lambda iteration: None):
    times = []
    for iteration in range(int(sys.argv[1])):
        prepare(iteration)
        start = time.perf_counter()
        status = call(iteration)
        times.append(time.perf_counter() - start)
        if status != PMIX_SUCCESS:
            break
    if my_proc["rank"] == 0:
        median = f"{statistics.median(times) * 1e6:.2f} us"
        print(name, median if status == PMIX_SUCCESS else f"fails with {status}", flush=True)


client.put(PMIX_GLOBAL, "address", {"value": "x" * 64, "val_type": PMIX_STRING})
client.commit()
client.fence([job], [{"key": PMIX_COLLECT_DATA, "value": True, "val_type": PMIX_BOOL}])
measure_call("fence", lambda iteration: client.fence([job], []))
measure_call("get", lambda iteration: client.get(all_procs[iteration % size], "address", [])[0])
measure_call(
    "destruct",
    lambda iteration: client.group_destruct(f"g{iteration}", []),
    lambda iteration: client.group_construct(f"g{iteration}", all_procs, []),
)
client.finalize([])
