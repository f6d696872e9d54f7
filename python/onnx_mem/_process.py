"""Guards the state of the process while a model runs under replaced functions and seeded generators."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

# Saving and restoring global state is right only for one thread at a time.
LOCK = threading.RLock()
_held_interrupts: list[Callable[[], object]] = []


def allow_interrupt() -> None:
    """Marks a place where an exception leaves nothing half changed."""
    if _held_interrupts and threading.current_thread() is threading.main_thread():
        _held_interrupts.pop()()


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Takes the lock, and holds Ctrl-C back until `allow_interrupt` or the end. A second Ctrl-C acts at once."""
    with LOCK:
        handler = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(handler):
            yield
            return

        def hold(number: int, _: object) -> None:
            allow_interrupt()
            _held_interrupts.append(lambda: handler(number, None))

        try:
            signal.signal(signal.SIGINT, hold)
            yield
        finally:
            signal.signal(signal.SIGINT, handler)
            allow_interrupt()


@contextlib.contextmanager
def this_thread() -> Iterator[Callable[[], bool]]:
    """Gives a test that holds only in this thread, and only until the block ends."""
    owner: int | None = threading.get_ident()
    try:
        yield lambda: threading.get_ident() == owner
    finally:
        owner = None


@contextlib.contextmanager
def patched(owner: Any, name: str, stand_in: Callable[..., Any], kind: Any = lambda plain: plain) -> Iterator[None]:
    """Other threads get the original, and so does code that keeps a reference. `kind` may be `staticmethod`."""
    from unittest import mock  # it imports asyncio, which would slow every cached answer

    original = getattr(owner, name)
    original = original.__func__ if kind is classmethod else original
    with this_thread() as is_ours:

        def choose(*args: Any, **kwargs: Any) -> Any:
            return (stand_in if is_ours() else original)(*args, **kwargs)

        with mock.patch.object(owner, name, kind(choose)):
            yield
