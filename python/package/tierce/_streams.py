"""The CUDA streams that calls follow, and those on which their results are handed over."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

import torch

from ._native import Call, PrivateStream
from ._plan import Plan


class Turn(NamedTuple):
    """A collective's place in the order of its group."""

    group: int
    number: int


def current_stream(plan: Plan) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(plan.device) if plan.is_on_gpu else None


def is_capturing(plan: Plan) -> bool:
    return plan.is_on_gpu and torch.cuda.is_current_stream_capturing()


def raw(stream: torch.cuda.Stream) -> tuple[int, int]:
    return stream.device.index, stream.cuda_stream


def is_from_allocator(tensor: torch.Tensor) -> bool:
    """`record_stream` does nothing for memory that another library lends, as through DLPack."""
    return tensor.untyped_storage().resizable()


@dataclass
class _Follower:
    """A stream outside PyTorch's pool, and the latest call that it has been made to wait for."""

    ordinal: int
    stream: PrivateStream
    call: Call | None = None
    turn: Turn | None = None

    def suits(self, turn: Turn | None) -> bool:
        """Whether it would hold the results of that call back no longer than the call does."""
        if self.call is None or self.call.ends_within(timedelta(0)):
            return True
        if turn is None or self.turn is None:
            return False
        return turn.group == self.turn.group and turn.number >= self.turn.number


_followers: list[_Follower] = []
_followers_lock = threading.Lock()


@contextlib.contextmanager
def on_private_stream(
    ordinal: int, call: Call | None = None, turn: Turn | None = None
) -> Iterator[PrivateStream]:
    """Makes a stream the current one that is neither busy nor capturing, as the program's may be.

    It may be made to wait for `call`, which is a collective if it has a `turn`.
    """
    with _followers_lock:
        suitable = (one for one in _followers if one.ordinal == ordinal and one.suits(turn))
        if (follower := next(suitable, None)) is None:
            follower = _Follower(ordinal, PrivateStream(ordinal))
            _followers.append(follower)
        follower.call, follower.turn = call, turn
    # Without the first, leaving the second would make a context on GPU 0 from a new thread.
    with (
        torch.cuda.device(ordinal),
        torch.cuda.stream(torch.cuda.ExternalStream(follower.stream.handle(), ordinal)),
    ):
        yield follower.stream
