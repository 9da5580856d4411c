"""The threads that act on a call's end when nobody waits for it. All groups share them."""

import contextlib
import itertools
import threading
from collections.abc import Callable
from typing import NamedTuple

from ._native import Call, Queue

_MAX_IDLE = 4
# The token that ends a thread. Those of calls come after it.
_STOP = 1


class _Watch(NamedTuple):
    call: Call
    action: Callable[[], object]
    # Whether the action waits for no other call, so that no other thread must listen meanwhile.
    is_quick: bool


class Completer:
    """Runs an action when its call ends. An action must do nothing if it is run early, or again.

    Completing a future runs users' callbacks, which may wait for other calls. So one thread is
    always listening, however many are busy.
    """

    def __init__(self) -> None:
        self.queue = Queue()
        self._lock = threading.Lock()
        self._tokens = itertools.count(_STOP + 1)
        self._watched: dict[int, _Watch] = {}
        self._threads: set[threading.Thread] = set()
        self._listening = 0
        self._is_stopped = False

    def after(
        self,
        call: Call,
        action: Callable[[], object],
        is_quick: bool = False,
        replaces: int | None = None,
    ) -> int | None:
        """Returns a token, with which a later action for the same call can replace this one.

        If the call ends just then, neither may run any more. So look at it after replacing one.
        """
        with self._lock:
            if replaces in self._watched:
                self._watched[replaces] = _Watch(call, action, is_quick)
                return replaces
            if not self._is_stopped:
                token = next(self._tokens)
                self._watched[token] = _Watch(call, action, is_quick)
                self._keep_listening()
                call.watch(token)
                return token
        # A quick action only keeps a record, which is no reason to hold up the program's exit.
        if not is_quick:
            call.ends_within(None)
            action()
        return None

    def start(self) -> None:
        """Has a thread listen, which also frees the tensors of calls whose handles were dropped."""
        if not self._listening:
            with self._lock:
                self._keep_listening()

    def catch_up(self) -> None:
        """Runs whatever is due. Programs use a barrier in place of a wait for each call."""
        for watch in self._watched.copy().values():
            watch.action()

    def stop(self) -> None:
        """Ends the threads: one still at work would abort the process at exit."""
        with self._lock:
            self._is_stopped = True
        self.queue.push(_STOP)
        while threads := self._threads - {threading.current_thread()}:
            for thread in threads:
                thread.join()

    def _keep_listening(self) -> None:
        if not (self._listening or (self._is_stopped and not self._watched)):
            # Python would wait for any other kind of thread before `atexit` could end it.
            thread = threading.Thread(target=self._serve, name="tierce-futures", daemon=True)
            # No thread can start while the interpreter shuts down.
            with contextlib.suppress(RuntimeError):
                thread.start()
                self._threads.add(thread)
                self._listening += 1

    def _serve(self) -> None:
        try:
            while self._act_once():
                pass
        finally:
            with self._lock:
                self._threads.discard(threading.current_thread())

    def _act_once(self) -> bool:
        while (token := self.queue.pop()) is None:
            for watch in self._watched.copy().values():
                if not watch.is_quick:
                    watch.call.cancel_if_interrupted()
        with self._lock:
            if token == _STOP:
                self._listening -= 1
                self.queue.push(_STOP)
                return False
            watch = self._watched[token]
            if not watch.is_quick:
                self._listening -= 1
                self._keep_listening()
        watch.action()
        with self._lock:
            del self._watched[token]
            if watch.is_quick:
                return True
            is_needed = self._listening < _MAX_IDLE
            self._listening += is_needed
            return is_needed
