"""Giving up on processes and files that do not answer, as on a dead network file system."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import TypeVar

from autofdo_py.support.errors import AutofdoError

Item = TypeVar("Item", bound=Hashable)
Result = TypeVar("Result")

_MAX_NEW_STALLS = 3


class StallGuard:
    """A stalled system call cannot be cancelled, so it is left behind in a thread of its own."""

    def __init__(self, seconds: float = 3) -> None:
        self._seconds = seconds
        self._stalled: dict[Hashable, threading.Thread] = {}

    def run(self, work: Callable[[Iterable[Item]], Result], items: Iterable[Item]) -> Result:
        """Return `work(items)`, leaving out each item that it stalls on, or is still stalled on."""
        self._stalled = {item: each for item, each in self._stalled.items() if each.is_alive()}
        items = list(items)
        for _ in range(_MAX_NEW_STALLS):
            pending = [item for item in reversed(items) if item not in self._stalled]
            taken: list[Item] = []
            outcome: Future[Result] = Future()
            arguments = work, _hand_out(pending, taken), outcome
            thread = threading.Thread(target=_settle, args=arguments, daemon=True)
            thread.start()
            seen = 0
            while not wait([outcome], self._seconds).done and (len(taken) > seen or not taken):
                seen = len(taken)
            if outcome.done():
                return outcome.result()
            pending.clear()
            self._stalled[taken[-1]] = thread
        raise AutofdoError("several mapped files do not answer; check the network file systems")


def _hand_out(pending: list[Item], taken: list[Item]) -> Iterator[Item]:
    while pending:
        taken.append(pending.pop())
        yield taken[-1]


def _settle(
    work: Callable[[Iterable[Item]], Result], items: Iterable[Item], outcome: Future[Result]
) -> None:
    try:
        outcome.set_result(work(items))
    except Exception as error:
        outcome.set_exception(error)
