"""Exchanges addresses, forms a group, and destructs it although a member has died.

wireup run --keep-going --local-nodes 2 -n 4 python3 survivor.py
"""

import os
import queue
import sys

from pmix import *

client = PMIxClient()
losses = queue.SimpleQueue()


def check_status(status):
    if status != PMIX_SUCCESS:
        sys.exit(client.error_string(status))


def make_flag(key):
    return {"key": key, "value": True, "val_type": PMIX_BOOL}


def get_value(rank, key):
    status, found = client.get({"nspace": me["nspace"], "rank": rank}, key, [])
    check_status(status)
    return found["value"]


def on_loss(handler, code, source, info, results):
    losses.put(next(item["value"] for item in info if item["key"] == PMIX_EVENT_AFFECTED_PROC))
    return PMIX_EVENT_ACTION_COMPLETE, []


status, me = client.init([])
check_status(status)
rank, size = me["rank"], get_value(PMIX_RANK_WILDCARD, PMIX_JOB_SIZE)

check_status(
    client.put(PMIX_GLOBAL, "address", {"value": f"port-{4000 + rank}", "val_type": PMIX_STRING})
)
check_status(client.commit())
check_status(client.fence([], [make_flag(PMIX_COLLECT_DATA)]))
address = get_value((rank + 1) % size, "address")

check_status(client.register_event_handler([PMIX_GROUP_MEMBER_FAILED], [], on_loss)[0])
check_status(client.group_construct("solvers", [], [make_flag(PMIX_GROUP_NOTIFY_TERMINATION)])[0])
if rank == size - 1:
    os._exit(9)
check_status(client.group_destruct("solvers", []))

print(f"rank {rank}: next is at {address}, outlived rank {losses.get()['rank']}")
check_status(client.finalize([]))
