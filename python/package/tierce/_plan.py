"""Checks the tensors of one call of PyTorch's, and lays them out for the library."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ._compat import premul_factor
from ._native import Request

Memory = tuple[int, int, object]
Step = tuple[Request, str, Memory | None, Memory | None]

# The library's name for a type, and how many of those make one element. Others travel as bytes.
TYPES = {
    getattr(torch, name): (name, 1)
    for name in (
        *("float16", "bfloat16", "float32", "float64", "int8", "int16", "int32", "int64"),
        *("uint8", "uint32", "uint64", "bool"),
    )
} | {
    torch.complex32: ("float16", 2),
    torch.complex64: ("float32", 2),
    torch.complex128: ("float64", 2),
}
OPS = {op: name for name, op in dist.ReduceOp.RedOpType.__members__.items() if name != "UNUSED"}


class Refusal(Exception):
    """What a call has that is wrong. It never reaches users as this type."""


def capturing(what: str) -> str:
    """The refusal of something that no CUDA graph can hold."""
    return (
        f"a stream that is capturing a CUDA graph, which can hold no {what}: "
        "make the call before or after the capture"
    )


def only(tensors: Sequence[Tensor]) -> Tensor:
    if len(tensors) != 1:
        raise Refusal(f"a list of {len(tensors)} tensors: expected one")
    return tensors[0]


def counts(tensors: Sequence[Tensor]) -> list[int]:
    """The length of each in the library's elements."""
    return [tensor.numel() * scale(tensor) for tensor in tensors]


def scale(tensor: Tensor) -> int:
    return _travels_as(tensor.dtype)[1]


def overlap(first: Tensor, second: Tensor) -> bool:
    """For contiguous tensors."""
    start, other = first.data_ptr(), second.data_ptr()
    return max(start, other) < min(start + first.nbytes, other + second.nbytes)


def _travels_as(dtype: torch.dtype) -> tuple[str, int]:
    return TYPES.get(dtype) or ("uint8", dtype.itemsize)


def _is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its values in order, and aligned."""
    return tensor.is_contiguous() and tensor.data_ptr() % tensor.itemsize == 0


def _is_backed(tensor: Tensor, needed: int) -> bool:
    """Whether its storage holds `needed` bytes from its first element on."""
    start = tensor.storage_offset() * tensor.itemsize
    return bool(tensor.data_ptr()) and tensor.untyped_storage().nbytes() >= start + needed


class Plan:
    """The library's calls that make up one of PyTorch's, and the copies that must follow them.

    A plain tensor is used where it lies. Any other, and any list, is staged in a temporary one.
    """

    __slots__ = ("copies", "device", "is_on_gpu", "rank", "results", "size", "steps")

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.device: torch.device | None = None
        self.is_on_gpu = False
        self.steps: list[Step] = []
        self.copies: list[tuple[Tensor, Tensor]] = []
        self.results: list[Tensor] = []

    def check(self, tensor: Tensor) -> Tensor:
        """Gives a view that autograd does not see, and that keeps the memory of this moment."""
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else None
            raise Refusal(f"a {kind or tensor.layout} tensor: expected a dense one")
        if not (tensor.is_cpu or tensor.is_cuda):
            raise Refusal(f"a tensor on {tensor.device}: expected one on a CPU or a CUDA device")
        if self.device is None:
            self.device = tensor.device
        elif tensor.device != self.device:
            raise Refusal(f"tensors on {self.device} and {tensor.device}: expected one device")
        if tensor.numel() and not _is_backed(
            tensor, tensor.nbytes if tensor.is_contiguous() else 1
        ):
            raise Refusal("a tensor whose storage has been freed or shrunk")
        self.is_on_gpu = tensor.is_cuda
        return tensor.data

    def read(self, tensor: Tensor) -> Tensor:
        tensor = self.check(tensor)
        return tensor if _is_plain(tensor) else self.join([tensor])

    def write(self, tensor: Tensor) -> Tensor:
        return self._target(tensor, keep=False)

    def update(self, tensor: Tensor) -> Tensor:
        return self._target(tensor, keep=True)

    def _target(self, tensor: Tensor, keep: bool) -> Tensor:
        view = self.check(tensor)
        if not _is_plain(view):
            return self.spread([tensor], self.join([view]) if keep else None)
        self.results.append(tensor)
        return view

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """A new flat tensor with the values of all."""
        flat, parts = self._room_for(tensors)
        for part, tensor in zip(parts, tensors, strict=True):
            part.copy_(tensor.data)
        return flat

    def spread(self, tensors: Sequence[Tensor], flat: Tensor | None = None) -> Tensor:
        """A flat tensor whose values go to all once the call has ended."""
        flat, parts = self._room_for(tensors, flat)
        for tensor in tensors:
            dimensions = zip(tensor.shape, tensor.stride(), strict=True)
            if tensor.numel() and any(size > 1 and not stride for size, stride in dimensions):
                raise Refusal("an expanded tensor as its output: expected memory for each element")
        self.copies += zip((tensor.data for tensor in tensors), parts, strict=True)
        self.results += tensors
        return flat

    def _room_for(
        self, tensors: Sequence[Tensor], flat: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        dtypes = {self.check(tensor).dtype for tensor in tensors}
        if len(dtypes) != 1:
            raise Refusal(f"a list of tensors of {len(dtypes)} types: expected one type")
        lengths = [tensor.numel() for tensor in tensors]
        if flat is None:
            flat = torch.empty(sum(lengths), dtype=dtypes.pop(), device=self.device)
        parts = zip(flat.split_with_sizes(lengths), tensors, strict=True)
        return flat, [part.view(tensor.shape) for part, tensor in parts]

    def operation(self, op: dist.ReduceOp, data: Tensor) -> tuple[str, Tensor | float | None]:
        """The library's name for `op`, and the factor to apply first, if there is one."""
        name, dtype = OPS.get(op.op), data.dtype
        if name is None or dtype not in TYPES:
            raise Refusal(f"{op.op.name} on {dtype}, which it cannot reduce")
        if dtype.is_complex and name not in ("SUM", "AVG", "PREMUL_SUM"):
            raise Refusal(f"{name} on {dtype}: expected a real type")
        if name != "PREMUL_SUM":
            return name, None
        if not (dtype.is_floating_point or dtype.is_complex):
            raise Refusal(f"{name} on {dtype}: expected a floating-point type")
        factor = premul_factor(op)
        return "SUM", factor.detach().reshape(()) if isinstance(factor, Tensor) else factor

    def add(
        self, request: Request, source: Tensor | None = None, target: Tensor | None = None
    ) -> None:
        """Both have come from this plan's other methods."""
        if source is not None and target is not None:
            if source.dtype != target.dtype:
                raise Refusal(f"an input of {source.dtype} and an output of {target.dtype}")
            if overlap(source, target):
                source = source.clone()
        either = target if source is None else source
        name, each = ("uint8", 1) if either is None else _travels_as(either.dtype)
        self.steps.append((request, name, _memory(source, each), _memory(target, each)))

    def finish(self) -> None:
        """Makes the copies, on the current stream."""
        # The one mode that may write to any tensor, whichever mode made it.
        with torch.inference_mode():
            for target, source in self.copies:
                target.copy_(source)


def _memory(tensor: Tensor | None, each: int) -> Memory | None:
    return None if tensor is None else (tensor.data_ptr(), tensor.numel() * each, tensor)
