"""The allreduce of a sparse tensor: every rank gathers all entries, and adds them up."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ._errors import backend_error
from ._plan import Refusal, capturing


def check(tensor: Tensor, op: dist.ReduceOp) -> None:
    is_mean = op.op == dist.ReduceOp.AVG and tensor.is_floating_point()
    if not (is_mean or op.op == dist.ReduceOp.SUM):
        raise Refusal(f"{op.op.name} on a sparse tensor of {tensor.dtype}: expected SUM")
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise Refusal(capturing("sparse tensor"))


def all_reduce(
    tensor: Tensor,
    op: dist.ReduceOp,
    members: Sequence[int],
    all_gather: Callable[[Sequence[Tensor], Tensor], None],
) -> None:
    def gathered(own: Tensor, rows: Sequence[int]) -> Tensor:
        whole = own.new_empty((sum(rows), *own.shape[1:]))
        all_gather(whole.split_with_sizes(rows), own)
        return whole

    size = len(members)
    own = tensor.detach().coalesce()
    indices, values = own.indices().t(), own.values()
    form = hash((own.sparse_dim(), *own.shape))
    header = torch.tensor([[len(values), form]], device="cpu")
    entries, forms = gathered(header, [1] * size).t().tolist()
    if others := [rank for rank, theirs in enumerate(forms) if theirs != form]:
        raise backend_error(
            f"all_reduce does not match: rank {others[0]} passed a sparse tensor of another "
            f"shape than {list(own.shape)} with {own.sparse_dim()} sparse dimensions",
            others,
            members,
        )
    indices, values = gathered(indices, entries).t(), gathered(values, entries)
    total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True).coalesce()
    with torch.no_grad():
        tensor.copy_(total / size if op.op == dist.ReduceOp.AVG else total)
