"""The CUDA streams that calls follow, and the one on which their results are handed over."""

import contextlib
import functools
from collections.abc import Iterator

import torch

from ._native import PrivateStream
from ._plan import Plan


def current_stream(plan: Plan) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(plan.device) if plan.is_on_gpu else None


def raw(stream: torch.cuda.Stream) -> tuple[int, int]:
    return stream.device.index, stream.cuda_stream


def is_from_allocator(tensor: torch.Tensor) -> bool:
    """`record_stream` does nothing for memory that another library lends, as through DLPack."""
    return tensor.untyped_storage().resizable()


@functools.cache
def private_stream(ordinal: int) -> PrivateStream:
    return PrivateStream(ordinal)


@contextlib.contextmanager
def on_private_stream(ordinal: int) -> Iterator[PrivateStream]:
    """By the time that a call ends, the stream that made it may be busy, or capturing a graph."""
    own = private_stream(ordinal)
    # Without the first, leaving the second would make a context on GPU 0 from a new thread.
    with (
        torch.cuda.device(ordinal),
        torch.cuda.stream(torch.cuda.ExternalStream(own.handle(), ordinal)),
    ):
        yield own
