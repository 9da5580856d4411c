"""The steps of the most common calls, on plain tensors on the host.

A plan would take several times as long as such a call itself. So these functions are tried first,
and return `None` for anything that needs one, if only to be refused.
"""

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ._native import Request
from ._plan import OPS, TYPES, Memory, Step

_SIMPLE_TYPES = {dtype: name for dtype, (name, each) in TYPES.items() if each == 1}
_SIMPLE_OPS = {op: name for op, name in OPS.items() if name != "PREMUL_SUM"}
_ALL_REDUCES = {op: Request.all_reduce(name) for op, name in _SIMPLE_OPS.items()}
_REDUCE_SCATTERS = {op: Request.reduce_scatter(name) for op, name in _SIMPLE_OPS.items()}
_ALL_GATHER = Request.all_gather()
_STRIDED = torch.strided


def _memory(tensor: Tensor) -> Memory | None:
    """Checks that its values lie in order, aligned, and inside its storage."""
    if tensor.is_cpu and tensor.layout is _STRIDED and not tensor.is_nested:
        address, size, count = tensor.data_ptr(), tensor.itemsize, tensor.numel()
        if (
            address
            and address % size == 0
            and tensor.is_contiguous()
            and tensor.untyped_storage().nbytes() >= (tensor.storage_offset() + count) * size
        ):
            return address, count, tensor
    return None


def _one(request: Request | None, tensor: Tensor, is_written: bool) -> Step | None:
    name = _SIMPLE_TYPES.get(tensor.dtype)
    if request is None or name is None or (memory := _memory(tensor)) is None:
        return None
    return (request, name, None, memory) if is_written else (request, name, memory, None)


def _two(request: Request | None, source: Tensor, target: Tensor) -> Step | None:
    dtype = source.dtype
    name = _SIMPLE_TYPES.get(dtype)
    if request is None or name is None or target.dtype is not dtype:
        return None
    if (given := _memory(source)) is None or (wanted := _memory(target)) is None:
        return None
    size = dtype.itemsize
    are_apart = given[0] + given[1] * size <= wanted[0] or wanted[0] + wanted[1] * size <= given[0]
    return (request, name, given, wanted) if are_apart else None


def all_reduce(tensors: list[Tensor], op: ReduceOp) -> Step | None:
    return _one(_ALL_REDUCES.get(op.op), tensors[0], True) if len(tensors) == 1 else None


def broadcast(tensors: list[Tensor], root: int, rank: int, size: int) -> Step | None:
    if len(tensors) != 1 or not 0 <= root < size:
        return None
    return _one(Request.broadcast(root), tensors[0], root != rank)


def all_gather(output: Tensor, own: Tensor) -> Step | None:
    return _two(_ALL_GATHER, own, output)


def reduce_scatter(output: Tensor, whole: Tensor, op: ReduceOp) -> Step | None:
    return _two(_REDUCE_SCATTERS.get(op.op), whole, output)


def all_to_all(output: Tensor, whole: Tensor, size: int) -> Step | None:
    """For equal splits."""
    if output.is_nested or whole.is_nested or output.shape != whole.shape:
        return None
    if not whole.dim() or whole.size(0) % size:
        return None
    counts = [whole.numel() // size] * size
    return _two(Request.all_to_all(counts, counts), whole, output)


def message(tensors: list[Tensor], peer: int, tag: int, size: int, is_send: bool) -> Step | None:
    if len(tensors) != 1 or not 0 <= peer < size or tag < 0:
        return None
    request = Request.send(peer, tag) if is_send else Request.recv(peer, tag)
    # The view keeps the memory of this moment, whatever becomes of the tensor.
    return _one(request, tensors[0].data, not is_send)
