"""A time limit on a user's code, which leaves it in its own thread.

SIGALRM is no use, since graders such as math-verify set and cancel it themselves. So SIGVTALRM is sent: by a timer of
CPU time, which reaches code that holds the interpreter's lock, and by a thread, which reaches code that waits.
"""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_POLL_SECONDS = 0.05
_deadline: float | None = None
_watcher: threading.Thread | None = None


class TimedOut(BaseException):
    """Raised when a time limit passes. It is not an `Exception`, which the user's code might catch and ignore."""


def can_limit_time() -> bool:
    """Return whether time can be limited here, which takes Unix and the main thread."""
    return hasattr(signal, "SIGVTALRM") and threading.current_thread() is threading.main_thread()


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Raise `TimedOut` in the block once it is late, again and again until it ends."""
    global _deadline
    if seconds is None or not can_limit_time():
        yield
        return
    _start_watching()
    outer_deadline = _deadline
    deadline = time.monotonic() + seconds
    outer_timer = signal.setitimer(signal.ITIMER_VIRTUAL, _POLL_SECONDS, _POLL_SECONDS)
    try:
        _deadline = deadline if outer_deadline is None else min(deadline, outer_deadline)
        yield
    finally:
        _deadline = outer_deadline
        signal.setitimer(signal.ITIMER_VIRTUAL, *outer_timer)
    if time.monotonic() > deadline:  # it caught the exception, and what it then returned does not count
        raise TimedOut


def _start_watching() -> None:
    """The handler stays, since a signal that came after its removal would kill the process."""
    global _watcher
    signal.signal(signal.SIGVTALRM, _on_signal)
    if _watcher is None or not _watcher.is_alive():
        _watcher = threading.Thread(target=_watch, args=(threading.get_ident(),), daemon=True)
        _watcher.start()


def _watch(main_thread: int) -> None:
    while True:
        time.sleep(_POLL_SECONDS)
        if _is_late():
            signal.pthread_kill(main_thread, signal.SIGVTALRM)


def _on_signal(number: int, frame: Any) -> None:
    global _deadline
    if _is_late():
        _deadline = time.monotonic() + 2 * _POLL_SECONDS  # time for the exception to leave the block
        raise TimedOut


def _is_late() -> bool:
    deadline = _deadline
    return deadline is not None and time.monotonic() > deadline
