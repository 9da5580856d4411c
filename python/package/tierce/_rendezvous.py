"""Joins a group: as a new job, through PyTorch's store, or as some of the ranks of another."""

import contextlib
import ipaddress
import os
import socket
import time
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from ._errors import backend_error
from ._native import Context, Queue, Request, chosen_address

# Earlier releases use these keys too. So their ranks meet ours, and are refused in words.
_SUFFIX = "/0"


def _host_of(store: Store) -> str | None:
    """The host that the user gave for the store, in `MASTER_ADDR` or in a `tcp://` address."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, TCPStore) else None


def own_host(store: Store) -> str:
    """The address that the variables give, or else the one that routes to the store's host."""
    if address := chosen_address():
        return address
    if (host := _host_of(store)) is None:
        return socket.gethostname()
    with contextlib.suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            # This only chooses a route, and sends nothing.
            probe.connect(target)
            address = str(probe.getsockname()[0])
        # A machine's own name may stand for a loopback address, but only on that machine.
        return host if ipaddress.ip_address(address).is_loopback else address
    return socket.gethostname()


class _Store:
    """The store as the library wants it.

    PyTorch reuses a store and its keys for a later group, so nothing stays there after a join. A
    killed rank 0 does leave its key, and the library then reads it until a new one replaces it.
    """

    def __init__(self, store: Store, members: list[int]) -> None:
        self.host = _host_of(store)
        self._store = store
        self._members = members
        self._published: list[str] = []
        self._seen: dict[str, bytes] = {}

    def set(self, key: str, value: bytes) -> None:
        self._published.append(key + _SUFFIX)
        self._store.set(key + _SUFFIX, value.decode())

    def get(self, key: str, timeout: timedelta) -> bytes:
        # The store's own wait would not end on Ctrl-C.
        start = time.monotonic()
        key += _SUFFIX
        with contextlib.suppress(NotImplementedError):
            while not self._store.check([key]):
                if key in self._seen:
                    return self._seen[key]
                waited = time.monotonic() - start
                if waited > timeout.total_seconds():
                    raise backend_error(
                        f"joining timed out after {timeout} (the timeout of the group): "
                        "missing rank 0, which never joined",
                        [0],
                        self._members,
                    )
                time.sleep(min(0.001 + waited / 16, 0.1))
        self._seen[key] = self._store.get(key)
        return self._seen[key]

    def withdraw(self) -> None:
        for key in self._published:
            # Not every store can delete.
            with contextlib.suppress(RuntimeError):
                self._store.delete_key(key)


def _uses_variable(timeout: timedelta) -> bool:
    """PyTorch's default gives way to `TIERCE_TIMEOUT`."""
    is_default = timeout == dist.constants.default_pg_timeout
    return is_default and bool(os.environ.get("TIERCE_TIMEOUT", "").strip())


def join(
    store: Store, rank: int, size: int, timeout: timedelta, members: list[int], queue: Queue
) -> Context:
    """Forms a job. `members` are the group's ranks in the world, or none for the world itself."""
    adapter = _Store(store, members)
    chosen = None if _uses_variable(timeout) else timeout
    try:
        context = Context(adapter, rank, size, chosen, queue, members)
    finally:
        adapter.withdraw()
    # Nobody may get on to a later group while the key is there.
    context.run((Request.barrier(), "uint8", None, None))
    return context


def derive(parent: Context, ranks: list[int], timeout: timedelta, members: list[int]) -> Context:
    """Joins the group of these `ranks` of `parent`, which are the world's `members`."""
    return parent.group(ranks, None if _uses_variable(timeout) else timeout, members)
