"""Times PyTorch on CUDA tensors as `tierce bench` times tierce. Start it with `tierce run`."""

import functools
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

MIB = 1 << 20


def median_us(work: Callable[[], object], device: torch.device) -> float:
    """Over 15 turns, after two to warm up. A turn's time is its slowest rank's."""
    seconds = []
    for _ in range(17):
        dist.barrier()
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        seconds.append(time.perf_counter() - start)
    slowest = torch.tensor(seconds[2:], device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(statistics.median(slowest.tolist())) * 1e6


def main(backend: str, kind: str = "cuda") -> None:
    device = torch.device(kind)
    if kind == "cuda":
        device = torch.device(kind, int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group(backend)
    works: dict[str, Callable[[], object]] = {}
    if dist.get_world_size() == 1:
        tensors = [torch.zeros(MIB // 4, device=device) for _ in range(128)]
        works["torch.cat of 128 MiB in 128 tensors"] = functools.partial(torch.cat, tensors)
    else:
        for mib in [1, 4, 16, 64]:
            data = torch.zeros(mib * MIB // 4, device=device)
            works[f"{backend} allreduce of {mib} MiB"] = functools.partial(dist.all_reduce, data)
    for name, work in works.items():
        took = median_us(work, device)
        if dist.get_rank() == 0:
            print(f"{name}: {took:.0f} us")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
