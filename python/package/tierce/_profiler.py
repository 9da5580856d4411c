"""Shows calls in PyTorch's profiler, with the shapes of their inputs."""

from collections.abc import Iterator, Sequence
from types import TracebackType

import torch
from torch import Tensor

from ._work import Work

is_profiling = torch._C._autograd._profiler_enabled


def _tensors(argument: object) -> Iterator[Tensor]:
    if isinstance(argument, Tensor):
        yield argument
    elif isinstance(argument, list | tuple):
        for item in argument:
            yield from _tensors(item)


def _inputs(arguments: Sequence[object]) -> list[Tensor]:
    """PyTorch passes inputs after outputs. A call without inputs is shown with its outputs."""
    for argument in reversed(arguments):
        if tensors := list(_tensors(argument)):
            return tensors
    return []


class Span:
    """A call's event. It ends with its `with` block, unless it has been told to follow a `Work`."""

    __slots__ = ("_record",)

    def __init__(self, name: str, arguments: Sequence[object]) -> None:
        self._record = None
        if is_profiling():
            enter = torch._C._autograd._record_function_with_args_enter
            self._record = enter(f"tierce:{name}", *_inputs(arguments))

    def follow(self, work: Work) -> None:
        if self._record is not None:
            # This operator takes the profiler's state along to whichever thread ends the call.
            end_with = torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction
            end_with(self._record, work.watched_result())
            self._record = None

    def __enter__(self) -> "Span":  # noqa: PYI034 - Python 3.10 has no `Self`
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._record is not None:
            torch._C._autograd._record_function_with_args_exit(self._record)
