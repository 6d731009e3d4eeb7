"""Floods a listener in this network namespace with connections.

TARGET is a TCP port on loopback, or the prefix of an abstract Unix socket's name.

connection_flood.py TARGET idle   sends random bytes, opens idle connections, creates the file
                                  "held" and waits for a signal
connection_flood.py TARGET once   fails unless the listener closes one connection without a reply
"""

import contextlib
import random
import signal
import socket
import sys
from pathlib import Path

target, mode = sys.argv[1:]
names = [line.split()[-1] for line in Path("/proc/net/unix").read_text().splitlines()]


def connect_to_target() -> socket.socket:
    if target.isdigit():
        return socket.create_connection(("127.0.0.1", int(target)))
    connection = socket.socket(socket.AF_UNIX)
    connection.connect("\0" + next(name for name in names if name.startswith(f"@{target}"))[1:])
    return connection


if mode == "once":
    sys.exit(connect_to_target().recv(1) != b"")
rng = random.Random(1)
for _ in range(200):
    with connect_to_target() as malformed, contextlib.suppress(OSError):
        malformed.sendall(rng.randbytes(rng.choice([1, 4, 64, 100_000])))
idle_connections = [connect_to_target() for _ in range(500)]
Path("held").touch()
signal.pause()
