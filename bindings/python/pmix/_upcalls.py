"""Runs the upcalls of a PMIxServer that may wait for other nodes."""

from __future__ import annotations

import threading
from collections.abc import Callable

from . import PMIX_ERROR


def start_upcall_thread(
    handler: Callable[[object], object], arguments: object, on_return: Callable[[object], None]
) -> None:
    """Calls `on_return` on a new thread with the result of `handler`, or with an error status."""

    def run_handler() -> None:
        result: object = (PMIX_ERROR, None)
        try:
            result = handler(arguments)
        finally:
            on_return(result)

    threading.Thread(target=run_handler, daemon=True).start()
