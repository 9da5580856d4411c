"""Each call's arguments, as an `Op`. `Context` has a blocking and a started form of each function."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Protocol, TypeAlias

from .._native import Op, Request

# Anything with the buffer protocol or DLPack. NumPy's stubs declare the first only from Python 3.12.
Array: TypeAlias = Any
ReduceOp: TypeAlias = Literal["sum", "prod", "min", "max", "avg", "bit_and", "bit_or", "bit_xor"]
Wire: TypeAlias = Literal["exact", "bf16", "int8", "int8-all"]

# These are the names that the extension knows them by.
_OPERATIONS = {
    "sum": "SUM",
    "prod": "PRODUCT",
    "min": "MIN",
    "max": "MAX",
    "avg": "AVG",
    "bit_and": "BAND",
    "bit_or": "BOR",
    "bit_xor": "BXOR",
}


class Member(Protocol):
    rank: int


def _operation(op: ReduceOp) -> str:
    if op not in _OPERATIONS:
        raise ValueError(f"its op is {op!r}: expected one of {', '.join(_OPERATIONS)}")
    return _OPERATIONS[op]


def whole(name: str, number: int) -> int:
    """Checks a rank, a count or a tag."""
    if not hasattr(number, "__index__") or not 0 <= operator.index(number) < 1 << 64:
        raise ValueError(f"its {name} is {number!r}: expected a whole number from 0 up")
    return number


def _counts(counts: Iterable[int]) -> list[int]:
    return [whole("count", count) for count in counts]


@functools.cache
def _all_reduce_request(op: ReduceOp, wire: Wire | None) -> Request:
    return Request.all_reduce(_operation(op), wire)


def barrier(self: Member) -> Op:
    """Waits until every rank has called it."""
    return Op(Request.barrier(), (), ())


def all_reduce(self: Member, array: Array, op: ReduceOp = "sum", *, wire: Wire | None = None) -> Op:
    """Replaces `array` with its reduction over all ranks. `wire` overrides `TIERCE_WIRE`."""
    return Op(_all_reduce_request(op, wire), (), (array,))


def all_reduce_into(
    self: Member, input: Array, output: Array, op: ReduceOp = "sum", *, wire: Wire | None = None
) -> Op:
    """As `all_reduce`, but leaves `input` as it was."""
    return Op(_all_reduce_request(op, wire), (input,), (output,))


def average(self: Member, arrays: Iterable[Array]) -> Op:
    """Replaces each array with its mean over all ranks, in one call. All must be of one type."""
    return Op(Request.average(), (), tuple(arrays))


def broadcast(self: Member, array: Array, root: int) -> Op:
    """Replaces `array` with that of rank `root`, whose own is only read."""
    request = Request.broadcast(whole("root", root))
    return Op(request, (array,), ()) if root == self.rank else Op(request, (), (array,))


def reduce(
    self: Member, array: Array, op: ReduceOp = "sum", root: int = 0, *, wire: Wire | None = None
) -> Op:
    """Replaces the `array` of rank `root` with the reduction over all ranks. The others' are only read."""
    request = Request.reduce(_operation(op), whole("root", root), wire)
    return Op(request, (), (array,)) if root == self.rank else Op(request, (array,), ())


def all_gather(self: Member, input: Array, output: Array) -> Op:
    """Fills `output` with every rank's `input`, in rank order."""
    return Op(Request.all_gather(), (input,), (output,))


def all_gather_in_place(self: Member, array: Array) -> Op:
    """As `all_gather`, with this rank's input already in its share of `array`."""
    return Op(Request.all_gather(), (), (array,))


def all_gather_varying(self: Member, input: Array, output: Array, counts: Sequence[int]) -> Op:
    """As `all_gather`, where rank `r` has `counts[r]` elements."""
    return Op(Request.all_gather_varying(_counts(counts)), (input,), (output,))


def reduce_scatter(
    self: Member, input: Array, output: Array, op: ReduceOp = "sum", *, wire: Wire | None = None
) -> Op:
    """Fills `output` with this rank's equal share of the reduction of every rank's `input`."""
    return Op(Request.reduce_scatter(_operation(op), wire), (input,), (output,))


def all_to_all(self: Member, input: Array, output: Array) -> Op:
    """Sends equal share `r` of `input` to rank `r`, and fills share `r` of `output` from rank `r`."""
    return Op(Request.all_to_all_equal(), (input,), (output,))


def all_to_all_varying(
    self: Member, input: Array, output: Array, sent: Sequence[int], expected: Sequence[int]
) -> Op:
    """As `all_to_all`, with `sent[r]` elements to rank `r`, and `expected[r]` from it."""
    return Op(Request.all_to_all(_counts(sent), _counts(expected)), (input,), (output,))


def gather(self: Member, input: Array, output: Array | None, root: int) -> Op:
    """Fills the `output` of rank `root` with every rank's `input`. The others' are ignored."""
    return Op(Request.gather(whole("root", root)), (input,), (output,) if root == self.rank else ())


def scatter(self: Member, input: Array | None, output: Array, root: int) -> Op:
    """Fills `output` with this rank's share of the `input` of rank `root`. The others' are ignored."""
    return Op(
        Request.scatter(whole("root", root)), (input,) if root == self.rank else (), (output,)
    )


def send(self: Member, array: Array, to: int, tag: int = 0) -> Op:
    """Sends `array`. The call ends only once rank `to` has received it."""
    return Op(Request.send(whole("receiver", to), whole("tag", tag)), (array,), ())


def recv(self: Member, array: Array, sender: int | None, tag: int = 0) -> Op:
    """Fills `array` with the next message of this tag from a rank, or with `None` from any. Gives the sender."""
    known = None if sender is None else whole("sender", sender)
    return Op(Request.recv(known, whole("tag", tag)), (), (array,))


def send_recv(self: Member, input: Array, to: int, output: Array, sender: int) -> Op:
    """A `send` and a `recv` at once, so that a ring of them cannot deadlock."""
    return Op(
        Request.send_recv(whole("receiver", to), whole("sender", sender)), (input,), (output,)
    )
