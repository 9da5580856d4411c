"""A process group for torchft, which is imported only when a program asks for this one."""

from datetime import timedelta
from types import SimpleNamespace

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from ._backend import Backend
from ._compat import ProcessGroup
from ._group import Group, join_group

try:
    from torchft.process_group import ProcessGroupWrapper
except ImportError as missing:
    raise ImportError(
        f"tierce.ProcessGroupTierce needs the package torchft: {missing}"
    ) from missing


class ProcessGroupTierce(ProcessGroupWrapper):  # type: ignore[misc]
    """Give it to torchft's `Manager` in place of `ProcessGroupGloo` or `ProcessGroupNCCL`.

    The replicas of each quorum form a job of their own, apart from any default group.
    """

    def __init__(self, timeout: timedelta = timedelta(seconds=60)) -> None:
        super().__init__(timeout)
        self._group: Group | None = None

    def _create_pg(self, store: Store, rank: int, world_size: int) -> dist.ProcessGroup:
        group = join_group(store, rank, world_size, self._timeout)
        # A stream that had gone ahead of a failed call would end the process that is to survive.
        group.waits_on_host = True
        self._group = group
        name = f"torchft_quorum_{self._quorum_id}"
        place = SimpleNamespace(group_rank=rank, group_size=world_size, group_id=name, store=store)
        return ProcessGroup(Backend(group), place)

    def getBackendName(self) -> str:
        return "torchft-tierce"

    def errored(self) -> Exception | None:
        if self._pg is None or self._group is None:
            return None
        try:
            self._group.context.check()
        except dist.DistBackendError as error:
            return error
        return None

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        if self._pg is not None:
            self._pg.set_timeout(timeout)

    def shutdown(self) -> None:
        if self._pg is not None:
            self._pg.shutdown()
        super().shutdown()
