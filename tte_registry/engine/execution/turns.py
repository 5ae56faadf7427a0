"""Lets one caller at a time into an engine, whatever its thread is in the middle of."""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch

from tte_registry.engine.execution.interrupts import leaving_no_trace
from tte_registry.engine.execution.precision import caller_autocast

Result = TypeVar("Result")


class Turns:
    def __init__(
        self, device: torch.device, around: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        """Each turn runs within `around()`."""
        self._device, self._around = device, around
        self._stream: torch.cuda.Stream | None = None
        self.lock = threading.RLock()
        self.autocast: torch.dtype | None = None
        """That of the present caller."""
        with _forks.door:
            _forks.turns[self] = None

    def take(self, work: Callable[[], Result]) -> Result:
        """Run `work` alone, whatever gradient mode, autocast or CUDA stream the caller is under."""
        nested = _forks.inside.turn
        if not nested:
            with _forks.door:
                pass
        with self.lock:
            try:
                _forks.inside.turn = True
                return leaving_no_trace(lambda: self._run(work), self._device)
            finally:
                _forks.inside.turn = nested

    def _run(self, work: Callable[[], Result]) -> Result:
        kind, self.autocast = self._device.type, caller_autocast(self._device)
        with torch.inference_mode(False), torch.no_grad(), self._around(), ExitStack() as stack:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
            if kind == "cuda":
                stack.enter_context(torch.cuda.device(self._device))
                stream = torch.cuda.current_stream()
                if self._stream is not None and self._stream != stream:
                    stream.wait_stream(self._stream)
                self._stream = stream
            return work()


class _Inside(threading.local):
    turn = False


class _Forks:
    """A fork waits until no step is under way, so that its child has whole states and free locks.

    It holds the door meanwhile, or a busy thread would take turn after turn. A fork from within a
    turn, such as a DataLoader's over source data, cannot wait for that.
    """

    def __init__(self) -> None:
        self.turns: WeakKeyDictionary[Turns, None] = WeakKeyDictionary()
        self.door, self.inside = threading.RLock(), _Inside()
        self._held = ExitStack()

    def before(self) -> None:
        if not self.inside.turn:
            self.door.acquire()
            self._held.callback(self.door.release)
            # The newest first: an answering engine may wait for its learning one, which is older.
            for turns in reversed(list(self.turns)):
                self._held.enter_context(turns.lock)

    def after(self) -> None:
        if not self.inside.turn:
            self._held.pop_all().close()


_forks = _Forks()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_forks.before, after_in_parent=_forks.after, after_in_child=_forks.after
    )
