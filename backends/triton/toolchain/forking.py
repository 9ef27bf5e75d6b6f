"""The process that imports Triton once, and forks a worker for each socket that it is sent. See `workers`."""

import json
import os
import select
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

IDLE_SECONDS = 30


class _Child(NamedTuple):
    pid: int
    connection: socket.socket
    life: socket.socket  # only the child has the other end, so this closes as it ends


def fork_workers(control: socket.socket, work: Callable[[socket.socket], None]) -> None:
    """Returns when `control` closes, or when there has been no worker for a while."""
    children: list[_Child] = []
    while True:
        poll = select.poll()
        poll.register(control, select.POLLIN)
        for child in children:
            poll.register(child.connection, select.POLLRDHUP)
            poll.register(child.life, select.POLLIN)
        ready = dict(poll.poll(None if children else 1000 * IDLE_SECONDS))
        for child in [each for each in children if each.connection.fileno() in ready or each.life.fileno() in ready]:
            children.remove(child)
            _end(child)
        if control.fileno() in ready and (sent := socket.recv_fds(control, 1, 1)[1]):
            others = [control, *(end for child in children for end in (child.connection, child.life))]
            children.append(_fork(socket.socket(fileno=sent[0]), work, others))
        elif control.fileno() in ready or not ready:
            break
    for child in children:
        _end(child)


def _fork(connection: socket.socket, work: Callable[[socket.socket], None], others: list[socket.socket]) -> _Child:
    connection.set_inheritable(False)
    life, held = socket.socketpair()
    if pid := os.fork():
        with suppress(OSError):  # whichever of the two comes first
            os.setpgid(pid, pid)
        held.close()
        return _Child(pid, connection, life)
    try:
        os.setpgid(0, 0)
        for other in (*others, life):
            other.close()
        work(connection)
        os._exit(0)
    finally:
        os._exit(1)


def _end(child: _Child) -> None:
    """Kills it with what it started, such as ptxas, and tells whoever waits for its reply."""
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])
    with suppress(OSError), child.connection, child.life:
        child.connection.send(json.dumps({"status": status}).encode() + b"\n", socket.MSG_DONTWAIT)
