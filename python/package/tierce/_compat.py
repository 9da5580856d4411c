"""Everything that depends on the version of PyTorch.

From 2.14 on, a backend is a subclass of `Backend`, which PyTorch puts into a process group. Before
that, only `ProcessGroup` can be subclassed, so an adapter stands for the whole group.
"""

import functools
import re
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d
from torch.futures import Future

from ._options import NO_TIMEOUT, Options

if TYPE_CHECKING:
    from ._backend import Backend

TensorFuture = Future[list[Tensor]]

_VERSION = tuple(int(part) for part in re.findall(r"\d+", torch.__version__)[:2])
_NEEDS_ADAPTER = _VERSION < (2, 14)
_PYTORCH_GLOBALS = vars(distributed_c10d)


def _too_old(feature: str, version: str) -> RuntimeError:
    message = f"{feature} needs PyTorch {version} or later, but this is {torch.__version__}"
    # Versions from long before the oldest that is supported lack this type.
    kind: type[RuntimeError] = getattr(dist, "DistBackendError", RuntimeError)
    return kind(message)


def _pytorch_frame(function: str) -> FrameType | None:
    """Returns the innermost running call of that function of `torch.distributed`."""
    frame: FrameType | None = sys._getframe()
    while frame and not (frame.f_globals is _PYTORCH_GLOBALS and frame.f_code.co_name == function):
        frame = frame.f_back
    return frame


class _Plugins(dict[str, Any]):
    """PyTorch's table of backends, with tierce left out of `keys`.

    Before 2.14, a group such as "cpu:gloo" gets no default backend if `keys` gives any name but its
    own. Programs that do not use tierce must not change because it is installed.
    """

    def keys(self) -> Any:
        return [name for name in self if name != "TIERCE"]


def register(create: Callable[..., object]) -> None:
    dist.Backend.register_backend("tierce", create, extended_api=True, devices=["cpu", "cuda"])
    if _NEEDS_ADAPTER:
        dist.Backend._plugins = _Plugins(dist.Backend._plugins.items())


def check_request() -> None:
    """Raises an error if this version cannot make the process group that is being asked for."""
    if _VERSION < (2, 7):
        raise _too_old("tierce", "2.7")
    # PyTorch would silently drop the other backend for the adapter, and does not say there is one.
    if _NEEDS_ADAPTER and (frame := _pytorch_frame("_new_process_group_helper")):
        config = frame.f_locals["backend_config"]
        if set(config.get_device_backend_map().values()) != {"tierce"}:
            raise _too_old(f'a group with tierce and another backend ("{config}")', "2.14")


def adapt(backend: "Backend", place: Any) -> object:
    """Returns what this version takes from the function that creates a backend."""
    if not _NEEDS_ADAPTER:
        return backend
    _route_monitored_barrier()
    return ProcessGroup(backend, place)


if TYPE_CHECKING or not _NEEDS_ADAPTER:

    class BackendBase(c10d.Backend):
        # On 2.14 and 2.15, reading the inherited properties recurses without end.
        supports_coalescing = False
        supports_splitting = False

else:

    class BackendBase:
        def __init__(self, rank: int, size: int) -> None:
            """The adapter holds the rank and the size."""


def premul_factor(op: dist.ReduceOp) -> Tensor | float:
    """Returns the factor of a `PREMUL_SUM`, which old versions show only to `pickle`."""
    factor: Tensor | float = op.factor if hasattr(op, "factor") else op.__getstate__()[1]  # type: ignore[index]
    return factor


def future_of(promise: TensorFuture) -> TensorFuture:
    """Returns a future that ends as `promise` does, and whose error C++ code sees too."""
    if _VERSION >= (2, 16):
        return promise
    # `set_exception` stores the error as a value, which DDP would take for a tensor.
    return promise.then(lambda done: done.wait())


def check_receive_from_any_rank() -> None:
    """`recv` returns the sender, which 2.14 and 2.15 do not ask a backend for. `irecv` works."""
    if (2, 14) <= _VERSION < (2, 16) and _pytorch_frame("recv"):
        raise _too_old("recv from any rank", "2.16")


class _BlockingWork(dist.Work):
    """What the adapter returns for a blocking call, where a backend returns `None`."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> NoReturn:
        raise dist.DistBackendError("a blocking call has no future: set asyncOp in its options")


# The types of options that have all that the backend reads. On 2.7, most lack `asyncOp`.
_COMPLETE_OPTIONS = {kind for kind in vars(c10d).values() if hasattr(kind, "asyncOp")}
# The keywords of the parameters that come before the options, in their order in any overload.
_DATA_KEYWORDS = (
    *("tensor", "tensors"),
    *("output", "outputs", "output_tensor", "output_tensors", "output_lists"),
    *("input", "inputs", "input_tensor", "input_tensors", "input_list"),
    *("output_split_sizes", "input_split_sizes"),
)


def _is_async(caller: FrameType) -> bool:
    """Where the options do not say, only the function of PyTorch that made them knows."""
    return caller.f_globals is not _PYTORCH_GLOBALS or bool(caller.f_locals.get("async_op", True))


def _options(caller: FrameType, shorthand: Sequence[str], *given: Any, **named: Any) -> Any:
    """Returns the options of a call, from an object or from the parameters in `shorthand`."""
    opts = named.pop("opts", given[0] if given else None)
    if type(opts) in _COMPLETE_OPTIONS:
        return opts
    if hasattr(opts, "timeout"):
        op, root = getattr(opts, "reduceOp", None), getattr(opts, "rootRank", 0)
        return Options(_is_async(caller), opts.timeout, op, root)

    names = (*shorthand, "timeout")
    if len(given) > len(names) or not named.keys() <= set(names[len(given) :]):
        raise TypeError(f"expected options, or {', '.join(names)}, after the tensors")
    named.update(zip(names, given, strict=False))
    op = named.get("op") or dist.ReduceOp.SUM
    return Options(
        asyncOp=_is_async(caller),
        timeout=NO_TIMEOUT if named.get("timeout") is None else named["timeout"],
        reduceOp=dist.ReduceOp(op) if type(op) is dist.ReduceOp.RedOpType else op,
        rootRank=named.get("root", 0),
    )


def _collective(name: str, count: int, *shorthand: str, takes_lists: bool = False) -> Any:
    """Makes the adapter's method for the backend's method `name`, with all of its overloads.

    The backend's method takes `count` arguments and then options. Users may leave the options out,
    or pass the parameters in `shorthand` and a timeout instead. If `takes_lists` is set, they may
    also leave out the outermost list of each argument.
    """

    def method(self: "ProcessGroup", *arguments: Any, **named: Any) -> dist.Work:
        if named or len(arguments) != count + 1 or type(arguments[-1]) not in _COMPLETE_OPTIONS:
            data = [*arguments[:count], *(named.pop(key) for key in _DATA_KEYWORDS if key in named)]
            if takes_lists and any(isinstance(argument, Tensor) for argument in data):
                data = [[argument] for argument in data]
            arguments = (*data, _options(sys._getframe(1), shorthand, *arguments[count:], **named))
        return getattr(self._backend, name)(*arguments) or self._blocking_work

    return method


class ProcessGroup(dist.ProcessGroup):
    """The adapter. The inherited methods look for a backend in C++, and would find none."""

    # PyTorch reads these from the result of `_get_backend`.
    supports_coalescing = False
    supports_splitting = False

    def __init__(self, backend: "Backend", place: Any) -> None:
        super().__init__(place.group_rank, place.group_size)  # type: ignore[call-arg]
        self._backend = backend
        self._store = place.store
        self._name = place.group_id
        self._description = ""
        self._blocking_work = _BlockingWork()

    barrier = _collective("barrier", 0)
    allreduce = _collective("allreduce", 1, "op", takes_lists=True)
    allreduce_coalesced = _collective("allreduce_coalesced", 1)
    broadcast = _collective("broadcast", 1, "root", takes_lists=True)
    reduce = _collective("reduce", 1, "root", "op", takes_lists=True)
    allgather = _collective("allgather", 2, takes_lists=True)
    allgather_coalesced = _collective("allgather_coalesced", 2)
    reduce_scatter = _collective("reduce_scatter", 2, "op", takes_lists=True)
    alltoall = _collective("alltoall", 2)
    gather = _collective("gather", 2, "root", takes_lists=True)
    scatter = _collective("scatter", 2, "root", takes_lists=True)

    # These go by two names, according to the version.
    all_gather_single = _allgather_base = _collective("all_gather_single", 2)
    all_gather_single_coalesced = _collective("all_gather_single_coalesced", 2)
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_single = _reduce_scatter_base = _collective("reduce_scatter_single", 2)
    reduce_scatter_single_coalesced = _collective("reduce_scatter_single_coalesced", 2)
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    all_to_all_single = alltoall_base = _collective("all_to_all_single", 4)

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> dist.Work:
        return self._backend.send(tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> dist.Work:
        return self._backend.recv(tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work:
        return self._backend.recv_anysource(tensors, tag)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        options = Options(asyncOp=False, timeout=NO_TIMEOUT if timeout is None else timeout)
        self._backend.monitored_barrier(options, wait_all_ranks)

    def set_timeout(self, timeout: timedelta) -> None:
        self._backend.set_timeout(timeout)

    def abort(self) -> None:
        self._backend.abort()

    def shutdown(self) -> None:
        self._backend.shutdown()

    def getBackendName(self) -> str:
        return self._backend.getBackendName()

    def getGroupName(self) -> Any:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, desc: str) -> None:
        self._description = desc

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, device: torch.device) -> Any:
        """The adapter has a backend's methods, and PyTorch needs an answer for `device_id`."""
        return self

    def _get_sequence_number_for_group(self) -> int:
        return self._backend._get_sequence_number_for_group()

    def _set_sequence_number_for_group(self) -> None:
        self._backend._set_sequence_number_for_group()

    def _start_coalescing(self, device: torch.device) -> NoReturn:
        raise dist.DistBackendError("tierce does not coalesce calls by device: pass no device")


@functools.cache
def _route_monitored_barrier() -> None:
    """Sends `dist.monitored_barrier` to the adapter, since PyTorch's refuses all but Gloo."""
    original: Callable[..., None] = dist.monitored_barrier

    @functools.wraps(original)
    def monitored_barrier(
        group: Any = None, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> None:
        chosen = dist.group.WORLD if group is None else group
        if not isinstance(chosen, ProcessGroup):
            return original(group, timeout, wait_all_ranks)
        limit = timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout
        return chosen.monitored_barrier(limit, wait_all_ranks)

    dist.monitored_barrier = monitored_barrier
