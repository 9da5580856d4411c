"""`tierce.Context`."""

import atexit
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeAlias

from .. import _native as native
from .._grace import GRACE_AT_EXIT, GRACE_IN_FAILURE
from . import ops
from .errors import InvalidInput
from .ops import Array, ReduceOp, Wire
from .pending import Pending, duration

_Arguments = ParamSpec("_Arguments")
_Builder: TypeAlias = Callable[Concatenate[ops.Member, _Arguments], native.Op]

# These share their turn with another collective.
_COLLECTIVES = {"all_reduce_into": "all_reduce", "all_gather_in_place": "all_gather"}
_open: "weakref.WeakSet[Context]" = weakref.WeakSet()


class Envelope(NamedTuple):
    """Describes a message that waits for its receive. `dtype` is a name such as "float32"."""

    sender: int
    tag: int
    len: int
    dtype: str


def _method(
    build: Callable[..., native.Op],
    finish: Callable[[native.Context, native.Op], Any],
    result: object,
) -> Callable[..., Any]:
    name = build.__name__

    def call(self: "Context", /, *arguments: Any, **named: Any) -> Any:
        context = self._catch_up()
        try:
            op = build(self, *arguments, **named)
        except Exception as problem:
            context.refuse(_COLLECTIVES.get(name, name))
            if isinstance(problem, TypeError | ValueError):
                raise InvalidInput(f"{name} is refused: {problem}") from None
            raise
        return finish(context, op)

    call.__name__ = name
    call.__doc__ = build.__doc__
    vars(call)["__signature__"] = inspect.signature(build).replace(return_annotation=result)
    return call


def _blocking(build: _Builder[_Arguments]) -> Callable[Concatenate["Context", _Arguments], None]:
    return _method(build, native.Context.run_op, None)


def _receiving(build: _Builder[_Arguments]) -> Callable[Concatenate["Context", _Arguments], int]:
    return _method(build, native.Context.run_op, int)


def _started(build: _Builder[_Arguments]) -> Callable[Concatenate["Context", _Arguments], Pending]:
    start = _method(build, lambda context, op: Pending(context, context.start_op(op)), Pending)
    start.__name__ = f"start_{build.__name__}"
    start.__doc__ = f"Starts `{build.__name__}`, and returns a `Pending` at once."
    return start


class Context:
    """This process's part in a job. `Context.from_env()` makes one.

    Every rank must make the same collective calls in the same order. An array is anything with the
    buffer protocol or DLPack, on the host or on a CUDA device. A call sees it as a flat run of
    elements, and returns once its result is complete. An output must be writable and C-contiguous.
    """

    def __init__(self, _native: native.Context | None = None) -> None:
        if not isinstance(_native, native.Context):
            raise TypeError("a context comes from tierce.Context.from_env()")
        self._native = _native
        rank, world_size, local_rank, node_count, parent_ranks = native.describe(_native)
        self.rank = rank
        self.world_size = world_size
        self.local_rank = local_rank
        self.node_count = node_count
        # This gives each rank's number in the context that this one was made from.
        self.parent_ranks = parent_ranks
        self._shortcuts = native.Shortcuts(_native, rank)
        self._await_compiled: Callable[[], None] | None = None
        _open.add(self)

    def _follow(self, await_compiled: Callable[[], None]) -> None:
        """Has every later call first wait for those that JAX has dispatched and has yet to make."""
        self._await_compiled = await_compiled
        self._shortcuts = native.Shortcuts(None, self.rank)

    def _catch_up(self) -> native.Context:
        """Returns the native context, once it has been given all of the program's earlier calls."""
        if self._await_compiled is not None:
            self._await_compiled()
        return self._native

    @classmethod
    def from_env(cls) -> "Context":
        """Joins the job that the launcher's variables describe. Without a launcher, it has one rank."""
        return cls(native.join_from_env())

    barrier = _blocking(ops.barrier)
    average = _blocking(ops.average)
    reduce = _blocking(ops.reduce)
    all_gather_in_place = _blocking(ops.all_gather_in_place)
    all_gather_varying = _blocking(ops.all_gather_varying)
    all_to_all_varying = _blocking(ops.all_to_all_varying)
    gather = _blocking(ops.gather)
    scatter = _blocking(ops.scatter)
    send = _blocking(ops.send)
    recv = _receiving(ops.recv)

    start_barrier = _started(ops.barrier)
    start_all_reduce = _started(ops.all_reduce)
    start_all_reduce_into = _started(ops.all_reduce_into)
    start_average = _started(ops.average)
    start_broadcast = _started(ops.broadcast)
    start_reduce = _started(ops.reduce)
    start_all_gather = _started(ops.all_gather)
    start_all_gather_in_place = _started(ops.all_gather_in_place)
    start_all_gather_varying = _started(ops.all_gather_varying)
    start_reduce_scatter = _started(ops.reduce_scatter)
    start_all_to_all = _started(ops.all_to_all)
    start_all_to_all_varying = _started(ops.all_to_all_varying)
    start_gather = _started(ops.gather)
    start_scatter = _started(ops.scatter)
    start_send = _started(ops.send)
    start_recv = _started(ops.recv)
    start_send_recv = _started(ops.send_recv)

    # The most common calls first try a shortcut, which saves about two microseconds.
    _all_reduce = _blocking(ops.all_reduce)
    _all_reduce_into = _blocking(ops.all_reduce_into)
    _broadcast = _blocking(ops.broadcast)
    _all_gather = _blocking(ops.all_gather)
    _reduce_scatter = _blocking(ops.reduce_scatter)
    _all_to_all = _blocking(ops.all_to_all)
    _send_recv = _blocking(ops.send_recv)

    def all_reduce(self, array: Array, op: ReduceOp = "sum", *, wire: Wire | None = None) -> None:
        if wire is not None or not self._shortcuts.all_reduce(array, op):
            self._all_reduce(array, op, wire=wire)

    def all_reduce_into(
        self, input: Array, output: Array, op: ReduceOp = "sum", *, wire: Wire | None = None
    ) -> None:
        if wire is not None or not self._shortcuts.all_reduce_into(input, output, op):
            self._all_reduce_into(input, output, op, wire=wire)

    def broadcast(self, array: Array, root: int) -> None:
        if not self._shortcuts.broadcast(array, root):
            self._broadcast(array, root)

    def all_gather(self, input: Array, output: Array) -> None:
        if not self._shortcuts.all_gather(input, output):
            self._all_gather(input, output)

    def reduce_scatter(
        self, input: Array, output: Array, op: ReduceOp = "sum", *, wire: Wire | None = None
    ) -> None:
        if wire is not None or not self._shortcuts.reduce_scatter(input, output, op):
            self._reduce_scatter(input, output, op, wire=wire)

    def all_to_all(self, input: Array, output: Array) -> None:
        if not self._shortcuts.all_to_all(input, output):
            self._all_to_all(input, output)

    def send_recv(self, input: Array, to: int, output: Array, sender: int) -> None:
        if not self._shortcuts.send_recv(input, to, output, sender):
            self._send_recv(input, to, output, sender)

    all_reduce.__doc__ = ops.all_reduce.__doc__
    all_reduce_into.__doc__ = ops.all_reduce_into.__doc__
    broadcast.__doc__ = ops.broadcast.__doc__
    all_gather.__doc__ = ops.all_gather.__doc__
    reduce_scatter.__doc__ = ops.reduce_scatter.__doc__
    all_to_all.__doc__ = ops.all_to_all.__doc__
    send_recv.__doc__ = ops.send_recv.__doc__

    def probe(
        self, sender: int | None = None, tag: int | None = None, seconds: float = 0
    ) -> Envelope | None:
        """Waits that long for a message that no receive has taken, and leaves it there. `None` accepts any."""
        _check_numbers("probe", [("sender", sender), ("tag", tag)])
        found = native.probe(self._native, sender, tag, duration(seconds))
        return None if found is None else Envelope(*found)

    def group(self, ranks: Iterable[int]) -> "Context":
        """Returns a context of these ranks, in this order. Only they call it, and it waits for them."""
        ranks = list(ranks)
        _check_numbers("group", [("rank", rank) for rank in ranks])
        return Context(self._catch_up().group(ranks, self._native.timeout(), []))

    def shrink(self) -> "Context":
        """After a rank is lost, returns a context of the survivors. Each of them calls it.

        They may disagree on whether the last call finished, so broadcast the state again.
        """
        return Context(native.shrink(self._catch_up()))

    def grow(self) -> "Context | None":
        """Admits the newcomers that are waiting to join an elastic job. Every rank calls it.

        Returns a context with the newcomers last, or `None` if there are none.
        """
        larger = native.grow(self._catch_up())
        return None if larger is None else Context(larger)

    @property
    def sites(self) -> list[int]:
        """Each rank's site, numbered from 0."""
        return self._native.sites()

    @property
    def timeout(self) -> float:
        """The seconds for which this rank's calls wait for ranks that are alive."""
        return self._native.timeout().total_seconds()

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._native.set_timeout(duration(seconds))

    def check(self) -> None:
        """Raises the context's failure if it has failed, without waiting."""
        self._native.check()

    def abort(self, reason: str) -> None:
        """Fails the context on every rank, with this reason. Any thread may call it."""
        self._native.abort(reason)

    def close(self) -> None:
        """Waits for the started collectives, and leaves. Groups that were made from it go on."""
        self._catch_up().drain(None, False)
        self._native.close()

    def __enter__(self) -> "Context":  # noqa: PYI034 - Python 3.10 has no Self
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind is not None and issubclass(kind, Exception | KeyboardInterrupt):
            self._native.drain(GRACE_IN_FAILURE, True)
        self.close()

    def __repr__(self) -> str:
        return (
            f"<tierce.Context: rank {self.rank} of {self.world_size}, on {self.node_count} nodes>"
        )


def _check_numbers(call: str, numbers: list[tuple[str, int | None]]) -> None:
    try:
        for name, number in numbers:
            if number is not None:
                ops.whole(name, number)
    except ValueError as problem:
        raise InvalidInput(f"{call} is refused: {problem}") from None


@atexit.register
def _wind_down() -> None:
    # The contexts stay open, since handlers that were registered earlier run later.
    is_failing = hasattr(sys, "last_value")
    for context in list(_open):
        context._native.drain(GRACE_IN_FAILURE if is_failing else GRACE_AT_EXIT, is_failing)


# A child has none of the threads, and must leave its parent's contexts alone.
os.register_at_fork(after_in_child=_open.clear)
