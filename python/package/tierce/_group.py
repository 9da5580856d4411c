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
from ._native import Call, Context, Request
from ._plan import NO_MEMORY, Plan, Refusal, plain_all_reduce
from ._streams import current_stream, raw
from ._work import Work

_ZERO = timedelta(0)
_GRACE_AT_EXIT, _GRACE_IN_FAILURE = timedelta(seconds=10), timedelta(seconds=2)
_is_profiling = torch._C._autograd._profiler_enabled
_open: list["Group"] = []


class Group:
    def __init__(self, context: Context, rank: int, size: int) -> None:
        self.context, self.rank, self.size = context, rank, size
        self.collectives = 0
        # How many collectives have been started, refused ones included.
        self.started = 0
        self.completer = Completer(context)
        _open.append(self)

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
            if options.asyncOp or limit is not None or plan.is_on_gpu:
                work = self._start(name, plan, limit, is_collective=True)
                self.completer.start()
                if options.asyncOp:
                    return work
                work.wait()
                return None
            for step in plan.steps:
                self.context.run(*step)
            if plan.copies:
                plan.finish()
        return None

    def all_reduce_at_once(self, tensor: Tensor, options: Any) -> bool:
        """Makes the most common call, if this is one. Says whether it has."""
        if options.asyncOp or options.timeout >= _ZERO or _is_profiling():
            return False
        if (step := plain_all_reduce(tensor, options.reduceOp)) is None:
            return False
        self.collectives += 1
        self.context.run(*step)
        return True

    def message(self, name: str, lay_out: Callable[..., None], *arguments: object) -> Work:
        plan = Plan(self.rank, self.size)
        try:
            lay_out(plan, *arguments)
        except Refusal as refusal:
            raise dist.DistBackendError(f"{name} has {refusal}") from None
        self.completer.start()
        with _profiled(name):
            return self._start(name, plan, None, is_collective=False)

    def refuse(self, name: str, refusal: Refusal) -> dist.DistBackendError:
        """Takes the call's turn with one that the library refuses too.

        Where other ranks made the call, they then hear of a mismatch. They would otherwise wait,
        or take this rank's next call for it.
        """
        self.started += 1
        self.context.start(Request.AllReduce("AVG"), "uint8", NO_MEMORY, NO_MEMORY, None)
        return dist.DistBackendError(f"{name} has {refusal}")

    def _start(self, name: str, plan: Plan, limit: timedelta | None, is_collective: bool) -> Work:
        stream = current_stream(plan)
        place = None if stream is None else raw(stream)
        calls = [self.context.start(*step, place) for step in plan.steps]
        # The calls hold their own tensors, and let go when they end.
        plan.steps.clear()
        if is_collective:
            self.started += 1
        return Work(self, name, plan, calls, stream, limit, is_message=not is_collective)

    def ended(self, name: str, plan: Plan) -> Work:
        """The handle of a call whose results are there, or are queued on the current stream."""
        if (stream := current_stream(plan)) is not None:
            stream.synchronize()
        return Work(self, name, plan, [], stream)

    def enforce(self, call: Call, is_message: bool, limit: timedelta, spent: timedelta) -> None:
        """Waits for a call that has a timeout of its own.

        The library knows who is missing, but has one timeout for all calls. So a shorter one takes
        effect only once it has run out, when the group is about to fail anyway.
        """
        if call.ends_within(_ZERO):
            return
        context, usual = self.context, self.context.timeout(is_message)
        try:
            context.set_timeout(is_message, max(usual, limit))
            if not call.ends_within(max(limit - spent, _ZERO)):
                context.set_timeout(is_message, limit)
                call.ends_within(None)
        finally:
            context.set_timeout(is_message, usual)

    def wind_down(self, grace: timedelta | None) -> None:
        """Lets the calls that were started end, and then the threads. Blocking calls still work."""
        is_failing = sys.exc_info()[1] or getattr(sys, "last_value", None)
        try:
            self.context.drain(_GRACE_IN_FAILURE if is_failing else grace)
        finally:
            self.completer.stop()
        # A future's error, such as DDP's, reaches the program without the library's knowledge.
        if isinstance(sys.exc_info()[1], RuntimeError):
            self.context.acknowledge()
        self.context.exit_if_unacknowledged()

    def close(self) -> None:
        if self in _open:
            _open.remove(self)
            try:
                self.wind_down(None)
            finally:
                self.context.close()


def _profiled(name: str) -> contextlib.AbstractContextManager[object]:
    if _is_profiling():
        return torch.profiler.record_function(f"tierce:{name}")
    return _UNPROFILED


_UNPROFILED = contextlib.nullcontext()


@atexit.register
def _wind_down() -> None:
    # The groups stay open, since handlers that were registered earlier run later.
    for group in _open[::-1]:
        group.wind_down(_GRACE_AT_EXIT)


# A child has none of the threads, and must leave its parent's groups alone.
os.register_at_fork(after_in_child=_open.clear)
