"""A resource manager for one of two nodes, whose number is the argument, and its ranks and tool.

The namespaces "red" and "blue" span both nodes, and "green" has one rank on the second node.
"""

import collections
import os
import queue
import signal
import subprocess
import sys
import time
from pathlib import Path

from harness import client, expect_success, index_by_key, make_info, make_string
from pmix import *

HOSTS = ["n0", "n1"]
RANKS_BY_HOST = {"red": ["0", "1"], "blue": ["1", "0"], "green": ["", "0"]}
WILDCARDS = [{"nspace": name, "rank": PMIX_RANK_WILDCARD} for name in RANKS_BY_HOST]
MEMBERS = [("blue", 0), ("blue", 1), ("green", 0), ("red", 0), ("red", 1)]
PROCS = [{"nspace": name, "rank": rank} for name, rank in MEMBERS]


def wait_for_file(path):
    while not path.exists():
        time.sleep(0.01)
    return path.read_bytes()


def get_value(proc, key):
    return expect_success(client.get(proc, key, []))["value"]


def exchange_values(me, round_name, run_collective):
    expect_success(client.put(PMIX_GLOBAL, "name", make_string(f"{round_name}{me}")))
    expect_success(client.put(PMIX_INTERNAL, "secret", make_string("")))
    expect_success(client.commit())
    expect_success(run_collective())
    for proc in PROCS:
        assert get_value(proc, "name") == f"{round_name}{proc}"
        assert proc == me or client.get(proc, "secret", [make_info(PMIX_OPTIONAL)])[0] != 0
    expect_success(client.fence(WILDCARDS, []))


def check_timeout_and_order(me):
    # One rank is late, and only its own namespace has a timeout.
    timeout = [make_info(PMIX_TIMEOUT, 1, PMIX_INT)] if me["nspace"] == "red" else []
    if me == PROCS[4]:
        wait_for_file(Path("timed-out"))
    assert client.group_construct("all", WILDCARDS, timeout)[0] == PMIX_ERR_TIMEOUT
    Path("timed-out").touch()
    statuses = queue.SimpleQueue()
    for _ in range(8):
        expect_success(client.fence_nb(WILDCARDS, [], lambda status, _: statuses.put(status)))
    assert [statuses.get() for _ in range(8)] == [PMIX_SUCCESS] * 8


def check_late_node(me):
    # This host ignores timeouts, so its fence succeeds when the second node arrives.
    pair, timeout = [PROCS[2], PROCS[3]], [make_info(PMIX_TIMEOUT, 1, PMIX_INT)]
    if me == PROCS[2]:
        wait_for_file(Path("first-node-timed-out"))
    if me in pair:
        assert client.fence(pair, timeout if me == PROCS[3] else []) == PMIX_ERR_TIMEOUT
        Path("first-node-timed-out").touch()
        # Fences with and without a confirmation stay matched.
        statuses = queue.SimpleQueue()
        for index in range(6):
            directives = [make_info(PMIX_TIMEOUT, 600, PMIX_INT)] * (index % 3 == pair.index(me))
            expect_success(client.fence_nb(pair, directives, lambda code, _: statuses.put(code)))
        assert [statuses.get() for _ in range(6)] == [PMIX_SUCCESS] * 6


def use_credentials(me):
    assert os.environ["UCX_TLS"] == "self"
    credential = expect_success(client.get_credential([]))
    assert credential["bytes"] == b"\0red"
    owner = index_by_key(expect_success(client.validate_credential(credential, [])))
    assert (owner[PMIX_USERID], owner[PMIX_PROCID]) == (1234, me)
    assert client.validate_credential(b"forged", [])[0] == PMIX_ERR_INVALID_CRED


def use_services(me):
    expect_success(client.publish([make_info("port", "7", PMIX_STRING)]))
    [found] = expect_success(client.lookup([{"key": "port"}], []))
    assert (found["value"], found["proc"]) == ("7", me)
    expect_success(client.register_event_handler([PMIX_EVENT_NODE_DOWN], [], print))
    query = {"keys": [PMIX_FABRIC_DEVICES]}
    query["qualifiers"] = [make_info(PMIX_HOSTNAME, os.uname().nodename, PMIX_STRING)]
    [devices] = expect_success(client.query([query]))
    names = [index_by_key(device["value"]["array"]) for device in devices["value"]["array"]]
    assert "mlx5_0" in [fields[PMIX_FABRIC_DEVICE_NAME] for fields in names]
    uri = get_value(me, PMIX_SERVER_URI)
    subprocess.run([sys.executable, __file__, "tool", uri], check=True)


def run_rank():
    me = expect_success(client.init([]))
    collect = [make_info(PMIX_COLLECT_DATA)]
    exchange_values(me, "fence", lambda: client.fence(WILDCARDS, collect))
    exchange_values(me, "connect", lambda: client.connect(PROCS, []))
    assert get_value(PROCS[0], PMIX_HOSTNAME) == "n1" and get_value(PROCS[2], PMIX_JOB_SIZE) == 1
    expect_success(client.disconnect(PROCS, []))
    check_timeout_and_order(me)
    check_late_node(me)

    group = index_by_key(expect_success(client.group_construct("all", WILDCARDS, [])))
    assert group[PMIX_GROUP_MEMBERSHIP]["array"] == PROCS
    context = str(group[PMIX_GROUP_CONTEXT_ID])
    expect_success(client.put(PMIX_GLOBAL, "context", make_string(context)))
    expect_success(client.commit())
    expect_success(client.fence([{"nspace": "all", "rank": PMIX_RANK_WILDCARD}], collect))
    assert all(
        get_value({"nspace": "all", "rank": rank}, "context") == context for rank in range(5)
    )
    assert client.group_leave("all", []) == PMIX_ERR_NOT_SUPPORTED
    if me == PROCS[3]:
        use_services(me)
        use_credentials(me)
    if me == PROCS[1]:
        assert client.get_credential([])[0] == PMIX_ERR_NO_PERMISSIONS
    if me != PROCS[2]:
        assert client.group_destruct("all", []) == PMIX_ERR_LOST_CONNECTION
    expect_success(client.finalize([]))


def run_tool(uri):
    tool = PMIxTool()
    expect_success(tool.init([make_info(PMIX_SERVER_URI, uri, PMIX_STRING)]))
    expect_success(tool.job_control([PROCS[3]], [make_info(PMIX_JOB_CTRL_PAUSE)]))
    expect_success(tool.iof_push([PROCS[3]], b"input", []))
    unknown = {"nspace": "other", "rank": 0}
    assert tool.iof_push([unknown], b"input", []) == PMIX_ERR_NO_PERMISSIONS
    parent = make_info(PMIX_PARENT_ID, PROCS[0], PMIX_PROC)
    assert (
        tool.spawn([], [{"cmd": "app", "maxprocs": 1, "info": [parent]}])[0]
        == PMIX_ERR_NO_PERMISSIONS
    )
    expect_success(tool.finalize())


def build_upcalls(node, calls):
    fence_counts, published = collections.Counter(), []

    def fence(arguments):
        members = ",".join(f"{proc['nspace']}.{proc['rank']}" for proc in arguments["procs"])
        fence_counts[members] += 1
        paths = [Path(f"{members}-{fence_counts[members]}-{host}") for host in HOSTS]
        partial = Path(f"{paths[node]}-partial")
        partial.write_bytes(arguments["data"])
        partial.rename(paths[node])
        return PMIX_SUCCESS, b"".join(map(wait_for_file, paths))

    def publish(arguments):
        published.append({"proc": arguments["proc"], **arguments["directives"][0]})
        return PMIX_SUCCESS

    def get_credential(arguments):
        if arguments["source"]["nspace"] != "red":
            return PMIX_ERR_NO_PERMISSIONS, None, None
        return PMIX_SUCCESS, {"bytes": b"\0red", "size": 4}, []

    def validate_credential(arguments):
        if arguments["credential"]["bytes"] != b"\0red":
            return PMIX_ERR_INVALID_CRED, None
        owner = make_info(PMIX_PROCID, arguments["source"], PMIX_PROC)
        return PMIX_SUCCESS, [owner, make_info(PMIX_USERID, 1234, PMIX_UINT32)]

    def record(name, select):
        return lambda arguments: calls.put((name, select(arguments))) or PMIX_SUCCESS

    return {
        "fencenb": fence,
        "getcredential": get_credential,
        "validatecredential": validate_credential,
        "publish": publish,
        "lookup": lambda _arguments: (PMIX_SUCCESS, published),
        "clientfinalized": lambda _proc: PMIX_SUCCESS,
        "registerevents": record("events", lambda arguments: arguments["codes"]),
        "jobcontrol": record("control", lambda arguments: arguments["targets"]),
        "pushstdin": record("input", lambda arguments: arguments["payload"]["bytes"]),
    }


def forward_variable(server, name):
    """Passes UCX_TLS to the ranks of the namespace `name` only through the library."""
    os.environ["UCX_TLS"] = "self"
    assert expect_success(server.setup_application(name, [])) == []
    infos = expect_success(server.setup_application(name, [make_info(PMIX_SETUP_APP_ENVARS)]))
    del os.environ["UCX_TLS"]
    expect_success(server.setup_local_support(name, infos))


def check_dmodex(server, node):
    data, size = expect_success(server.dmodex_request({"nspace": "red", "rank": node}))
    assert size == len(data) and b"name" in data and b"secret" not in data
    assert server.dmodex_request({"nspace": "other", "rank": 0}, {}) == (
        PMIX_ERR_NOT_FOUND,
        (b"", 0),
    )


def run_host(node):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    server, calls, processes = PMIxServer(), queue.SimpleQueue(), []
    expect_success(server.init([], build_upcalls(node, calls)))
    # A daemon may close its standard input, whose number the library's next descriptor then gets.
    os.close(0)
    expect_success(server.deliver_inventory(expect_success(server.collect_inventory([])), []))
    for name, ranks in RANKS_BY_HOST.items():
        hosts = [host for host, rank in zip(HOSTS, ranks) if rank]
        node_map = expect_success(server.generate_regex(hosts))
        proc_map = expect_success(server.generate_ppn([rank for rank in ranks if rank]))
        maps = [(PMIX_NODE_MAP, node_map), (PMIX_PROC_MAP, proc_map)]
        info = [make_info(key, value, PMIX_REGEX) for key, value in maps]
        expect_success(server.register_nspace(name, len(ranks[node]), info))
        if ranks[node]:
            forward_variable(server, name)
            proc, environment = {"nspace": name, "rank": int(ranks[node])}, dict(os.environ)
            expect_success(server.register_client(proc, os.getuid(), os.getgid()))
            # No rank can have ended, and the start of an agent must not look like such an end.
            assert signal.SIGCHLD not in signal.sigpending()
            expect_success(server.setup_fork(proc, environment))
            argv = [sys.executable, __file__, "rank"]
            processes.append(subprocess.Popen(argv, env=environment, stdin=subprocess.DEVNULL))
    check_dmodex(server, node)
    assert [process.wait() for process in processes] == [0] * len(processes)
    expect_success(server.finalize())
    expected = [("events", [PMIX_EVENT_NODE_DOWN]), ("control", [PROCS[3]]), ("input", b"input")]
    assert [calls.get() for _ in range(calls.qsize())] == (expected if node == 0 else [])
    print("ok")


if sys.argv[1] == "rank":
    run_rank()
elif sys.argv[1] == "tool":
    run_tool(sys.argv[2])
else:
    run_host(int(sys.argv[1]))
