"""A debugger for the launcher whose process ID is given, or for one that it starts.

The same file is the debugger's application and its daemons.
"""

import os
import queue
import sys
import threading
import time
from pathlib import Path

from harness import client, expect_success, make_info, subscribe_to_events
from pmix import *

tool = PMIxTool()


def make_app(role, rank_count, *directives):
    argv = [sys.executable, __file__, role]
    return {"cmd": argv[0], "argv": argv, "maxprocs": rank_count, "info": directives}


def spawn(role, rank_count, *directives):
    name = expect_success(tool.spawn(directives, [make_app(role, rank_count)]))
    return {"nspace": name, "rank": PMIX_RANK_WILDCARD}


def list_pids(job, key):
    query = {"keys": [key], "qualifiers": [make_info(PMIX_NSPACE, job["nspace"], PMIX_STRING)]}
    return [row["pid"] for row in expect_success(tool.query([query]))[0]["value"]["array"]]


def run_application():
    me = expect_success(client.init([]))
    Path(f"started-{me['nspace']}-{me['rank']}").touch()
    print(len(sys.stdin.read()))
    expect_success(client.finalize([]))


def run_daemon():
    me = expect_success(tool.init([]))
    target = expect_success(tool.get(me, PMIX_DEBUG_TARGET, []))["value"]
    job_ends = subscribe_to_events(PMIX_EVENT_JOB_END)
    assert len(list_pids(target, PMIX_QUERY_LOCAL_PROC_TABLE)) == 2
    assert not list(Path().glob("started-*"))
    expect_success(tool.fence([], []))
    if me["rank"] == 0:
        recipients = [make_info(PMIX_EVENT_CUSTOM_RANGE, target, PMIX_PROC)]
        expect_success(tool.notify_event(PMIX_DEBUGGER_RELEASE, me, PMIX_RANGE_CUSTOM, recipients))
    assert job_ends.get()[0] == target
    expect_success(tool.finalize())


def run_debugger(launcher_pid):
    expect_success(tool.init([make_info(PMIX_SERVER_PIDINFO, launcher_pid, PMIX_PID)]))
    [support] = expect_success(tool.query([{"keys": [PMIX_QUERY_DEBUG_SUPPORT]}]))
    assert PMIX_DEBUG_STOP_IN_INIT in support["value"].split(",")
    stop, with_input = make_info(PMIX_DEBUG_STOP_IN_INIT), make_info(PMIX_FWD_STDIN)
    job = spawn(
        "application", 0, stop, with_input, make_info(PMIX_MAPBY, "ppr:2:node", PMIX_STRING)
    )
    assert subscribe_to_events(PMIX_READY_FOR_DEBUG).get()[0] == job
    assert len(set(list_pids(job, PMIX_QUERY_PROC_TABLE))) == 4

    output, reader = queue.SimpleQueue(), {**job, "rank": 0}
    pull = tool.iof_pull([reader], PMIX_FWD_STDOUT_CHANNEL, [], lambda *call: output.put(call[3]))
    # The stopped rank reads nothing, which must not block the debugger's other calls.
    arguments = [reader], bytes(3_000_000), [make_info(PMIX_IOF_COMPLETE)]
    writer = threading.Thread(target=tool.iof_push, args=arguments)
    writer.start()
    target = make_info(PMIX_DEBUG_TARGET, job, PMIX_PROC)
    daemons = spawn("daemon", 0, target, make_info(PMIX_DEBUG_DAEMONS_PER_NODE, 1, PMIX_UINT16))
    assert len(list_pids(daemons, PMIX_QUERY_PROC_TABLE)) == 2
    assert tool.iof_push([{**daemons, "rank": 0}], b"text", []) == PMIX_ERR_IOF_FAILURE
    writer.join()
    assert output.get()["bytes"].startswith(b"3000000")
    expect_success(tool.iof_deregister(expect_success(pull), []))
    job_ends = subscribe_to_events(PMIX_EVENT_JOB_END)
    assert [job_ends.get()[0] for _ in range(2)] == [job, daemons]

    # This rank continues, and its input ends, when the debugger detaches.
    spawn("application", 1, stop, with_input)
    expect_success(tool.finalize())


def print_placement(process, me, role):
    host = expect_success(process.get(me, PMIX_HOSTNAME, []))["value"]
    is_bound = process.get(me, PMIX_LOCALITY_STRING, [])[0] == PMIX_SUCCESS
    is_daemon = process.get(me, PMIX_DEBUGGER_DAEMONS, [])[0] == PMIX_SUCCESS
    assert is_daemon == (role == "daemon")
    size = expect_success(process.get(me, PMIX_JOB_SIZE, []))["value"]
    print(f"{me['rank']} of {size}: {role} on {host}, {'bound' if is_bound else 'unbound'}")


def run_cospawned_application():
    me = expect_success(client.init([]))
    assert Path(f"released-{me['nspace']}").exists()
    print_placement(client, me, "application")
    expect_success(client.finalize([]))


def run_cospawned_daemon():
    me = expect_success(tool.init([]))
    assert tool.get(me, PMIX_DEBUG_TARGET, [])[0] == PMIX_ERR_NOT_FOUND
    assert tool.get(me, PMIX_DEBUG_STOP_IN_INIT, [])[0] == PMIX_ERR_NOT_FOUND
    print_placement(tool, me, "daemon")
    while not Path(f"ready-{me['nspace']}").exists():
        time.sleep(0.01)
    Path(f"released-{me['nspace']}").touch()
    recipients = [make_info(PMIX_EVENT_CUSTOM_RANGE, {**me, "rank": PMIX_RANK_WILDCARD}, PMIX_PROC)]
    expect_success(tool.notify_event(PMIX_DEBUGGER_RELEASE, me, PMIX_RANGE_CUSTOM, recipients))
    expect_success(tool.finalize())


def cospawn_daemons(launcher_pid):
    expect_success(tool.init([make_info(PMIX_SERVER_PIDINFO, launcher_pid, PMIX_PID)]))
    [support] = expect_success(tool.query([{"keys": [PMIX_QUERY_SPAWN_SUPPORT]}]))
    assert PMIX_COSPAWN_APP in support["value"].split(",")
    ready_events = subscribe_to_events(PMIX_READY_FOR_DEBUG)
    job_ends = subscribe_to_events(PMIX_EVENT_JOB_END)
    stop, are_daemons = make_info(PMIX_DEBUG_STOP_IN_INIT), make_info(PMIX_DEBUGGER_DAEMONS)
    mapping = [
        make_info(PMIX_MAPBY, "ppr:2:node", PMIX_STRING),
        make_info(PMIX_BINDTO, "hwthread:overload-allowed", PMIX_STRING),
    ]
    per_proc = make_info(PMIX_DEBUG_DAEMONS_PER_PROC, 1, PMIX_UINT16)
    on_last_host = make_info(PMIX_HOST, "n2", PMIX_STRING)
    unbound = make_info(PMIX_BINDTO, "none", PMIX_STRING)

    def make_target(*arguments):
        return make_app("cospawned-application", *arguments)

    def make_daemons(*arguments):
        return make_app("cospawned-daemon", *arguments)

    for directives, apps in [
        (
            [make_info(PMIX_COSPAWN_APP), *mapping],
            [make_target(4, stop), make_daemons(2, are_daemons, unbound)],
        ),
        (
            [stop, *mapping],
            [make_daemons(0, make_info(PMIX_COSPAWN_APP), per_proc), make_target(2, on_last_host)],
        ),
    ]:
        name = expect_success(tool.spawn(directives, apps))
        assert ready_events.get()[0]["nspace"] == name
        Path(f"ready-{name}").touch()
        source, details = job_ends.get()
        assert (source["nspace"], details[PMIX_JOB_TERM_STATUS]) == (name, PMIX_SUCCESS)

    target = make_info(PMIX_DEBUG_TARGET, name, PMIX_STRING)
    for expected, apps in [
        (PMIX_ERR_NOT_SUPPORTED, [make_target(1), make_daemons(1, target)]),
        (PMIX_ERR_NOT_SUPPORTED, [make_target(1), make_daemons(1, are_daemons, mapping[0])]),
        (PMIX_ERR_NOT_SUPPORTED, [make_target(1), make_daemons(1, are_daemons, mapping[1])]),
        (
            PMIX_ERR_NOT_SUPPORTED,
            [make_target(1), make_daemons(0, are_daemons, per_proc, on_last_host)],
        ),
        (PMIX_ERR_BAD_PARAM, [make_target(1), make_daemons(0, are_daemons)]),
        (PMIX_ERR_BAD_PARAM, [make_daemons(0, are_daemons, per_proc)]),
        (PMIX_ERR_BAD_PARAM, [make_target(1, per_proc)]),
    ]:
        assert tool.spawn(mapping, apps)[0] == expected
    expect_success(tool.finalize())


def start_launcher(attaches):
    expect_success(tool.init([make_info(PMIX_LAUNCHER), make_info(PMIX_TOOL_DO_NOT_CONNECT)]))
    stop = {"type": PMIX_INFO, "array": [make_info(PMIX_DEBUG_STOP_IN_INIT)]}
    argv = ["wireup", "run", "-H", "n0:2,n1:2", sys.executable, __file__, "application"]
    app = {"cmd": argv[0], "argv": argv, "maxprocs": 1}
    directives = [make_info(PMIX_LAUNCH_DIRECTIVES, stop, PMIX_DATA_ARRAY)]
    launcher = {"nspace": expect_success(tool.spawn(directives, [app])), "rank": 0}
    if not attaches:
        time.sleep(0.5)
        os._exit(0)
    expect_success(tool.set_server(launcher, []))
    job, _ = subscribe_to_events(PMIX_READY_FOR_DEBUG).get()
    # Reconnecting must not release the ranks.
    expect_success(tool.set_server(launcher, []))
    target = make_info(PMIX_DEBUG_TARGET, job, PMIX_PROC)
    spawn("daemon", 0, target, make_info(PMIX_DEBUG_DAEMONS_PER_PROC, 1, PMIX_UINT16))
    subscribe_to_events(PMIX_ERR_LOST_CONNECTION).get()
    job_ends = subscribe_to_events(PMIX_EVENT_JOB_END)
    while job_ends.get()[0]["nspace"] != launcher["nspace"]:
        pass
    expect_success(tool.finalize())


if sys.argv[1] in ("launch", "abandon"):
    start_launcher(attaches=sys.argv[1] == "launch")
elif sys.argv[1] == "application":
    run_application()
elif sys.argv[1] == "cospawn":
    cospawn_daemons(int(sys.argv[2]))
elif sys.argv[1] == "cospawned-application":
    run_cospawned_application()
elif sys.argv[1] == "cospawned-daemon":
    run_cospawned_daemon()
elif sys.argv[1] == "daemon":
    run_daemon()
else:
    run_debugger(int(sys.argv[1]))
