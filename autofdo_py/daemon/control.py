"""How a service manager and the daemon talk: signals one way, notifications the other."""

import os
import select
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress


class Requests:
    """What signals have asked for. `fd` is readable from when one arrives until `wait` returns."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.stop = False
        self.reload = False

    def wait(self, seconds: float) -> None:
        """Sleep for this long, or until a signal arrives, and note what has been asked."""
        poller = select.poll()
        poller.register(self.fd, select.POLLIN)
        if poller.poll(max(seconds, 0) * 1000):
            received = set(os.read(self.fd, 4096))
            self.reload |= signal.SIGHUP in received
            self.stop |= bool(received & {signal.SIGTERM, signal.SIGINT})


@contextmanager
def signal_requests() -> Iterator[Requests]:
    """Take over SIGHUP, SIGINT and SIGTERM, which only the main thread can do."""
    with ExitStack() as undo:
        reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        undo.callback(os.close, reading)
        undo.callback(os.close, writing)
        undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writing))
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            undo.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield Requests(reading)


def notify(state: str) -> None:
    """Tell systemd of a change, if it has asked to be told: see sd_notify(3)."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        if address.startswith("@"):
            address = "\0" + address[1:]
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(state.encode(), socket.MSG_DONTWAIT, address)
