"""The errors that the package raises by itself, with the attributes that the extension's have."""

from collections.abc import Sequence

import torch.distributed as dist


def backend_error(
    text: str, ranks: Sequence[int] = (), members: Sequence[int] = ()
) -> dist.DistBackendError:
    """`ranks` are at fault. `members` are their group's ranks in the world, if those differ."""
    error = dist.DistBackendError(text)
    global_ranks = [members[rank] if members else rank for rank in ranks]
    vars(error).update(ranks=list(ranks), global_ranks=global_ranks)
    return error
