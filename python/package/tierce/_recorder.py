"""What PyTorch's flight recorder needs in order to show a call as finished.

It asks each call's `Work` for a future of its result. So while it is on, a blocking call must
return a `Work` too.
"""

import os

from torch.futures import Future

from ._compat import HAS_FLIGHT_RECORDER, BlockingWork

# The value of PyTorch's `WorkResult.SUCCESS`.
SUCCESS = 0


class FinishedWork(BlockingWork):
    """One serves all the blocking calls of a group that have succeeded."""

    def __init__(self) -> None:
        super().__init__()
        self._result: Future[int] = Future()
        self._result.set_result(SUCCESS)

    def get_future_result(self) -> Future[int]:
        return self._result


def is_recording() -> bool:
    """As PyTorch decides it for a new group: the recorder is on unless its size is set to 0."""
    size = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")
    return HAS_FLIGHT_RECORDER and (not size or int(size) > 0)
