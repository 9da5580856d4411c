"""The handle of a call that has been started."""

import itertools
import threading
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ._compat import future_of
from ._completer import Completer
from ._errors import backend_error
from ._native import Call, Context
from ._plan import Plan
from ._recorder import Outcome
from ._streams import Turn, current_stream, is_capturing, is_from_allocator, on_private_stream, raw

_ZERO = timedelta(0)


class CallSite:
    """What a call needs of its group."""

    def __init__(self, context: Context, completer: Completer, rank: int, size: int) -> None:
        self.context = context
        self.completer = completer
        self.rank, self.size = rank, size
        # How many collectives have been started, refused ones included.
        self.started = 0
        # Whether a wait on a GPU blocks the host, so that no stream goes ahead of a call.
        self.waits_on_host = False


class Work(dist.Work):
    """Whoever first sees that the calls have ended finishes the plan, and completes the future."""

    def __init__(
        self,
        group: CallSite,
        name: str,
        plan: Plan,
        calls: list[Call],
        stream: torch.cuda.Stream | None = None,
        is_message: bool = False,
    ) -> None:
        super().__init__()
        self._group, self._name, self._plan, self._calls = group, name, plan, calls
        self._stream = stream
        self._is_message = is_message
        self._turn = None if is_message else Turn(id(group), group.started)
        self._lock = threading.RLock()
        self._is_settled = self._is_watched = False
        self._error: Exception | None = None
        self._sender: int | None = None
        self._future: Future[list[Tensor]] | None = None
        self._promise: Future[list[Tensor]] | None = None
        self._outcome: Outcome | None = None
        # The completer's token for the report of the outcome.
        self._report: int | None = None
        # Once a stream has queued the plan's copies, the end of those.
        self._copied: torch.cuda.Event | None = None
        self._is_captured = not calls and is_capturing(plan)
        if stream is not None and not calls:
            self._queue_copies(stream)
        elif plan.copies:
            self._watch()

    def wait(self, timeout: timedelta | None = _ZERO) -> bool:
        """On a GPU, the current stream follows the call, and the host need not wait for its end."""
        stream = current_stream(self._plan)
        limit = timeout if timeout is not None and timeout > _ZERO else None
        if stream is not None and limit is None and self._may_go_ahead():
            try:
                self._go_ahead(stream)
            except dist.DistBackendError:
                self._group.context.acknowledge()
                raise
        elif self._ends_within(limit):
            self._settle()
        else:
            raise backend_error(
                f"{self._name} has not ended within the timeout of {limit} given to wait: "
                "it goes on, and waits for another rank"
            )
        if self._error is not None:
            self._group.context.acknowledge()
            # With its traceback, it would keep this work and its tensors in a cycle.
            raise self._error.with_traceback(None)
        if stream is not None:
            self._follow_copies(stream)
        if self._name == "barrier":
            self._group.completer.catch_up()
        return True

    def block_current_stream(self) -> None:
        self.wait()

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        has_ended = self._settle_if_ended()
        if has_ended and self._error is None and self._copied is not None:
            return self._is_captured or self._copied.query()
        return has_ended

    def result(self) -> list[Tensor]:
        self.wait()
        return self._plan.results

    def source_rank(self) -> int:
        self._ends_within(None)
        self._settle()
        self.wait()
        if self._sender is None:
            raise backend_error(f"{self._name} has no source rank: it is no receive")
        return self._sender

    # `dist.recv` asks by this name.
    _source_rank = source_rank

    def get_future(self) -> Future[list[Tensor]]:
        """On a GPU it is complete at once, with a stream that follows the call, as NCCL's is."""
        with self._lock:
            if self._future is None:
                promise: Future[list[Tensor]]
                promise = Future(devices=[self._stream.device] if self._stream else [])
                self._future = future_of(promise)
                if not self._completes_on_stream(promise):
                    self._promise = promise
                    self._watch()
        self._settle_if_ended()
        return self._future

    def get_future_result(self) -> Future[int]:
        """Gives `SUCCESS` or raises the call's error, once the call has ended, on a GPU too.

        The flight recorder asks this of every call. A thread's wake-up would take longer than most
        messages on the host do, so theirs ends only once something has seen their end, as with Gloo.
        """
        return self._get_outcome(is_watched=self._plan.is_on_gpu or not self._is_message).future

    def watched_result(self) -> Future[int]:
        """As `get_future_result`, but it is complete at a message's end too."""
        return self._get_outcome(is_watched=True).future

    def _get_outcome(self, is_watched: bool) -> Outcome:
        with self._lock:
            if self._outcome is None:
                self._outcome = Outcome(self._calls)
            if self._is_settled or not self._calls:
                self._outcome.report(self._error)
            elif is_watched and not self._is_watched and self._report is None:
                report = self._outcome.report_if_ended
                self._report = self._group.completer.after(self._calls[-1], report, is_quick=True)
            return self._outcome

    def _completes_on_stream(self, promise: Future[list[Tensor]]) -> bool:
        if self._stream is None:
            return False
        if self._is_captured:
            self.wait()
            promise.set_result(self._plan.results)
            return True
        if not (self._may_go_ahead() and self._calls[-1].is_queued()):
            return False
        with on_private_stream(self._stream.device.index, self._calls[-1], self._turn):
            stream = torch.cuda.current_stream()
            try:
                self._go_ahead(stream)
            except dist.DistBackendError:
                return False
            self._follow_copies(stream)
            promise.set_result(self._plan.results)
        return True

    def _watch(self) -> None:
        if self._calls and not self._is_watched:
            self._is_watched = True
            settle = self._settle_if_ended
            self._group.completer.after(self._calls[-1], settle, replaces=self._report)

    def _ends_within(self, limit: timedelta | None) -> bool:
        if not self._calls:
            return True
        if limit is None and self._is_message:
            self._calls[-1].wait_for_message()
            return True
        return self._calls[-1].ends_within(limit)

    def _may_go_ahead(self) -> bool:
        if self._group.waits_on_host:
            return False
        return bool(self._calls) and not self._is_settled and not is_capturing(self._plan)

    def _go_ahead(self, stream: torch.cuda.Stream) -> None:
        for call in self._calls:
            call.order_before(raw(stream))
        # The stream now follows the calls, so PyTorch's allocator can guard their memory.
        for call in self._calls:
            for tensor in call.take_owners(is_from_allocator):
                tensor.record_stream(stream)
        with self._lock:
            if self._plan.copies:
                self._queue_copies(stream)

    def _queue_copies(self, stream: torch.cuda.Stream) -> None:
        self._plan.finish()
        for tensor in filter(is_from_allocator, itertools.chain(*self._plan.copies)):
            tensor.record_stream(stream)
        self._plan.copies.clear()
        self._copied = stream.record_event()

    def _follow_copies(self, stream: torch.cuda.Stream) -> None:
        """A capture cannot wait for work outside it, nor can anything else for work inside."""
        if self._copied is not None and self._is_captured == is_capturing(self._plan):
            stream.wait_event(self._copied)

    def _settle_if_ended(self) -> bool:
        if has_ended := self._ends_within(_ZERO):
            self._settle()
        return has_ended

    def _settle(self) -> None:
        with self._lock:
            if not self._is_settled:
                self._finish()
                self._is_settled = True
                if self._outcome is not None:
                    self._outcome.report(self._error)
            promise, self._promise = self._promise, None
        # This runs users' callbacks, so it holds no lock.
        if promise is not None and self._error is not None:
            promise.set_exception(self._error)  # type: ignore[arg-type]
        elif promise is not None and self._stream is None:
            promise.set_result(self._plan.results)
        elif promise is not None and self._stream is not None:
            with on_private_stream(self._stream.device.index):
                self._follow_copies(torch.cuda.current_stream())
                promise.set_result(self._plan.results)

    def _finish(self) -> None:
        try:
            for call in self._calls:
                self._sender = call.check()
            if self._plan.copies and self._stream is not None:
                with on_private_stream(self._stream.device.index) as stream:
                    self._plan.finish()
                    stream.synchronize()
            elif self._plan.copies:
                self._plan.finish()
            self._plan.copies.clear()
        except Exception as error:  # noqa: BLE001 - it is raised again for whoever waits
            self._error = error.with_traceback(None)
