"""Helpers for the scenarios. Each rank runs the function that its first argument names."""

import contextlib
import queue
import sys

from pmix import *

client = PMIxClient()
me = {}


def make_info(key, value=True, val_type=PMIX_BOOL, **extra_fields):
    return {"key": key, "value": value, "val_type": val_type, **extra_fields}


def make_string(value):
    return {"value": value, "val_type": PMIX_STRING}


def make_proc(rank):
    return {"nspace": me["nspace"], "rank": rank}


def index_by_key(infos):
    return {item["key"]: item["value"] for item in infos}


def expect_success(returned):
    """Asserts success, and returns the result if the call has one."""
    status, result = returned if isinstance(returned, tuple) else (returned, None)
    assert status == PMIX_SUCCESS, client.error_string(status)
    return result


def call_nonblocking(method, *arguments):
    """Makes an _nb call, and returns its callback's arguments, without cbdata."""
    received, token = queue.SimpleQueue(), object()
    expect_success(method(*arguments, lambda *results: received.put(results), token))
    *results, cbdata = received.get()
    assert cbdata is token
    return tuple(results) if len(results) > 1 else results[0]


def subscribe_to_events(*codes):
    """Returns a queue that receives the source and info of each event with one of `codes`."""
    events = queue.SimpleQueue()

    def handler(_id, _code, source, details, _results):
        events.put((source, index_by_key(details)))
        return PMIX_EVENT_ACTION_COMPLETE, []

    expect_success(client.register_event_handler(codes, [], handler))
    return events


@contextlib.contextmanager
def expect_exception(exception_type, expected_text):
    try:
        yield
    except exception_type as error:
        assert expected_text in str(error), error
    else:
        raise AssertionError(f"no {exception_type.__name__}")


def run_scenario(scenarios):
    me.update(expect_success(client.init([])))
    scenarios[sys.argv[1]]()
    expect_success(client.finalize([]))
    print("ok")
