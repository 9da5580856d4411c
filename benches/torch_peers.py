"""Times PyTorch's allreduce of CUDA tensors on tierce, Gloo and NCCL, in turns within one run.

Start it with `tierce run`. Ranks that share a GPU need different values of `NCCL_HOSTID`. An
argument gives the largest size, in MiB.
"""

import os
import sys
import time
from typing import Any

import torch
import torch.distributed as dist

MIB = 1 << 20
BACKENDS = ("tierce", "gloo", "nccl")
TURNS, WARM_UP_TURNS = 13, 2


def median_microseconds(data: torch.Tensor, groups: list[Any]) -> list[float]:
    """For each group. A turn's time is its slowest rank's."""
    seconds = torch.zeros(TURNS, len(groups), dtype=torch.float64)
    for turn in range(TURNS):
        for column, group in enumerate(groups):
            dist.barrier()
            start = time.perf_counter()
            dist.all_reduce(data, group=group)
            torch.cuda.synchronize()
            seconds[turn, column] = time.perf_counter() - start
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return (seconds[WARM_UP_TURNS:].median(dim=0).values * 1e6).tolist()


def main(largest: int = 64) -> None:
    torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
    dist.init_process_group("tierce")
    groups = [dist.new_group(backend=backend) for backend in BACKENDS]
    for mib in (mib for mib in [1, 4, 16, 64] if mib <= largest):
        ours, *theirs = median_microseconds(torch.zeros(mib * MIB // 4, device="cuda"), groups)
        for peer, took in zip(BACKENDS[1:], theirs, strict=True):
            if dist.get_rank() == 0:
                print(
                    f"PyTorch's allreduce of {mib} MiB: {ours:.0f} us, {peer}: {took:.0f} us, "
                    f"speed ratio {took / ours:.2f}"
                )
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
