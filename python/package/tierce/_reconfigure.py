"""A default group whose members PyTorch's `reconfigure` can replace.

Each set of members forms a new job. They meet through a small store that the first of them hosts,
and that its handle leads to. So they need neither PyTorch's store nor any process that has left.
"""

import contextlib
import re
import secrets
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._C._distributed_c10d import PrefixStore, TCPStore
from torch.distributed import distributed_c10d

from ._backend import Backend
from ._compat import ProcessGroup
from ._errors import backend_error
from ._group import join_group, unjoined_world
from ._plan import Plan
from ._rendezvous import own_host

# The first rank comes first, so that sorting a set of handles keeps the old order.
_HANDLE = re.compile(r"tierce:\d+:[0-9a-f]+:(?P<port>\d{1,5}):(?P<host>.+)")


class ReconfigurableGroup(ProcessGroup):
    """It is an adapter on every version, since a backend in Python cannot change its rank."""

    supports_reconfigure = True

    def __init__(self, place: Any) -> None:
        super().__init__(Backend(unjoined_world(place.group_rank, place.group_size)), place)
        self._timeout: timedelta = place.timeout
        self._used_uuids: set[int] = set()
        host = own_host(place.store)
        self._server = TCPStore(host, 0, is_master=True, wait_for_workers=False)
        self._handle = f"tierce:{self._rank:06}:{secrets.token_hex(8)}:{self._server.port}:{host}"

    # PyTorch's C++ code asks by these names.
    getRank = ProcessGroup.rank
    getSize = ProcessGroup.size

    def get_reconfigure_handle(self) -> str:
        return self._handle

    def reconfigure(self, opts: Any) -> dist.Work:
        """It has ended when it returns. Calls that are still open among the old members fail."""
        handles = opts.handles if isinstance(opts.handles, list) else sorted(opts.handles)
        host, port = self._meeting_place(handles, opts.uuid)
        self._used_uuids.add(opts.uuid)
        rank = handles.index(self._handle)
        size = len(handles)
        # The old job ends first, so that its members' calls fail and its ports are free.
        self._backend.abort()
        unjoined = unjoined_world(self._rank, self._size)
        self._backend.attach(unjoined)

        patience = self._timeout if opts.timeout is None else opts.timeout
        try:
            server = TCPStore(host, port, timeout=patience) if rank else self._server
            store = PrefixStore(str(opts.uuid), server)
            group = join_group(store, rank, size, patience, is_world=True)
        except (dist.DistNetworkError, dist.DistStoreError) as error:
            problem = f"reconfigure cannot reach rank 0 ({host}:{port}): {error}"
            raise backend_error(problem, [0]) from error
        if opts.timeout is not None:
            group.context.set_timeout(self._timeout)
        self._backend.attach(group)
        unjoined.close()
        self._renumber(rank, size)
        return group.ended("reconfigure", Plan(rank, size))

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        # A group without members takes the timeout when it gets them.
        with contextlib.suppress(dist.DistBackendError):
            super().set_timeout(timeout)

    def _meeting_place(self, handles: list[str], uuid: int) -> tuple[str, int]:
        """Checks the options, and returns the host and the port of the first member's store."""
        places = []
        for handle in handles:
            if (match := _HANDLE.fullmatch(handle)) is None:
                raise backend_error(f"reconfigure has {handle!r}, which is no handle of tierce's")
            places.append((match["host"], int(match["port"])))
        if len(set(handles)) < len(handles):
            raise backend_error("reconfigure has a handle twice: expected one for each member")
        if self._handle not in handles:
            raise backend_error("reconfigure lacks this rank's handle: only members call it")
        if uuid in self._used_uuids:
            raise backend_error(f"reconfigure has the uuid {uuid} again: expected a new one")
        return places[0]

    def _renumber(self, rank: int, size: int) -> None:
        self._rank = rank
        self._size = size
        distributed_c10d._world.pg_group_ranks[self] = {each: each for each in range(size)}
        c10d._set_global_rank(rank)
