"""Runs plans on one group's context, from the join to the exit."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from ._completer import Completer
from ._errors import backend_error
from ._grace import GRACE_AT_EXIT, GRACE_IN_FAILURE
from ._message import PlainMessage
from ._native import Context, Request
from ._plan import Plan, Refusal, capturing
from ._profiler import Span, is_profiling
from ._recorder import FinishedWork, is_recording
from ._rendezvous import derive, join
from ._streams import current_stream, is_capturing, raw
from ._work import CallSite, Work

_ZERO = timedelta(0)
# The library's names for the calls that PyTorch names otherwise.
_LIBRARY_NAMES = {
    "all_gather_coalesced": "all_gather",
    "all_reduce_coalesced": "all_reduce",
    "all_to_all": "all_to_all_varying",
    "monitored_barrier": "barrier",
}
_open: list["Group"] = []
_handed_over: ContextVar["Group | None"] = ContextVar("handed_over", default=None)


def open_group(place: Any) -> "Group":
    """Joins the group that PyTorch describes. If the world is tierce's, it is derived from that."""
    group = _handed_over.get() or _join_place(place)
    group.name = place.group_id
    return group


@contextlib.contextmanager
def handing_over(group: "Group") -> Iterator[None]:
    """The process group that PyTorch makes in this block takes `group`, and joins nothing."""
    token = _handed_over.set(group)
    try:
        yield
    finally:
        _handed_over.reset(token)


def _join_place(place: Any) -> "Group":
    rank = place.group_rank
    members = list(place.global_ranks_in_group)
    is_world = not dist.is_initialized()
    world = _world()
    if world is not None and not is_world and members and members[rank] == world.rank:
        return world.split(members, place.timeout)
    return join_group(place.store, rank, place.group_size, place.timeout, members, is_world)


def join_group(
    store: Store,
    rank: int,
    size: int,
    timeout: timedelta,
    members: Sequence[int] = (),
    is_world: bool = False,
) -> "Group":
    """Forms a new job. `members` are its ranks in the world, if those differ from its own."""
    completer = _completer()
    context = join(store, rank, size, timeout, list(members), completer.queue)
    return Group(context, completer, rank, list(members or range(size)), is_world)


def unjoined_world(rank: int, size: int) -> "Group":
    """A world that refuses every call, since it has yet to be reconfigured."""
    completer = _completer()
    return Group(Context.unjoined(completer.queue), completer, rank, list(range(size)), True)


def world_group(caller: str) -> "Group":
    if (world := _world()) is None:
        raise backend_error(f'{caller} needs a default group: call init_process_group("tierce")')
    return world


def named_group(name: str) -> "Group":
    return next(group for group in reversed(_open) if group.name == name)


def open_groups() -> list["Group"]:
    return _open.copy()


def _world() -> "Group | None":
    return next((group for group in reversed(_open) if group.is_world), None)


def _completer() -> Completer:
    return _open[0].completer if _open else Completer()


class Group(CallSite):
    def __init__(
        self, context: Context, completer: Completer, rank: int, members: list[int], is_world: bool
    ) -> None:
        """`members` are its ranks in the world."""
        super().__init__(context, completer, rank, len(members))
        self.members = members
        self.is_world = is_world
        self.collectives = 0
        # PyTorch's name for it.
        self.name: str | None = None
        self.wire: str | None = None
        # Groups that share their links have the same one.
        self.job = object()
        # What a blocking call returns.
        self.finished = FinishedWork() if is_recording() else None
        _open.append(self)

    def split(self, ranks: list[int], timeout: timedelta) -> "Group":
        """Joins the group of these ranks, which must include this one."""
        members = [self.members[rank] for rank in ranks]
        context = derive(self.context, ranks, timeout, members)
        return self._child(context, ranks.index(self.rank), members, is_world=False)

    def shrink(self, excluded: list[int], aborts: bool) -> "Group":
        """Joins the group of the other ranks. If this is the world, that is the new world."""
        # A survivor that waits for this rank in a group that is to go would never come otherwise.
        if aborts:
            self.abort()
        for group in _open.copy() if self.is_world else []:
            if group is not self and group.job is self.job:
                group.abort()
        kept = [rank for rank in range(self.size) if rank not in excluded]
        members = list(range(len(kept))) if self.is_world else [self.members[r] for r in kept]
        context = self.context.shrink(excluded, members)
        return self._child(context, kept.index(self.rank), members, self.is_world)

    def _child(self, context: Context, rank: int, members: list[int], is_world: bool) -> "Group":
        child = Group(context, self.completer, rank, members, is_world)
        child.job = self.job
        child.waits_on_host = self.waits_on_host
        if self.wire is not None:
            child.set_wire(self.wire)
        return child

    def set_wire(self, wire: str) -> None:
        self.context.set_wire(wire)
        self.wire = wire

    def abort(self) -> None:
        self.context.abort("its process group was aborted")

    def collective(
        self, name: str, options: Any, lay_out: Callable[..., None], *arguments: object
    ) -> dist.Work | None:
        """Gives `None` for a blocking call, unless the flight recorder is on."""
        self.collectives += 1
        plan = Plan(self.rank, self.size)
        try:
            lay_out(plan, *arguments)
        except Refusal as refusal:
            raise self.refuse(name, refusal) from None
        limit = options.timeout if options.timeout >= _ZERO else None
        with Span(name, arguments) as span:
            if is_capturing(plan):
                work = self._capture(name, plan, limit)
                return work if options.asyncOp else self.finished
            if options.asyncOp or plan.is_on_gpu:
                work = self._start(name, plan, limit, is_collective=True)
                self.completer.start()
                span.follow(work)
                if options.asyncOp:
                    return work
                work.wait()
                # The call is only queued, so the recorder needs its own handle.
                return None if self.finished is None else work
            for step in plan.steps:
                self.context.run(step, limit)
            if plan.copies:
                plan.finish()
        return self.finished

    def run_plain(
        self, options: Any, request: Request | None, source: Tensor | None, target: Tensor | None
    ) -> bool:
        """Makes a blocking call on plain tensors, if this is one. Returns whether it has."""
        if request is None or options.asyncOp or options.timeout >= _ZERO or is_profiling():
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
        if len(tensors) != 1 or not 0 <= peer < self.size or tag < 0 or is_profiling():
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
            raise backend_error(f"{name} has {refusal}") from None
        self.completer.start()
        with Span(name, arguments) as span:
            work = self._start(name, plan, None, is_collective=False)
            span.follow(work)
            return work

    def refuse(self, name: str, refusal: Refusal) -> dist.DistBackendError:
        """Has the library give the refused call its turn.

        Where other ranks made the call, they then hear of a mismatch. They would otherwise wait,
        or take this rank's next call for it.
        """
        self.started += 1
        self.context.start((Request.refused(_LIBRARY_NAMES.get(name, name)), "uint8", None, None))
        return backend_error(f"{name} has {refusal}")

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
        self.context.drain(GRACE_IN_FAILURE if is_failing else grace, is_failing)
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


@atexit.register
def _wind_down() -> None:
    # The groups stay open, since handlers that were registered earlier run later.
    try:
        for group in _open[::-1]:
            group.drain(GRACE_AT_EXIT)
            group.check_exit()
    finally:
        if _open:
            _open[0].completer.stop()


# A child has none of the threads, and must leave its parent's groups alone.
os.register_at_fork(after_in_child=_open.clear)
