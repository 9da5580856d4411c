"""The options of a call, for when PyTorch has made none that will do."""

from dataclasses import dataclass
from datetime import timedelta

from torch.distributed import ReduceOp

NO_TIMEOUT = timedelta(milliseconds=-1)


@dataclass(slots=True)
class Options:
    """It has the fields that the backend reads from PyTorch's options, under the same names."""

    asyncOp: bool
    timeout: timedelta = NO_TIMEOUT
    reduceOp: "ReduceOp | None" = None
    rootRank: int = 0
