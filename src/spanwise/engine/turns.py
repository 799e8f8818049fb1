"""Has the engines of one process take steps in turn."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator

from spanwise.engine.watchdog import Watchdog
from spanwise.kernels import openmp

SECONDS_BETWEEN_CHECKS = 0.5  # of whether the step that is being waited for is stuck


class Turns:
    """A first-come, first-served lock on the cores. A plain lock would let the engine that releases it take it again.

    An engine that is stuck in a step loses its turn, so that it does not stop the others too.
    """

    def __init__(self) -> None:
        self._line: deque[Watchdog] = deque()
        """The engines, by their watchdogs. The first has the turn."""
        self._moved = threading.Condition()

    @contextlib.contextmanager
    def take(self, watchdog: Watchdog) -> Iterator[None]:
        """Waits for one step of each engine that is ahead, and holds the turn for a `with` block."""
        with self._moved:
            self._line.append(watchdog)
            while self._line[0] is not watchdog:
                if self._line[0].stall_message:
                    self._leave(self._line[0])
                else:
                    self._moved.wait(SECONDS_BETWEEN_CHECKS)
        try:
            yield
        finally:
            if len(self._line) > 1:
                openmp.release_threads()
            with self._moved:
                self._leave(watchdog)

    def _leave(self, watchdog: Watchdog) -> None:
        if watchdog in self._line:
            self._line.remove(watchdog)
            self._moved.notify_all()
