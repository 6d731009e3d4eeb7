"""Each family of calls, in its blocking and its _nb form, with three ranks."""

import os
import sys

from harness import (
    call_nonblocking,
    client,
    expect_success,
    index_by_key,
    make_info,
    make_proc,
    make_string,
    me,
    run_scenario,
    subscribe_to_events,
)
from pmix import *


def list_test_values():
    proc = make_proc(7)
    device = {"uuid": "fab://1", "osname": "mlx5_0", "type": PMIX_DEVTYPE_GPU}
    state = {"pid": 5, "exitcode": -1, "state": PMIX_PROC_STATE_RUNNING}
    return [
        (PMIX_BOOL, False),
        (PMIX_BYTE, 255),
        (PMIX_STRING, "héllo"),
        (PMIX_STRING, "\udcff"),
        (PMIX_STRING, None),
        (PMIX_SIZE, 2**64 - 1),
        (PMIX_INT8, -128),
        (PMIX_INT64, -(2**63)),
        (PMIX_UINT16, 65535),
        (PMIX_FLOAT, 0.5),
        (PMIX_DOUBLE, 0.1),
        (PMIX_STATUS, PMIX_ERR_TIMEOUT),
        (PMIX_PROC_RANK, PMIX_RANK_WILDCARD),
        (PMIX_PROC_NSPACE, "job"),
        (PMIX_PROC, proc),
        (PMIX_SCOPE, PMIX_LOCAL),
        (PMIX_DATA_RANGE, PMIX_RANGE_SESSION),
        (PMIX_PERSIST, PMIX_PERSIST_APP),
        (PMIX_BYTE_OBJECT, {"bytes": b"\0\xff" * 100_000, "size": 200_000}),
        (PMIX_BYTE_OBJECT, {"bytes": b"", "size": 0}),
        (PMIX_TIMEVAL, {"sec": 1, "usec": 2}),
        (PMIX_ENVAR, {"envar": "PATH", "value": "/bin", "separator": ":"}),
        (PMIX_PROC_INFO, {"proc": proc, "hostname": "h", "executable": "e", **state}),
        (PMIX_DEVICE_DIST, {**device, "mindist": 1, "maxdist": 2}),
        (PMIX_DATA_ARRAY, {"type": PMIX_UINT32, "array": [1, 2]}),
        (PMIX_DATA_ARRAY, {"type": PMIX_VALUE, "array": [make_string("a")]}),
        (PMIX_DATA_ARRAY, {"type": PMIX_INFO, "array": [make_info("k", flags=PMIX_INFO_REQD)]}),
    ]


def test_modex():
    next_proc = make_proc((me["rank"] + 1) % 3)
    cases = [{"value": value, "val_type": val_type} for val_type, value in list_test_values()]
    for number, case in enumerate(cases):
        expect_success(client.put(PMIX_GLOBAL, f"k{number}", case))
    expect_success(client.commit())
    expect_success(client.fence([], [make_info(PMIX_COLLECT_DATA)]))
    for number, case in enumerate(cases):
        assert expect_success(client.get(next_proc, f"k{number}", [])) == case, case
        assert (
            expect_success(call_nonblocking(client.get_nb, next_proc, f"k{number}".encode(), None))
            == case
        ), case

    expect_success(client.put(PMIX_GLOBAL, "uncollected", make_string(str(me["rank"]))))
    expect_success(client.commit())
    expect_success(call_nonblocking(client.fence_nb, None, None))
    assert expect_success(client.get(next_proc, "uncollected", [])) == make_string(
        str(next_proc["rank"])
    )
    assert (
        expect_success(client.get(next_proc, "k0", [make_info(PMIX_GET_REFRESH_CACHE)])) == cases[0]
    )
    assert expect_success(client.get(None, "k0", [make_info(PMIX_GET_POINTER_VALUES)])) == cases[0]
    assert client.get(next_proc, "absent", [make_info(PMIX_OPTIONAL)]) == (PMIX_ERR_NOT_FOUND, None)
    expect_success(client.store_internal(next_proc, "note", make_string("local")))
    assert expect_success(client.get(next_proc, "note", [])) == make_string("local")
    assert me in expect_success(client.resolve_peers(None, me["nspace"]))
    assert expect_success(client.get(None, PMIX_HOSTNAME, []))["value"] in expect_success(
        client.resolve_nodes(None)
    )
    expect_success(client.init([make_info(PMIX_EMBED_BARRIER)]))
    expect_success(client.finalize([make_info(PMIX_EMBED_BARRIER)]))


def test_groups():
    all_procs = [make_proc(rank) for rank in range(3)]
    formed = index_by_key(expect_success(client.group_construct("mygroup", all_procs, [])))
    assert formed[PMIX_GROUP_MEMBERSHIP] == {"type": PMIX_PROC, "array": all_procs}
    expect_success(client.group_destruct("mygroup", []))
    assert client.group_destruct("mygroup", []) == PMIX_ERR_NOT_FOUND
    assert client.group_destruct("x" * 256, []) == PMIX_ERR_BAD_PARAM
    assert client.group_destruct_nb("mygroup", [], sys.exit) == PMIX_ERR_NOT_FOUND

    assert (
        index_by_key(expect_success(call_nonblocking(client.group_construct_nb, "g", [], [])))[
            PMIX_GROUP_ID
        ]
        == "g"
    )
    leave_or_destruct = client.group_leave_nb if me["rank"] == 2 else client.group_destruct_nb
    expect_success(call_nonblocking(leave_or_destruct, "g", []))

    invitations = subscribe_to_events(PMIX_GROUP_INVITED)
    if me["rank"] == 0:
        formed = expect_success(client.group_invite("invited", all_procs, []))
    else:
        formed = expect_success(
            client.group_join("invited", invitations.get()[0], PMIX_GROUP_ACCEPT, [])
        )
    assert index_by_key(formed)[PMIX_GROUP_MEMBERSHIP]["array"] == all_procs
    expect_success(client.group_destruct("invited", []))

    if me["rank"] == 0:
        added = {"type": PMIX_PROC, "array": all_procs[1:]}
        formed = client.group_construct(
            "extended", [me], [make_info(PMIX_GROUP_ADD_MEMBERS, added, PMIX_DATA_ARRAY)]
        )
    elif me["rank"] == 1:
        formed = client.group_await("extended", [])
    else:
        formed = call_nonblocking(client.group_await_nb, "extended", [])
    assert index_by_key(expect_success(formed))[PMIX_GROUP_MEMBERSHIP]["array"] == all_procs
    expect_success(client.group_destruct("extended", []))


def test_early_join():
    leader, everyone = make_proc(0), [make_proc(PMIX_RANK_WILDCARD)]
    if me["rank"] == 0:
        client.get(make_proc(1), "timed out", [make_info(PMIX_TIMEOUT, 0, PMIX_INT)])
        expect_success(client.group_invite("late", everyone, [make_info(PMIX_GROUP_OPTIONAL)]))
    elif me["rank"] == 1:
        timeout = [make_info(PMIX_TIMEOUT, 1, PMIX_INT)]
        assert client.group_join("never", leader, PMIX_GROUP_ACCEPT, timeout)[0] == PMIX_ERR_TIMEOUT
        expect_success(client.put(PMIX_GLOBAL, "timed out", make_string("")))
        expect_success(client.commit())
        group = index_by_key(
            expect_success(client.group_join("late", leader, PMIX_GROUP_ACCEPT, []))
        )
        assert group[PMIX_GROUP_MEMBERSHIP]["array"] == [leader, me]
    else:
        expect_success(client.group_join("late", leader, PMIX_GROUP_DECLINE, []))
    if me["rank"] > 0:
        assert client.group_join("never", leader, PMIX_GROUP_ACCEPT, [])[0] == PMIX_ERR_NOT_FOUND


def test_events():
    code, seen = PMIX_EXTERNAL_ERR_BASE - 1, []

    def first(handler, _code, _source, _details, _results):
        seen.append(handler)
        return PMIX_EVENT_PARTIAL_ACTION_TAKEN, [make_info("passed", 4, PMIX_INT)]

    def second(_handler, _code, _source, _details, results):
        seen.append(index_by_key(results).get("passed"))

    ids = [
        expect_success(client.register_event_handler([code], None, handler))
        for handler in (first, second)
    ]
    last = subscribe_to_events(code)
    expect_success(client.fence([], []))
    if me["rank"] == 1:
        expect_success(
            client.notify_event(
                code, me, PMIX_RANGE_NAMESPACE, [make_info("why", "so", PMIX_STRING)]
            )
        )
    assert last.get() == (make_proc(1), {"why": "so"})
    expect_success(client.deregister_event_handler(ids[0]))
    expect_success(call_nonblocking(client.deregister_event_handler, ids[1]))
    expect_success(call_nonblocking(client.notify_event, code, None, PMIX_RANGE_PROC_LOCAL, []))
    assert last.get() == (me, {})
    assert seen == [ids[0], 4]


def test_services():
    own_key = f"port{me['rank']}"
    expect_success(client.publish([make_info(own_key, me["rank"], PMIX_INT)]))
    expect_success(client.fence([], []))
    found = {"proc": make_proc(2), "key": "port2", "value": 2, "val_type": PMIX_INT}
    status, (absent, present) = client.lookup([{"key": "absent"}, {"key": "port2"}], [])
    assert (status, absent["val_type"], present) == (PMIX_ERR_PARTIAL_SUCCESS, PMIX_UNDEF, found)
    assert expect_success(call_nonblocking(client.lookup_nb, ["port2"], [])) == [found]
    expect_success(client.connect([], []))
    expect_success(call_nonblocking(client.disconnect_nb, [], []))
    expect_success(client.unpublish([own_key], []))
    assert client.lookup([{"key": own_key}], []) == (PMIX_ERR_NOT_FOUND, [])

    table = {"keys": [PMIX_QUERY_PROC_TABLE]}
    table["qualifiers"] = [make_info(PMIX_NSPACE, me["nspace"], PMIX_STRING)]
    rows = index_by_key(expect_success(client.query([table])))[PMIX_QUERY_PROC_TABLE]["array"]
    assert rows[me["rank"]]["pid"] == os.getpid()
    credential = expect_success(client.get_credential([]))
    assert (
        index_by_key(expect_success(client.validate_credential(credential, [])))[PMIX_USERID]
        == os.geteuid()
    )
    assert call_nonblocking(client.get_credential_nb, [])[1]["size"] == credential["size"]

    if me["rank"] == 0:
        app = {
            "cmd": sys.executable,
            "argv": [sys.executable, __file__, "run_spawned_child"],
            "maxprocs": 1,
        }
        namespace = expect_success(client.spawn([], [app]))
        [greeting] = expect_success(
            client.lookup([{"key": "greeting"}], [make_info(PMIX_WAIT, 0, PMIX_INT)])
        )
        assert greeting["proc"] == {"nspace": namespace, "rank": 0}
    expect_success(client.fence([], []))


def run_spawned_child():
    expect_success(
        client.publish(
            [make_info("greeting"), make_info(PMIX_PERSISTENCE, PMIX_PERSIST_INDEF, PMIX_PERSIST)]
        )
    )


def test_distances():
    expect_success(client.load_topology())
    assert expect_success(client.get_cpuset(PMIX_CPUBIND_PROCESS))["cpus"] == sorted(
        os.sched_getaffinity(0)
    )
    cpus = expect_success(client.parse_cpuset_string("hwloc:0-1"))
    assert cpus == {"source": "hwloc", "cpus": [0, 1]}
    adapters = [make_info(PMIX_DEVICE_TYPE, PMIX_DEVTYPE_OPENFABRICS, PMIX_DEVTYPE)]
    rows = expect_success(client.compute_distances(cpus, adapters))
    assert {row["type"] for row in rows} == {PMIX_DEVTYPE_OPENFABRICS}
    assert len({row["mindist"] for row in rows}) > 1
    assert (
        expect_success(call_nonblocking(client.compute_distances_nb, {"cpus": ["0-1"]}, adapters))
        == rows
    )
    shared = expect_success(client.get_relative_locality("hwloc:SK0:CR0", "hwloc:SK0:CR1"))
    assert shared == [PMIX_LOCALITY_SHARE_PACKAGE, PMIX_LOCALITY_SHARE_NODE]


run_scenario(globals())
