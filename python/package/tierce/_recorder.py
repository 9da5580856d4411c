"""What PyTorch's flight recorder needs in order to show a call as finished.

It asks each call's `Work` for a future of its result. So while it is on, a blocking call must
return a `Work` too.
"""

import os
import threading
from datetime import timedelta

import torch.distributed as dist
from torch.futures import Future

from ._compat import HAS_FLIGHT_RECORDER, BlockingWork
from ._native import Call

# The value of PyTorch's `WorkResult.SUCCESS`.
_SUCCESS = 0


class Outcome:
    """The future of a started call's result. Unlike a `Work`, it keeps no tensor alive."""

    def __init__(self, calls: list[Call]) -> None:
        self.future: Future[int] = Future()
        self._calls = calls
        self._lock = threading.RLock()

    def report(self, error: Exception | None) -> None:
        """Only the first report counts. The recorder and the profiler know of it once any returns."""
        with self._lock:
            if self.future.done():
                return
            if error is None:
                self.future.set_result(_SUCCESS)
            else:
                # The recorder takes any value from Python for a success, even `COMM_ERROR`.
                self.future.set_exception(error)  # type: ignore[arg-type]

    def report_if_ended(self) -> None:
        if not self._calls[-1].ends_within(timedelta(0)):
            return
        try:
            for call in self._calls:
                call.check()
        except dist.DistBackendError as error:
            self.report(error.with_traceback(None))
        else:
            self.report(None)


class FinishedWork(BlockingWork):
    """One serves all the blocking calls of a group that have succeeded."""

    def __init__(self) -> None:
        super().__init__()
        self._result: Future[int] = Future()
        self._result.set_result(_SUCCESS)

    def get_future_result(self) -> Future[int]:
        return self._result


def is_recording() -> bool:
    """As PyTorch decides it for a new group: the recorder is on unless its size is set to 0."""
    size = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")
    return HAS_FLIGHT_RECORDER and (not size or int(size) > 0)
