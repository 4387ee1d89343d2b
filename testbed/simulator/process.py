"""A simulated process: threads that take turns on the simulated clock, behind `time` and `threading`."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ClassVar, TypeVar

from greenlet import GreenletExit, getcurrent, greenlet

from testbed.simulator.network import Clock

T = TypeVar("T")


class Process:
    """What the operating system does for one machine. Its threads run until they wait."""

    current: ClassVar[Process]

    def __init__(self, clock: Clock) -> None:
        self.is_alive = True
        self.is_asleep = False
        self.clock = clock
        self._threads: list[Thread] = []
        self._missed_seconds = 0.0
        self._freezes = 0
        self._deferred: list[tuple[Callable[..., object], tuple[Any, ...]]] = []

    def now(self) -> float:
        return self.clock.now - self._missed_seconds

    def run(self, action: Callable[..., object], *arguments: Any) -> None:
        """In this process, as soon as it is not frozen."""
        if self._freezes:
            self._deferred.append((action, arguments))
        elif self.is_alive:
            Process.current = self
            action(*arguments)

    def after(self, seconds: float, action: Callable[..., object], *arguments: Any) -> None:
        self.clock.at(self.clock.now + seconds, self.run, action, *arguments)

    def adopt(self, thread: Thread) -> None:
        self._threads = [*(each for each in self._threads if each.is_alive()), thread]

    def freeze(self, seconds: float, *, asleep: bool) -> None:
        """A stopped process finds its signals waiting. A sleeping one loses them, and its clock stops too."""
        missed = seconds if asleep and not self._freezes else 0.0
        self._freezes += 1
        self.is_asleep |= asleep
        self.clock.at(self.clock.now + seconds, self._thaw, missed)

    def unwind(self) -> None:
        """When the simulation is over, so that no thread is left for the garbage collector to end."""
        self.is_alive, Process.current = False, self
        for thread in self._threads:
            thread.throw(GreenletExit)

    def _thaw(self, missed_seconds: float) -> None:
        self._missed_seconds += missed_seconds
        self._freezes -= 1
        if not self._freezes:
            deferred, self._deferred, self.is_asleep = self._deferred, [], False
            for action, arguments in deferred:
                self.run(action, *arguments)


class Thread(greenlet):
    """`threading.Thread`, in the process that makes it."""

    def __init__(self, target: Callable[..., object], args: tuple[Any, ...] = (), **_: object) -> None:
        super().__init__(parent=getcurrent().parent or getcurrent())
        self.process = Process.current
        self.waits = 0  # by which a wake-up that comes too late is told
        self._call = target, args
        self._end = Condition()
        self._has_ended = False

    def run(self) -> None:
        try:
            self._call[0](*self._call[1])
        finally:
            self._has_ended = True
            self._end.notify_all()

    def start(self) -> None:
        self.process.adopt(self)
        self.wake()

    def is_alive(self) -> bool:
        return not self._has_ended

    def join(self, timeout: float | None = None) -> None:
        self._end.wait_for(lambda: self._has_ended, timeout)

    def wake(self, seconds: float = 0.0) -> None:
        self.process.after(seconds, self._resume, self.waits)

    def _resume(self, waits: int) -> None:
        if waits == self.waits and not self._has_ended:
            self.switch()


def sleep(seconds: float) -> None:
    """Until then, or until the thread is woken."""
    thread = getcurrent()
    assert isinstance(thread, Thread)
    assert thread.parent is not None
    if not thread.process.is_alive:
        raise GreenletExit
    if seconds < math.inf:
        thread.wake(seconds)
    try:
        thread.parent.switch()
    finally:
        thread.waits += 1


def monotonic() -> float:
    return Process.current.now()


class Condition:
    """`threading.Condition`. It needs no lock, since threads change only where one waits."""

    def __init__(self) -> None:
        self._waiting: dict[Any, Callable[[], object]] = {}

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass

    def wait(self, timeout: float | None = None, until: Callable[[], object] = lambda: True) -> None:
        self._waiting[thread := getcurrent()] = until
        try:
            sleep(math.inf if timeout is None else timeout)
        finally:
            del self._waiting[thread]

    def wait_for(self, predicate: Callable[[], T], timeout: float | None = None) -> T:
        deadline = math.inf if timeout is None else monotonic() + timeout
        while not (result := predicate()) and (left := deadline - monotonic()) > 1e-9:
            self.wait(left, predicate)
        return result

    def notify_all(self) -> None:
        for thread, is_due in self._waiting.items():
            if is_due():
                thread.wake()


class Future:
    """`concurrent.futures.Future`."""

    def __init__(self) -> None:
        self._outcome: list[tuple[object, BaseException | None]] = []
        self._done = Condition()

    def set_result(self, result: object) -> None:
        self._outcome.append((result, None))
        self._done.notify_all()

    def set_exception(self, error: BaseException) -> None:
        self._outcome.append((None, error))
        self._done.notify_all()

    def done(self) -> bool:
        return bool(self._outcome)

    def exception(self) -> BaseException | None:
        return self._done.wait_for(lambda: self._outcome)[0][1]

    def result(self) -> object:
        if error := self.exception():
            raise error
        return self._outcome[0][0]


time = SimpleNamespace(
    monotonic=monotonic, perf_counter=monotonic, time=lambda: Process.current.clock.now, sleep=sleep
)
threading = SimpleNamespace(Condition=Condition, Thread=Thread, Lock=Condition)
