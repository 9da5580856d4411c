"""Data parallelism that outlives changes of members."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .members import Members

# Newer versions of PyTorch have the first name, and warn of the second.
_BUFFER_OPTIONS = ("forward_sync_buffers", "broadcast_buffers")
_KNOWN_OPTIONS = inspect.signature(DistributedDataParallel.__init__).parameters
# DDP's own sizes for its first bucket and the rest, in MiB.
_BUCKET_SIZES = [1, 25]


class DataParallel(nn.Module):
    """Stands for a `DistributedDataParallel`, which it makes anew for each default process group.

    It does so in the first forward pass, which all members reach together. Newcomers call
    `data_parallel` at a time when the others do not.
    """

    def __init__(self, module: nn.Module, members: Members, options: dict[str, Any]) -> None:
        super().__init__()
        self.module = module
        self._members = members
        # The job keeps the parameters and the buffers alike itself.
        self._options: dict[str, Any] = {"init_sync": False} | options
        if not options.keys() & _BUFFER_OPTIONS:
            self._options[next(name for name in _BUFFER_OPTIONS if name in _KNOWN_OPTIONS)] = False
        self._hooks: list[tuple[object, Any]] = []
        self._generation = 0
        # In a list, since it must not count as a submodule.
        self._current: list[DistributedDataParallel] = []

    def _ddp(self) -> DistributedDataParallel:
        if self._generation != self._members.generation:
            while self._current:
                self._current.pop()._remove_autograd_hooks()
            ddp = DistributedDataParallel(self.module, **(self._first_buckets() | self._options))
            for state, hook in self._hooks:
                ddp.register_comm_hook(state, hook)
            self._current.append(ddp)
            self._generation = self._members.generation
        return self._current[0]

    def _first_buckets(self) -> dict[str, Any]:
        """Returns the option that has a new DDP send its gradients during its first backward pass.

        Without it, that pass has a single bucket, and so every change of members costs a slow step.
        """
        can_list_sizes = (
            "bucket_cap_mb_list" in _KNOWN_OPTIONS
            and self._members.have_one_pytorch
            and not self._options.get("static_graph")
            and torch._dynamo.config.optimize_ddp != "python_reducer"
        )
        if not can_list_sizes:
            return {}
        size = self._options.get("bucket_cap_mb")
        return {"bucket_cap_mb_list": _BUCKET_SIZES if size is None else [size]}

    def forward(self, *arguments: Any, **named: Any) -> Any:
        # One rank may evaluate by itself.
        module = self._ddp() if torch.is_grad_enabled() else self.module
        return module(*arguments, **named)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """As DDP's: gradients accumulate on each rank until a backward pass outside it."""
        with self._ddp().no_sync():
            yield

    def register_comm_hook(self, state: object, hook: Any) -> None:
        """As DDP's. The state must not hold a process group, since those do not last."""
        self._hooks.append((state, hook))
        for ddp in self._current:
            ddp.register_comm_hook(state, hook)
