"""Invalid arguments, failing callbacks, signals and threads."""

import os
import queue
import resource
import signal
import sys
import threading

from harness import (
    call_nonblocking,
    client,
    expect_exception,
    expect_success,
    make_info,
    make_proc,
    make_string,
    me,
    run_scenario,
    subscribe_to_events,
)
from pmix import *


def test_invalid_arguments():
    def put(value, val_type):
        client.put(PMIX_GLOBAL, "key", {"value": value, "val_type": val_type})

    cyclic_array = {"type": PMIX_DATA_ARRAY, "array": []}
    cyclic_array["array"].append(cyclic_array)
    for exception_type, expected_text, call, *arguments in [
        (TypeError, "expected a str, not NoneType", client.group_destruct, None, []),
        (TypeError, "expected a list of PMIX_PROC, not dict", client.fence, me, []),
        (TypeError, "expected a dict with 'nspace', not int", client.fence, [0], []),
        (TypeError, "'val_type' is missing", client.fence, [], [{"key": "k", "value": 1}]),
        (TypeError, "expected a function, not int", client.fence_nb, [], [], 3),
        (TypeError, "'cmd'", client.spawn, [], [3]),
        (TypeError, "str", put, "five", PMIX_INT),
        (TypeError, "expected bytes", put, 5, PMIX_BYTE_OBJECT),
        (TypeError, "expected a bool", put, "perhaps", PMIX_BOOL),
        (TypeError, "999 cannot be converted", put, 1, 999),
        (TypeError, "PMIX_POINTER cannot be converted", put, 1, PMIX_POINTER),
        (OverflowError, "", put, 256, PMIX_UINT8),
        (ValueError, "out of the range", put, 256, PMIX_PERSIST),
        (ValueError, "NUL", put, "a\0b", PMIX_STRING),
        (ValueError, "nested", put, cyclic_array, PMIX_DATA_ARRAY),
        (ValueError, "over 511", client.fence, [], [make_info("k" * 512)]),
    ]:
        with expect_exception(exception_type, expected_text):
            call(*arguments)
    assert client.put(99, "key", make_string("v")) == PMIX_ERR_BAD_PARAM
    assert client.fence([], [make_info("odd", flags=PMIX_INFO_REQD)]) == PMIX_ERR_NOT_SUPPORTED
    expect_success(client.fence([], []))


def test_memory_exhaustion():
    """Under an address-space limit, a value that is too large raises MemoryError."""
    blob, many = bytes(32 << 20), {"type": PMIX_UINT8, "array": [0] * (1 << 20)}
    with open("/proc/self/statm") as statm:
        used = int(statm.read().split()[0]) * resource.getpagesize()
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + (16 << 20), hard))
    for value, val_type in [(blob, PMIX_BYTE_OBJECT), (many, PMIX_DATA_ARRAY)]:
        with expect_exception(MemoryError, ""):
            client.put(PMIX_GLOBAL, "key", {"value": value, "val_type": val_type})
    resource.setrlimit(resource.RLIMIT_AS, (hard, hard))
    expect_success(client.fence([], []))


def test_fork():
    expect_success(call_nonblocking(client.fence_nb, [], []))
    child = os.fork()
    if child == 0:
        assert not client.initialized() and client.fence([], []) == PMIX_ERR_INIT
        sys.exit(client.finalize([]))
    assert os.waitpid(child, 0) == (child, 0)
    expect_success(call_nonblocking(client.fence_nb, [], []))


def test_failing_callbacks():
    reported = queue.SimpleQueue()
    sys.unraisablehook = lambda failure: reported.put(failure.exc_type)
    expect_success(client.fence_nb([], [], lambda status, cbdata: 1 / 0))
    assert reported.get() is ZeroDivisionError

    code = PMIX_EXTERNAL_ERR_BASE - 1
    for handler in (lambda *event: sys.exit(), lambda: None, lambda *event: "done"):
        expect_success(client.register_event_handler([code], [], handler))
    last = subscribe_to_events(code)
    expect_success(client.notify_event(code, None, PMIX_RANGE_PROC_LOCAL, []))
    assert last.get() == (me, {})
    assert [reported.get() for _ in range(3)] == [SystemExit, TypeError, TypeError]

    def make_blocking_calls(_status, _cbdata):
        reported.put(client.fence([], []))
        reported.put(client.group_construct("g", [], [])[0])
        reported.put(client.finalize([]))
        reported.put(client.get(None, "absent", [])[0])
        reported.put(client.publish([make_info(f"from a callback of {me['rank']}")]))

    expect_success(client.fence_nb([], [], make_blocking_calls))
    expected = [PMIX_ERR_WOULD_BLOCK] * 3 + [PMIX_ERR_NOT_FOUND, PMIX_SUCCESS]
    assert [reported.get() for _ in expected] == expected


def test_interrupt():
    """Rank 1 blocks rank 0 until a second thread of rank 0 has run and SIGINT is handled."""
    code = PMIX_EXTERNAL_ERR_BASE - 1
    released = subscribe_to_events(code)
    expect_success(client.group_construct("g", [], []))
    if me["rank"] == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # Without thread switches, the thread runs only if the call releases the GIL.
        sys.setswitchinterval(1000)
        started = threading.Event()
        threading.Thread(
            target=lambda: started.wait() and os.kill(os.getpid(), signal.SIGINT)
        ).start()
        with expect_exception(KeyboardInterrupt, ""):
            started.set()
            client.group_destruct("g", [])
        expect_success(client.notify_event(code, None, PMIX_RANGE_NAMESPACE, []))
    else:
        assert released.get()[0] == make_proc(0)
        expect_success(client.group_destruct("g", []))
    expect_success(call_nonblocking(client.fence_nb, [], []))


def test_blocked_progress_thread():
    """A short blocking call completes while a handler make_blocking_calls the progress thread."""
    code, entered, release = PMIX_EXTERNAL_ERR_BASE - 1, threading.Event(), threading.Event()

    def block_progress_thread(*_event):
        entered.set()
        release.wait()

    expect_success(client.register_event_handler([code], [], block_progress_thread))
    expect_success(client.notify_event(code, None, PMIX_RANGE_PROC_LOCAL, [], lambda *_: None))
    entered.wait()
    expect_success(client.fence([me], []))
    expect_success(client.group_construct(f"of {me['rank']}", [me], []))
    expect_success(client.group_destruct(f"of {me['rank']}", []))
    release.set()


def test_threads():
    def construct_repeatedly(name):
        for _ in range(50):
            expect_success(client.group_construct(name, [], []))
            expect_success(client.group_destruct(name, []))
        finished.append(name)

    finished = []
    workers = [threading.Thread(target=construct_repeatedly, args=(name,)) for name in "abcd"]
    for step in (threading.Thread.start, threading.Thread.join):
        for worker in workers:
            step(worker)
    assert len(finished) == 4


run_scenario(globals())
