"""The handle of a message on a plain tensor."""

from datetime import timedelta

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ._native import Call
from ._plan import Plan
from ._work import CallSite, Work


class PlainMessage(dist.Work):
    """Most are only waited for, and a `Work` costs more than that. It makes one for all else."""

    _work: Work | None = None

    def __init__(self, group: CallSite, name: str, call: Call, results: list[Tensor]) -> None:
        super().__init__()
        self._parts = group, name, call, results

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not timeout and self._work is None and self._parts[2].wait_for_message():
            return True
        return self._as_work().wait(timeout)

    def block_current_stream(self) -> None:
        self.wait()

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._as_work().is_completed()

    def result(self) -> list[Tensor]:
        return self._as_work().result()

    def source_rank(self) -> int:
        return self._as_work().source_rank()

    # `dist.recv` asks by this name.
    _source_rank = source_rank

    def get_future(self) -> Future[list[Tensor]]:
        return self._as_work().get_future()

    def get_future_result(self) -> Future[int]:
        return self._as_work().get_future_result()

    def _as_work(self) -> Work:
        if self._work is None:
            group, name, call, results = self._parts
            plan = Plan(group.rank, group.size)
            plan.results = results
            # If two threads have come here, both get the first one's.
            vars(self).setdefault("_work", Work(group, name, plan, [call], is_message=True))
        work: Work = vars(self)["_work"]
        return work
