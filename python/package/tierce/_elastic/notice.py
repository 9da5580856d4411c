"""Notes `SIGTERM`, so that a rank can leave at its next commit."""

import os
import signal
import threading
from types import FrameType


class Notice:
    def __init__(self) -> None:
        self.has_come = False
        self._earlier = signal.getsignal(signal.SIGTERM)
        # Python lets no other thread handle signals.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._hear)
            # A data loader's workers must still end when they are told to.
            os.register_at_fork(after_in_child=self.withdraw)

    def _hear(self, number: int, frame: FrameType | None) -> None:
        self.has_come = True
        if callable(self._earlier):
            self._earlier(number, frame)

    def withdraw(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == self._hear:
            signal.signal(signal.SIGTERM, self._earlier or signal.SIG_DFL)
