"""The current members of an elastic job, and the default process group that stands for them."""

import os
import sys
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import HashStore

from .. import _group as groups
from .. import _native as native
from .._completer import Completer
from .._errors import backend_error
from .._native import Call, Context, Request

# The news of a loss can trail the error that it has caused, as when a rank aborts its calls and then exits.
_NEWS_DELAY = 5.0


class Members:
    """Its own calls use a context apart from the program's groups, and tensors on the host."""

    def __init__(self) -> None:
        self.is_newcomer = bool(os.environ.get("TIERCE_JOIN", "").strip())
        self._adopt(native.join_elastic(native.Queue()))
        # It changes whenever the default process group has been made anew.
        self.generation = 0
        # Whether the latest roll has shown them all to run the same version of PyTorch.
        self.have_one_pytorch = False

    def _adopt(self, context: Context) -> None:
        self._context = context
        self.rank, self.places = native.describe_members(context)
        self.size = len(self.places)

    def count_newcomers(self) -> int:
        return native.count_newcomers(self._context)

    def sum(self, numbers: Sequence[int]) -> list[int]:
        total = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        self._context.run_plain(Request.all_reduce("SUM"), None, total)
        return total.tolist()

    def gather(self, numbers: Sequence[int]) -> list[list[int]]:
        own = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        rows = own.new_empty(self.size, len(numbers))
        self._context.run_plain(Request.all_gather(), own, rows)
        return rows.tolist()

    def start(self, request: Request, data: Tensor, is_source: bool) -> Call:
        """Starts a broadcast or a message on a flat tensor of bytes."""
        memory = (data.data_ptr(), data.numel(), data)
        input, output = (memory, None) if is_source else (None, memory)
        return self._context.start((request, "uint8", input, output))

    def has_lost_one(self) -> bool:
        """For the time after an error. Returns whether a loss is its cause, and waits to be sure."""
        deadline = time.monotonic() + _NEWS_DELAY
        while not native.has_lost_member(self._context):
            contexts = [self._context, *(group.context for group in groups.open_groups())]
            if time.monotonic() > deadline or not any(map(native.has_failed, contexts)):
                return False
            time.sleep(0.001)
        return True

    def watch(self, is_watching: bool) -> None:
        native.watch_members(self._context, is_watching)

    def await_calls(self) -> None:
        """Lets the program's collectives end, and raises if any has failed, even one that it has ignored."""
        for group in groups.open_groups():
            group.context.drain(None, False)
            if native.has_failed(group.context):
                raise backend_error("a call of this attempt has failed, so it cannot be committed")

    def grow(self) -> bool:
        """Returns whether newcomers have joined. The default group must then be made anew."""
        larger = native.grow(self._context)
        if larger is not None:
            self._replace(larger)
        return larger is not None

    def shrink(self, abort: bool) -> None:
        """With `abort`, ranks that wait for this one in any group stop waiting."""
        for group in groups.open_groups() if abort else []:
            group.context.abort("a rank of the job was lost")
        self._replace(native.shrink(self._context))

    def _replace(self, context: Context) -> None:
        self._context.close()
        self._adopt(context)

    def make_default_group(self) -> None:
        self._destroy_groups()
        completer = Completer()
        ranks = list(range(self.size))
        context = native.group_of_all(self._context, completer.queue)
        world = groups.Group(context, completer, self.rank, ranks, is_world=True)
        # A stream that had gone ahead of a failed call would stop, and end the process.
        world.waits_on_host = True
        # Each call would wrap the hook once more, to put the rank before a traceback.
        hook = sys.excepthook
        with groups.handing_over(world):
            store = HashStore()
            dist.init_process_group("tierce", store=store, rank=self.rank, world_size=self.size)
        sys.excepthook = hook
        self.generation += 1

    def _destroy_groups(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()
        for group in groups.open_groups():
            group.close()

    def leave(self) -> None:
        """The others see at once that this rank has gone, however long its process still runs."""
        for group in groups.open_groups():
            group.context.drain(None, False)
            # A receive that is still open would keep the process in the job.
            group.context.abort("it has left the job")
        self._destroy_groups()
        self._context.close()
