"""Runs plans on one group's context, from the join to the exit."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._completer import Completer
from ._message import PlainMessage
from ._native import Context, Request
from ._plan import Plan, Refusal, capturing
from ._rendezvous import derive, join
from ._streams import current_stream, is_capturing, raw
from ._work import CallSite, Work

_ZERO = timedelta(0)
_GRACE_AT_EXIT, _GRACE_IN_FAILURE = timedelta(seconds=10), timedelta(seconds=2)
# The library's names for the calls that PyTorch names otherwise.
_LIBRARY_NAMES = {
    "all_gather_coalesced": "all_gather",
    "all_reduce_coalesced": "all_reduce",
    "all_to_all": "all_to_all_varying",
    "monitored_barrier": "barrier",
}
_is_profiling = torch._C._autograd._profiler_enabled
_open: list["Group"] = []


def open_group(place: Any) -> "Group":
    """Joins the group that PyTorch describes. If the world is tierce's, it is derived from that."""
    rank, size = place.group_rank, place.group_size
    members = list(place.global_ranks_in_group)
    is_world = not dist.is_initialized()
    world = next((group for group in reversed(_open) if group.is_world), None)
    if world is not None and not is_world and members and members[rank] == world.rank:
        return world.split(members, place.timeout)
    completer = _open[0].completer if _open else Completer()
    context = join(place.store, rank, size, place.timeout, members, completer.queue)
    return Group(context, completer, rank, members or list(range(size)), is_world)


class Group(CallSite):
    def __init__(
        self, context: Context, completer: Completer, rank: int, members: list[int], is_world: bool
    ) -> None:
        """`members` are its ranks in the world."""
        super().__init__(context, completer, rank, len(members))
        self.members = members
        self.is_world = is_world
        self.collectives = 0
        _open.append(self)

    def split(self, ranks: list[int], timeout: timedelta) -> "Group":
        """Joins the group of these ranks, which must include this one."""
        members = [self.members[rank] for rank in ranks]
        context = derive(self.context, ranks, timeout, members)
        return Group(context, self.completer, ranks.index(self.rank), members, is_world=False)

    def collective(
        self, name: str, options: Any, lay_out: Callable[..., None], *arguments: object
    ) -> Work | None:
        """Gives `None` for a blocking call."""
        self.collectives += 1
        plan = Plan(self.rank, self.size)
        try:
            lay_out(plan, *arguments)
        except Refusal as refusal:
            raise self.refuse(name, refusal) from None
        limit = options.timeout if options.timeout >= _ZERO else None
        with _profiled(name):
            if is_capturing(plan):
                work = self._capture(name, plan, limit)
                return work if options.asyncOp else None
            if options.asyncOp or plan.is_on_gpu:
                work = self._start(name, plan, limit, is_collective=True)
                self.completer.start()
                if options.asyncOp:
                    return work
                work.wait()
                return None
            for step in plan.steps:
                self.context.run(step, limit)
            if plan.copies:
                plan.finish()
        return None

    def run_plain(
        self, options: Any, request: Request | None, source: Tensor | None, target: Tensor | None
    ) -> bool:
        """Makes a blocking call on plain tensors, if this is one. Returns whether it has."""
        if request is None or options.asyncOp or options.timeout >= _ZERO or _is_profiling():
            return False
        self.collectives += 1
        if self.context.run_plain(request, source, target):
            return True
        self.collectives -= 1
        return False

    def start_plain(
        self, tensors: list[Tensor], peer: int, tag: int, is_send: bool
    ) -> PlainMessage | None:
        """Starts a message on a plain tensor, if this is one."""
        if len(tensors) != 1 or not 0 <= peer < self.size or tag < 0 or _is_profiling():
            return None
        self.completer.start()
        # The view keeps the memory of this moment, whatever becomes of the tensor.
        view = tensors[0].data
        if is_send:
            call = self.context.start_plain(Request.send(peer, tag), view, None)
            return PlainMessage(self, "send", call, []) if call else None
        call = self.context.start_plain(Request.recv(peer, tag), None, view)
        return PlainMessage(self, "recv", call, tensors) if call else None

    def message(self, name: str, lay_out: Callable[..., None], *arguments: object) -> Work:
        plan = Plan(self.rank, self.size)
        try:
            lay_out(plan, *arguments)
            if is_capturing(plan):
                raise Refusal(capturing("message"))
        except Refusal as refusal:
            raise dist.DistBackendError(f"{name} has {refusal}") from None
        self.completer.start()
        with _profiled(name):
            return self._start(name, plan, None, is_collective=False)

    def refuse(self, name: str, refusal: Refusal) -> dist.DistBackendError:
        """Has the library give the refused call its turn.

        Where other ranks made the call, they then hear of a mismatch. They would otherwise wait,
        or take this rank's next call for it.
        """
        self.started += 1
        self.context.start((Request.refused(_LIBRARY_NAMES.get(name, name)), "uint8", None, None))
        return dist.DistBackendError(f"{name} has {refusal}")

    def _start(self, name: str, plan: Plan, limit: timedelta | None, is_collective: bool) -> Work:
        stream = current_stream(plan)
        place = None if stream is None else raw(stream)
        calls = [self.context.start(step, limit, place) for step in plan.steps]
        # The calls hold their own tensors, and let go when they end.
        plan.steps.clear()
        if is_collective:
            self.started += 1
        return Work(self, name, plan, calls, stream, is_message=not is_collective)

    def _capture(self, name: str, plan: Plan, limit: timedelta | None) -> Work:
        stream = torch.cuda.current_stream(plan.device)
        for step in plan.steps:
            self.context.capture(step, limit, raw(stream))
        plan.steps.clear()
        self.started += 1
        return Work(self, name, plan, [], stream)

    def ended(self, name: str, plan: Plan) -> Work:
        """The handle of a call whose results are there, or are queued on the current stream."""
        return Work(self, name, plan, [], current_stream(plan))

    def drain(self, grace: timedelta | None) -> None:
        """Lets the calls that were started end. Blocking calls still work afterwards."""
        is_failing = bool(sys.exc_info()[1] or getattr(sys, "last_value", None))
        self.context.drain(_GRACE_IN_FAILURE if is_failing else grace, is_failing)
        self.completer.catch_up()

    def check_exit(self) -> None:
        """Ends the process if a stream follows a failed call that the program knows nothing of."""
        # A future's error, such as DDP's, reaches the program without the library's knowledge.
        if isinstance(sys.exc_info()[1], RuntimeError):
            self.context.acknowledge()
        self.context.exit_if_unacknowledged()

    def close(self) -> None:
        if self in _open:
            _open.remove(self)
            try:
                self.drain(None)
                self.check_exit()
            finally:
                if not _open:
                    self.completer.stop()
                self.context.close()


def _profiled(name: str) -> contextlib.AbstractContextManager[object]:
    if _is_profiling():
        return torch.profiler.record_function(f"tierce:{name}")
    return _UNPROFILED


_UNPROFILED = contextlib.nullcontext()


@atexit.register
def _wind_down() -> None:
    # The groups stay open, since handlers that were registered earlier run later.
    try:
        for group in _open[::-1]:
            group.drain(_GRACE_AT_EXIT)
            group.check_exit()
    finally:
        if _open:
            _open[0].completer.stop()


# A child has none of the threads, and must leave its parent's groups alone.
os.register_at_fork(after_in_child=_open.clear)
