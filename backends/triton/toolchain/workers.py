"""The processes in which Triton compiles. All are forked from one, so that Triton is imported only once."""

import atexit
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from hlo.backends.runtime.activity import Activity, kill
from hlo.backends.triton.toolchain import environment

_SCRIPT = Path(__file__).with_name("worker.py")
_UNKNOWN = "unknown"  # a worker's status, if the process that forked it has ended too
_SECONDS_TO_LEAVE = 2


class _Worker:
    """Answers one request at a time. It leaves when it has been idle for a while, and is killed if we hang up."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection

    def ask(self, request: str) -> dict[str, Any]:
        """The reply. If the process has ended, that is only its `status`."""
        try:
            with self.connection.makefile("rb") as replies:
                self.connection.sendall(request.encode() + b"\n")
                reply: dict[str, Any] = json.loads(replies.readline())
        except (OSError, ValueError):
            return {"status": _UNKNOWN}
        return reply

    def hang_up(self) -> None:
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.idle: list[_Worker] = []
        self.parent: tuple[subprocess.Popen[bytes], socket.socket] | None = None  # with the socket that it listens to

    def start(self) -> socket.socket:
        with self.lock:
            if self.parent is None or self.parent[0].poll() is not None:
                self.stop()
                ours, theirs = socket.socketpair()
                with theirs:
                    command, variables = [sys.executable, "-P", str(_SCRIPT)], environment.worker_environment()
                    self.parent = subprocess.Popen(command, stdin=theirs.fileno(), env=variables, process_group=0), ours
            return self.parent[1]

    def take(self, *, fresh: bool) -> _Worker:
        with self.lock:
            if self.idle and not fresh:
                return self.idle.pop()
            ours, theirs = socket.socketpair()
            with theirs, suppress(ConnectionError):  # if the parent has just left, so has this worker
                socket.send_fds(self.start(), [b"w"], [theirs.fileno()])
            return _Worker(ours)

    def stop(self) -> None:
        with self.lock:
            has_started = bool(self.idle)
            while self.idle:
                self.idle.pop().connection.close()
            if self.parent:
                (process, control), self.parent = self.parent, None
                with control, suppress(OSError):
                    control.shutdown(socket.SHUT_RDWR)
                if not has_started:  # it may still be importing
                    kill(process)
                process.wait()


_pool = _Pool()


def warm_up() -> None:
    """Triton is imported while the passes run."""
    _pool.start()


@atexit.register
def stop() -> None:
    _pool.stop()


def _forget() -> None:
    """After a fork the workers are the other process's."""
    global _pool
    _pool = _Pool()


os.register_at_fork(after_in_child=_forget)


def ask(request: str, activity: Activity) -> dict[str, Any]:
    """If a worker does not answer, it had left or it crashed: a fresh one tells which."""
    for fresh in (False, True, True):
        worker = _pool.take(fresh=fresh)
        with activity.stopping_with(worker.hang_up):
            reply = worker.ask(request)
        if "status" not in reply and not activity.is_stopped:
            _pool.idle.append(worker)
            return reply
        worker.connection.close()
        if activity.is_stopped or (fresh and reply["status"] != _UNKNOWN):
            break
        if fresh and (parent := _pool.parent):  # which may have been about to leave
            with suppress(subprocess.TimeoutExpired):
                parent[0].wait(_SECONDS_TO_LEAVE)
    return {"error": f"the compiler's process ended with status {reply.get('status')}"}
