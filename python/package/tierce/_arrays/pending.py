"""The handle of a started call."""

import numbers
from datetime import timedelta

from .. import _native as native
from .errors import Error, InvalidInput

# Python's durations end at about 8.6e13 seconds.
_LONGEST_WAIT = 1e9


def duration(seconds: float) -> timedelta:
    if not isinstance(seconds, numbers.Real) or not seconds >= 0:
        raise InvalidInput(f"the time is {seconds!r}: expected a number of seconds from 0 up")
    return timedelta(seconds=min(float(seconds), _LONGEST_WAIT))


class Pending:
    """A call that runs in the background, and keeps its arrays alive. If this is dropped, it still runs."""

    def __init__(self, context: native.Context, call: native.Call) -> None:
        self._context = context
        self._call = call

    def wait(self) -> int | None:
        """Blocks until the call has ended, on a GPU too, and raises if it has failed. A receive returns its sender."""
        self._call.ends_within(None)
        try:
            return self._call.check()
        except Error:
            self._context.acknowledge()
            raise

    def ends_within(self, seconds: float = 0) -> bool:
        """Waits for at most that long, and returns whether `wait` would return at once."""
        return self._call.ends_within(duration(seconds))
