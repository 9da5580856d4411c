"""The class that PyTorch calls, once for each process group."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor

from . import _calls as calls
from . import _compat as compat
from . import _plain as plain
from . import _shrink as shrinking
from . import _sparse as sparse
from ._errors import backend_error
from ._group import Group
from ._native import Request
from ._options import NO_TIMEOUT, Options
from ._plan import Plan, Refusal
from ._work import Work

Tensors = list[Tensor]
_BLOCKING = Options(asyncOp=False)
_NOT_RECONFIGURABLE = (
    "only a default group that init_process_group has made with enable_reconfigure=True "
    "can be reconfigured"
)


class Backend(compat.BackendBase):
    """Its methods are PyTorch's, with PyTorch's names. Ranks are those of the group."""

    def __init__(self, group: Group) -> None:
        super().__init__(group.rank, group.size)
        self.attach(group)

    def attach(self, group: Group) -> None:
        """Makes all further calls in this group."""
        self._group = group
        self._run = group.collective
        self._run_plain = group.run_plain
        self._finished = group.finished

    def split(self, store: Any, ranks: list[int], opts: Any) -> "Backend | None":
        """Every rank calls it, but only those in `ranks` take part."""
        if self._group.rank not in ranks:
            return None
        return Backend(self._group.split(list(ranks), opts._timeout))

    def shrink(
        self, ranks_to_exclude: list[int], shrink_flags: int = 0, opts_override: Any = None
    ) -> "Backend":
        """Only the ranks that remain call it. `dist.shrink_group` then destroys the old group."""
        shrinking.route_last_step()
        group = self._group.shrink(ranks_to_exclude, aborts=bool(shrink_flags & shrinking.ABORT))
        if opts_override is not None:
            group.context.set_timeout(opts_override._timeout)
        return Backend(group)

    def get_reconfigure_handle(self) -> NoReturn:
        raise backend_error(_NOT_RECONFIGURABLE)

    def reconfigure(self, opts: Any) -> NoReturn:
        raise backend_error(_NOT_RECONFIGURABLE)

    def perform_nocolor_split(self, device: Any) -> None:
        """A rank outside a new group has nothing to do."""

    def getBackendName(self) -> str:
        return "tierce"

    def _get_sequence_number_for_group(self) -> int:
        return self._group.collectives

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0, so there is nothing to agree on."""

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.context.set_timeout(timeout)

    def abort(self) -> None:
        self._group.abort()
        self._group.close()

    def shutdown(self) -> None:
        self._group.close()

    def barrier(self, opts: Any) -> dist.Work | None:
        work = self._run("barrier", opts, calls.barrier)
        if not opts.asyncOp:
            self._group.completer.catch_up()
        return work

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """As with Gloo, rank 0 keeps the time."""
        own = Options(asyncOp=False, timeout=opts.timeout if self._group.rank == 0 else NO_TIMEOUT)
        try:
            self._run("monitored_barrier", own, calls.barrier)
        except dist.DistBackendError as error:
            if ranks := getattr(error, "ranks", None):
                shown = ", ".join(map(str, ranks if wait_all_ranks else ranks[:1]))
                who = f"Ranks {shown}" if wait_all_ranks else f"Rank {shown}"
                error.args = (f"{who} failed to pass monitoredBarrier: {error}",)
            raise

    def allreduce(self, tensors: Tensors, opts: Any) -> dist.Work | None:
        if len(tensors) == 1:
            if self._run_plain(opts, plain.all_reduce(opts.reduceOp), None, tensors[0]):
                return self._finished
            if tensors[0].is_sparse:
                return self.allreduce_sparse(tensors, opts)
        return self._run("all_reduce", opts, calls.all_reduce, tensors, opts.reduceOp)

    def allreduce_sparse(self, tensors: Tensors, opts: Any) -> dist.Work | None:
        """It has ended when it returns, since its first exchange gives the others their sizes."""

        def all_gather(shares: Sequence[Tensor], own: Tensor) -> None:
            self._run("all_reduce", _BLOCKING, calls.all_gather, [shares], [own])

        try:
            sparse.check(tensors[0], opts.reduceOp)
        except Refusal as refusal:
            raise self._group.refuse("all_reduce", refusal) from None
        sparse.all_reduce(tensors[0], opts.reduceOp, self._group.members, all_gather)
        plan = Plan(self._group.rank, self._group.size)
        plan.device, plan.is_on_gpu, plan.results = tensors[0].device, tensors[0].is_cuda, tensors
        return self._group.ended("all_reduce", plan) if opts.asyncOp else self._finished

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> dist.Work | None:
        name = "all_reduce_coalesced"
        return self._run(name, opts, calls.all_reduce_coalesced, tensors, opts.reduceOp)

    def broadcast(self, tensors: Tensors, opts: Any) -> dist.Work | None:
        root = opts.rootRank
        if len(tensors) == 1 and 0 <= root < self._group.size:
            source, target = (tensors[0], None) if root == self._group.rank else (None, tensors[0])
            if self._run_plain(opts, Request.broadcast(root), source, target):
                return self._finished
        return self._run("broadcast", opts, calls.broadcast, tensors, root)

    def reduce(self, tensors: Tensors, opts: Any) -> dist.Work | None:
        return self._run("reduce", opts, calls.reduce, tensors, opts.reduceOp, opts.rootRank)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> dist.Work | None:
        return self._run("all_gather", opts, calls.all_gather, outputs, inputs)

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any
    ) -> dist.Work | None:
        return self._run("all_gather_coalesced", opts, calls.all_gather_coalesced, outputs, inputs)

    def all_gather_single(self, output: Tensor, own: Tensor, opts: Any) -> dist.Work | None:
        if self._run_plain(opts, plain.ALL_GATHER, own, output):
            return self._finished
        return self.all_gather_single_coalesced([output], [own], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any
    ) -> dist.Work | None:
        return self._run("all_gather", opts, calls.all_gather_single, outputs, inputs)

    def reduce_scatter(
        self, outputs: Tensors, inputs: list[Tensors], opts: Any
    ) -> dist.Work | None:
        op = opts.reduceOp
        return self._run("reduce_scatter", opts, calls.reduce_scatter, outputs, inputs, op)

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any) -> dist.Work | None:
        if self._run_plain(opts, plain.reduce_scatter(opts.reduceOp), whole, output):
            return self._finished
        return self.reduce_scatter_single_coalesced([output], [whole], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any
    ) -> dist.Work | None:
        op = opts.reduceOp
        return self._run("reduce_scatter", opts, calls.reduce_scatter_single, outputs, inputs, op)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> dist.Work | None:
        return self._run("all_to_all", opts, calls.all_to_all, outputs, inputs)

    def all_to_all_single(
        self, output: Tensor, whole: Tensor, expected: list[int], sent: list[int], opts: Any
    ) -> dist.Work | None:
        request = None if expected or sent else plain.all_to_all(output, whole, self._group.size)
        if self._run_plain(opts, request, whole, output):
            return self._finished
        return self._run("all_to_all", opts, calls.all_to_all_single, output, whole, expected, sent)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> dist.Work | None:
        return self._run("gather", opts, calls.gather, outputs, inputs, opts.rootRank)

    def gather_single(self, output: Tensor, own: Tensor, opts: Any) -> dist.Work | None:
        return self._run("gather", opts, calls.gather_single, output, own, opts.rootRank)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> dist.Work | None:
        return self._run("scatter", opts, calls.scatter, outputs, inputs, opts.rootRank)

    def send(self, tensors: Tensors, to: int, tag: int) -> dist.Work:
        work = self._group.start_plain(tensors, to, tag, is_send=True)
        return work or self._group.message("send", calls.send, tensors, to, tag)

    def recv(self, tensors: Tensors, sender: int, tag: int) -> dist.Work:
        work = self._group.start_plain(tensors, sender, tag, is_send=False)
        return work or self._group.message("recv", calls.recv, tensors, sender, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        compat.check_receive_from_any_rank()
        return self._group.message("recv", calls.recv, tensors, None, tag)
