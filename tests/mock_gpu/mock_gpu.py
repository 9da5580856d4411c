"""Lets the real PyTorch compute on the mock's GPUs. Import it before CUDA is used.

Each of PyTorch's CUDA kernels is replaced by its twin for the CPU, which first waits for the current
stream. With `MOCK_GPU_MATH=0` the kernels do nothing and nothing waits, which suits a test of timing.
`torch.cuda._sleep(n)` keeps the stream busy for `n` nanoseconds.

`python -m mock_gpu PROGRAM.py ARGUMENTS` runs a program that does not import it.
"""

import ctypes
import os
import runpy
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

if "MOCK_GPU_LIBRARY" not in os.environ:
    raise ImportError("mock_gpu works only in a command that scripts/mock-gpu runs")

rt = ctypes.CDLL(os.environ["MOCK_GPU_LIBRARY"])
rt.mock_resolve.restype = ctypes.c_size_t
rt.mock_count.restype = ctypes.c_long

_DEVICE_TO_DEVICE = 3
# These launch no kernel.
_KEPT = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream"),
    *("_local_scalar_dense", "_efficientzerotensor"),
}
# The other operations on sparse tensors are made of dense ones.
_SPARSE = ("aten::_coalesce", "aten::add.out")


def stream() -> ctypes.c_void_p:
    return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)


def compute(seconds: float) -> None:
    """Keeps the current stream busy."""
    rt.mock_compute(stream(), ctypes.c_double(seconds))


def _alias(tensor: Tensor) -> Tensor:
    """A tensor on the CPU with the same memory."""
    if tensor.is_sparse:
        indices, values = _alias(tensor._indices()), _alias(tensor._values())
        return _sparse(indices, values, like=tensor)
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    storage = tensor.untyped_storage()
    size = storage.nbytes()
    address = rt.mock_resolve(ctypes.c_size_t(storage.data_ptr()), ctypes.c_size_t(size))
    on_host = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    alias.set_(on_host, tensor.storage_offset(), tensor.shape, tensor.stride())
    return alias.conj() if tensor.is_conj() else alias


def _sparse(indices: Tensor, values: Tensor, like: Tensor) -> Tensor:
    return torch.sparse_coo_tensor(
        indices,
        values,
        like.shape,
        device=values.device,
        is_coalesced=like.is_coalesced(),
        check_invariants=False,
    )


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.is_sparse:
        indices, values = _upload(tensor._indices(), device), _upload(tensor._values(), device)
        return _sparse(indices, values, like=tensor)
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    _alias(copy).copy_(tensor)
    return copy


def _queue_copy(target: Tensor, source: Tensor) -> bool:
    """Queues a plain copy on the stream, as PyTorch would. Returns false if this is none."""
    is_alike = target.dtype == source.dtype and target.shape == source.shape
    is_plain = all(t.is_cuda and t.is_contiguous() and not t.is_conj() for t in (target, source))
    if is_alike and is_plain:
        places = [ctypes.c_size_t(n) for n in (target.data_ptr(), source.data_ptr(), target.nbytes)]
        rt.cudaMemcpyAsync(*places, _DEVICE_TO_DEVICE, stream())
    return is_alike and is_plain


def _with_tensors_for_numbers(op: Any, arguments: tuple[Any, ...]) -> list[Any]:
    """The dispatcher hands a kernel in Python a number where the schema has a tensor."""
    is_float = (
        bool(arguments) and torch.is_tensor(arguments[0]) and arguments[0].is_floating_point()
    )

    def convert(value: Any, parameter: Any) -> Any:
        if not isinstance(value, int | float | complex) or str(parameter.type) != "Tensor":
            return value
        dtype = torch.float64 if is_float and isinstance(value, float) else None
        return torch.tensor(value, dtype=dtype, device="cpu")

    return list(map(convert, arguments, op._schema.arguments))


def _run_on_host(op: Any, arguments: list[Any], options: dict[str, Any]) -> Any:
    # Each tensor that the twin was given, with the one that it stands for.
    pairs: list[tuple[Tensor, Tensor]] = []

    def to_host(value: Any) -> Any:
        if isinstance(value, Tensor):
            pairs.append((_alias(value) if value.is_cuda else value, value))
            return pairs[-1][0]
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def to_device(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        for alias, original in pairs:
            if alias is value:
                if original.is_cuda and original.is_sparse:
                    original.copy_(_upload(alias, original.device))
                elif alias.shape != original.shape:
                    _alias(original.resize_(alias.shape)).copy_(alias)
                return original
        devices = (original.device for _, original in pairs if original.is_cuda)
        return _upload(value, next(devices, torch.device("cuda")))

    return tree_map(to_device, op(*tree_map(to_host, arguments), **tree_map(to_host, options)))


def _twin(op: Any) -> Callable[..., Any]:
    def run(*arguments: Any, **options: Any) -> Any:
        with torch._C.DisableTorchFunction():
            if op is torch.ops.aten.copy_.default and _queue_copy(*arguments[:2]):
                return arguments[0]
            if rt.mock_await_turn(stream()) != 0:
                raise RuntimeError(f"the mock can capture plain copies only, and not {op}")
            return _run_on_host(op, _with_tensors_for_numbers(op, arguments), options)

    return run


def _operation(name: str) -> Any:
    base, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, base), overload or "default")


def _replace_kernels() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and (has_kernel(name, "CUDA") or name == "aten::copy_"):
            op = _operation(name)
            if op.overloadpacket.__name__ not in _KEPT and not op.is_view:
                library.impl(op, _twin(op), "CUDA")
    for op in map(_operation, _SPARSE):
        library.impl(op, _twin(op), "SparseCUDA")
    return library


def _install() -> torch.library.Library | None:
    count = int(os.environ.get("MOCK_GPU_COUNT", "8"))
    vars(torch.cuda).update(_raw_device_count_nvml=lambda: count, _sleep=lambda n: compute(n / 1e9))
    vars(torch._C).update(_cuda_getCurrentBlasHandle=lambda: 0)
    if os.environ.get("MOCK_GPU_MATH") == "0":
        return None
    # PyTorch warns of each kernel that is replaced.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _replace_kernels()


if __name__ == "__main__":
    import mock_gpu  # noqa: F401 - under its own name, so that it is installed only once

    del sys.argv[0]
    # As `python PROGRAM.py` does, so that the program finds the modules beside it.
    sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
else:
    # The kernels stay replaced for as long as this lives.
    _library = _install()
