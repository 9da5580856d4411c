"""Joins a group: as a new job, through PyTorch's store, or as some of the ranks of another."""

import contextlib
import os
import time
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from ._native import Context, Queue, Request


class _Store:
    """The store as the library wants it.

    PyTorch reuses a store and its keys for a later group, and for a restarted job. So nothing
    stays there after a join, and each restart has keys of its own in case a kill left some.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._suffix = "/" + os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._published: list[str] = []

    def set(self, key: str, value: bytes) -> None:
        self._published.append(key + self._suffix)
        self._store.set(key + self._suffix, value.decode())

    def get(self, key: str, timeout: timedelta) -> bytes:
        # The store's own wait would not end on Ctrl-C.
        start, key = time.monotonic(), key + self._suffix
        with contextlib.suppress(NotImplementedError):
            while not self._store.check([key]):
                waited = time.monotonic() - start
                if waited > timeout.total_seconds():
                    raise dist.DistBackendError(
                        f"joining timed out after {timeout} (the timeout of the group): "
                        "missing rank 0, which never joined"
                    )
                time.sleep(min(0.001 + waited / 16, 0.1))
        return self._store.get(key)

    def withdraw(self) -> None:
        for key in self._published:
            # Not every store can delete.
            with contextlib.suppress(RuntimeError):
                self._store.delete_key(key)


def _uses_variable(timeout: timedelta) -> bool:
    """PyTorch's default gives way to `TIERCE_TIMEOUT`."""
    is_default = timeout == dist.constants.default_pg_timeout
    return is_default and bool(os.environ.get("TIERCE_TIMEOUT", "").strip())


def _postscript(members: list[int]) -> str:
    if members == list(range(len(members))):
        return ""
    shown = ", ".join(map(str, members[:16])) + (", …" if len(members) > 16 else "")
    return f" [in the group whose ranks 0 to {len(members) - 1} are the world's {shown}]"


def join(
    store: Store, rank: int, size: int, timeout: timedelta, members: list[int], queue: Queue
) -> Context:
    """Forms a job. `members` are the group's ranks in the world, or none for the world itself."""
    adapter = _Store(store)
    chosen = None if _uses_variable(timeout) else timeout
    try:
        context = Context(adapter, rank, size, chosen, queue, _postscript(members))
    finally:
        adapter.withdraw()
    # Nobody may get on to a later group while the key is there.
    context.run((Request.barrier(), "uint8", None, None))
    return context


def derive(parent: Context, ranks: list[int], timeout: timedelta, members: list[int]) -> Context:
    """Joins the group of these `ranks` of `parent`, which are the world's `members`."""
    return parent.group(ranks, None if _uses_variable(timeout) else timeout, _postscript(members))
