"""Everything that depends on the version of PyTorch.

From 2.16 on, PyTorch gets a `Backend`, and puts it into a process group of its own. Older versions
get an adapter that stands for the whole group. Before 2.14 there is no other way, since `Backend`
cannot be subclassed. 2.14 and 2.15 wrap a backend's `Work` in one whose `is_completed` is never
true, so they get the `Backend` only for a group that it shares with another.
"""

import functools
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import FrameType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d
from torch.futures import Future

from ._options import NO_TIMEOUT, Options

TensorFuture = Future[list[Tensor]]
Maker = Callable[[Any], Any]

_VERSION = tuple(int(part) for part in re.findall(r"\d+", torch.__version__)[:2])
_HAS_BACKEND_CLASS = _VERSION >= (2, 14)
# The recorder sees only calls that pass the dispatcher, which an adapter's do not.
HAS_FLIGHT_RECORDER = _VERSION >= (2, 16)


class _Backend(Protocol):
    """The methods of `_backend.Backend` whose results the adapter passes on."""

    def send(self, tensors: list[Tensor], to: int, tag: int) -> dist.Work: ...
    def recv(self, tensors: list[Tensor], sender: int, tag: int) -> dist.Work: ...
    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work: ...
    def getBackendName(self) -> str: ...
    def _get_sequence_number_for_group(self) -> int: ...
    def __getattr__(self, name: str) -> Any: ...


def _too_old(feature: str, version: str) -> RuntimeError:
    message = f"{feature} needs PyTorch {version} or later, but this is {torch.__version__}"
    # Versions from long before the oldest that is supported lack this type.
    kind: type[RuntimeError] = getattr(dist, "DistBackendError", RuntimeError)
    return kind(message)


def _pytorch_frame(function: str, module: ModuleType = distributed_c10d) -> FrameType | None:
    """Returns the innermost running call of a function of PyTorch's."""
    frame: FrameType | None = sys._getframe()
    while frame and not (frame.f_code.co_name == function and frame.f_globals is vars(module)):
        frame = frame.f_back
    return frame


class _Plugins(dict[str, Any]):
    """PyTorch's table of backends, with tierce left out of `keys`.

    Before 2.14, a group such as "cpu:gloo" gets no default backend if `keys` gives any name but its
    own. Programs that do not use tierce must not change because it is installed.
    """

    def keys(self) -> Any:
        return [name for name in self if name != "TIERCE"]


def register(make: Maker, make_reconfigurable: Maker) -> None:
    """`make` gives a backend for the group that PyTorch describes, and the other a whole group."""
    create = functools.partial(_create, make, make_reconfigurable)
    dist.Backend.register_backend("tierce", create, extended_api=True, devices=["cpu", "cuda"])
    if not _HAS_BACKEND_CLASS:
        dist.Backend._plugins = _Plugins(dist.Backend._plugins.items())


def _mixed_backends() -> str | None:
    """Returns the backends of the group that is being made, if tierce is not the only one."""
    # PyTorch does not tell a backend, and would silently drop the others in favour of an adapter.
    frame = _pytorch_frame("_new_process_group_helper")
    config = frame.f_locals.get("backend_config") if frame else None
    if config is None or set(config.get_device_backend_map().values()) == {"tierce"}:
        return None
    return str(config)


def _create(make: Maker, make_reconfigurable: Maker, place: Any, options: object = None) -> Any:
    """Joins a group, and returns a backend or an adapter for it, as this version needs."""
    if _VERSION < (2, 7):
        raise _too_old("tierce", "2.7")
    if getattr(place, "enable_reconfigure", False):
        if mixed := _mixed_backends():
            raise ValueError(f'the group "{mixed}" cannot be reconfigured: use tierce alone')
        return make_reconfigurable(place)
    if _VERSION >= (2, 16):
        return make(place)
    wants_checks = c10d.get_debug_level() == c10d.DebugLevel.DETAIL
    if mixed := _mixed_backends():
        if not _HAS_BACKEND_CLASS:
            raise _too_old(f'the group "{mixed}", with another backend beside tierce,', "2.14")
        if wants_checks:
            raise _too_old(f'TORCH_DISTRIBUTED_DEBUG=DETAIL for the group "{mixed}"', "2.16")
        return make(place)
    if wants_checks:
        # The program can run without them, and the library reports mismatched calls by itself.
        skipped = _too_old("checking tierce's calls under TORCH_DISTRIBUTED_DEBUG=DETAIL", "2.16")
        warnings.warn(str(skipped), stacklevel=2)
    if not _HAS_BACKEND_CLASS:
        _route_monitored_barrier()
        _route_all_gather_out()
    return ProcessGroup(make(place), place)


if TYPE_CHECKING or _HAS_BACKEND_CLASS:

    class BackendBase(c10d.Backend):
        # On 2.14 and 2.15, reading the inherited properties recurses without end.
        supports_coalescing = False
        supports_splitting = True
        supports_shrinking = True
        supports_reconfigure = False

        @property
        def options(self) -> Any:
            """PyTorch fills these in for `split`."""
            return c10d.Backend.Options("tierce")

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
    """`recv` returns the sender, which the wrapper of 2.14 and 2.15 hides. `irecv` works."""
    if not (2, 14) <= _VERSION < (2, 16) or not _pytorch_frame("recv"):
        return
    if (frame := _pytorch_frame("irecv")) and not isinstance(frame.f_locals["group"], ProcessGroup):
        raise _too_old("recv from any rank, in a group with another backend,", "2.16")


class BlockingWork(dist.Work):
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
    if caller.f_globals is not vars(distributed_c10d):
        return True
    return bool(caller.f_locals.get("async_op", True))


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
    op = named.get("op", dist.ReduceOp.SUM)
    return Options(
        asyncOp=_is_async(caller),
        timeout=NO_TIMEOUT if named.get("timeout") is None else named["timeout"],
        reduceOp=dist.ReduceOp(op) if type(op) is dist.ReduceOp.RedOpType else op,
        rootRank=named.get("root", 0),
    )


def _check_hybrid_sharding(tensors: Sequence[Tensor]) -> None:
    """After this allreduce, 2.7 would fail an assertion that has no message, on any backend."""
    fsdp = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_collectives")
    if fsdp and any(each.is_cpu for each in tensors) and _pytorch_frame("foreach_reduce", fsdp):
        raise _too_old("FSDP2 with hybrid sharding on CPUs", "2.8")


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
            if name == "allreduce" and _VERSION < (2, 8):
                _check_hybrid_sharding(*data)
            arguments = (*data, _options(sys._getframe(1), shorthand, *arguments[count:], **named))
        return getattr(self._backend, name)(*arguments) or self._blocking_work

    return method


class ProcessGroup(dist.ProcessGroup):
    """The adapter. It calls the backend from Python, and returns the backend's own `Work`."""

    # PyTorch reads these from the result of `_get_backend`.
    supports_coalescing = False
    # Before this method came, `split_group` could make only NCCL's groups.
    supports_splitting = hasattr(dist.ProcessGroup, "split_group")
    supports_shrinking = True
    options = None

    def __init__(self, backend: Any, place: Any) -> None:
        super().__init__(place.group_rank, place.group_size)
        self._backend: _Backend = backend
        self._rank: int = place.group_rank
        self._size: int = place.group_size
        self._store = place.store
        self._name = place.group_id
        self._description = ""
        self._blocking_work = BlockingWork()
        if _HAS_BACKEND_CLASS:
            # The methods that are not overridden here then find it.
            self._set_default_backend(self.BackendType.CUSTOM)
            for device in self._device_types:
                self._register_backend(device, self.BackendType.CUSTOM, backend)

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
    gather_single = _collective("gather_single", 2)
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

    def split_group(  # type: ignore[override]
        self,
        ranks: list[int],
        timeout: timedelta,
        group_name: str,
        group_desc: str | None,
        **_: Any,
    ) -> "ProcessGroup | None":
        backend = self._backend.split(None, ranks, SimpleNamespace(_timeout=timeout))
        if backend is None:
            return None
        place = SimpleNamespace(
            group_rank=ranks.index(self._rank),
            group_size=len(ranks),
            group_id=group_name,
            store=c10d.PrefixStore(f"{group_name}/", self._store),
        )
        group = ProcessGroup(backend, place)
        group._set_group_desc(group_desc or f"{self._description}:split")
        return group

    def shrink(self, ranks_to_exclude: list[int], shrink_flags: int, options: Any) -> Any:
        return self._backend.shrink(ranks_to_exclude, shrink_flags, options)

    def eager_connect_single_device(self, device: torch.device) -> None:
        """PyTorch calls it if it is given a `device_id`. The group has already been joined."""

    def perform_nocolor_split(self, device: torch.device) -> None:
        self._backend.perform_nocolor_split(device)

    def set_timeout(self, timeout: timedelta) -> None:
        self._backend.set_timeout(timeout)

    def abort(self) -> None:
        self._backend.abort()

    def shutdown(self) -> None:
        self._backend.shutdown()

    # `torch.compile` takes a subclass for an ordinary object, and can trace only Python's methods.
    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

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
        """PyTorch asks for one when it is given a `device_id`. The adapter has its methods."""
        return self._backend if _HAS_BACKEND_CLASS else self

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


@functools.cache
def _route_all_gather_out() -> torch.library.Library:
    """Replaces the one functional collective that calls a method which C++ never passes to Python.

    The replacement does the same for any backend, and lasts as long as the cache holds the library.
    """

    def all_gather_out(own: Tensor, size: int, group: Any, *, out: Tensor) -> Tensor:
        if isinstance(group, str):
            group = c10d._resolve_process_group(group)  # type: ignore[arg-type]
        c10d._register_work(out, group._allgather_base(out, own.contiguous()))
        return out

    library = torch.library.Library("_c10d_functional", "IMPL")
    for device in "CPU", "CUDA":
        library.impl("all_gather_into_tensor_out", all_gather_out, device)
    return library
