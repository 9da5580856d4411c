"""The requests of the most common calls, for plain tensors on the host.

A plan would take several times as long as such a call itself. So these are tried first, and the
extension checks the tensors. `None` stands for anything that needs a plan, if only to be refused.
"""

import functools

from torch import Size, Tensor
from torch.distributed import ReduceOp

from ._native import Request
from ._plan import OPS

_SIMPLE_OPS = {op.value: name for op, name in OPS.items() if name != "PREMUL_SUM"}
_ALL_REDUCES = {op: Request.all_reduce(name) for op, name in _SIMPLE_OPS.items()}
_REDUCE_SCATTERS = {op: Request.reduce_scatter(name) for op, name in _SIMPLE_OPS.items()}
ALL_GATHER = Request.all_gather()


def all_reduce(op: ReduceOp) -> Request | None:
    return _ALL_REDUCES.get(op.op.value)


def reduce_scatter(op: ReduceOp) -> Request | None:
    return _REDUCE_SCATTERS.get(op.op.value)


def all_to_all(output: Tensor, whole: Tensor, size: int) -> Request | None:
    """For equal splits."""
    if output.is_nested or whole.is_nested:
        return None
    shape = whole.shape
    return _even_all_to_all(shape, size) if output.shape == shape else None


@functools.lru_cache
def _even_all_to_all(shape: Size, size: int) -> Request | None:
    if not shape or shape[0] % size:
        return None
    counts = [shape.numel() // size] * size
    return Request.all_to_all(counts, counts)
