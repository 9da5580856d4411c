"""Times the calls of torch.distributed by the method that versus.py describes.

Usage: pytorch.py BACKEND CALL:BYTES:TURNS...
It reads RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, and prints one line of JSON for each case.
"""

import importlib
import json
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from functools import reduce

import torch
import torch.distributed as dist
from torch import Tensor

WARM_UP = 2
SMALL_BYTES = 64 << 10
SMALL_BATCH = 20
BUCKETS = 16
# An output starts with this value, so that a call which fails to write it is noticed.
UNWRITTEN = 99


def values(rank: int, count: int) -> Tensor:
    """Gives a rank's input, which is the same as in native.rs."""
    period = ((torch.arange(7) + rank * rank) % 7 - 3).float()
    return period.repeat(count // 7 + 1)[:count]


def total(tensors: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, tensors)


def wait_for(works: list[dist.Work | None]) -> None:
    for work in works:
        assert work is not None
        work.wait()


def reduce_buckets(out: Tensor) -> None:
    wait_for([dist.all_reduce(part, async_op=True) for part in out.chunk(BUCKETS)])


def skewed_counts(sender: int, world: int, share: int) -> list[int]:
    """The sender gives three quarters of its buffer to the opposite rank, and spreads the rest."""
    counts = [share // 4] * world
    counts[world - 1 - sender] += share // 4 * 3 * world
    return counts


def prepare(call: str, size: int) -> tuple[Callable[[Tensor], object], Tensor]:
    """Gives the call as a function of its output, and what that output must hold afterwards."""
    rank = dist.get_rank()
    world = dist.get_world_size()
    ranks = range(world)
    count = size // 4
    share = max(count // world, 1)
    own = slice(rank * share, (rank + 1) * share)
    match call:
        case "all_reduce":
            return dist.all_reduce, total(values(r, count) for r in ranks)
        case "buckets":
            return reduce_buckets, total(values(r, count) for r in ranks)
        case "broadcast":
            return lambda out: dist.broadcast(out, 0), values(0, count)
        case "all_gather":
            given = values(rank, share)
            expected = torch.cat([values(r, share) for r in ranks])
            return lambda out: dist.all_gather_into_tensor(out, given), expected
        case "reduce_scatter":
            given = values(rank, share * world)
            expected = total(values(r, own.stop)[own] for r in ranks)
            return lambda out: dist.reduce_scatter_tensor(out, given), expected
        case "all_to_all":
            given = values(rank, share * world)
            expected = torch.cat([values(r, own.stop)[own] for r in ranks])
            return lambda out: dist.all_to_all_single(out, given), expected
        case "skewed":
            given = values(rank, share * world)
            counts = skewed_counts(rank, world, share)
            sent = (values(r, share * world).split(skewed_counts(r, world, share)) for r in ranks)
            expected = torch.cat([parts[rank] for parts in sent])
            return lambda out: dist.all_to_all_single(out, given, counts, counts), expected
        case "send_recv":
            given = values(rank, count)
            to = (rank + 1) % world
            source = (rank - 1) % world
            expected = values(source, count)
            return lambda out: wait_for([dist.isend(given, to), dist.irecv(out, source)]), expected
        case _:
            sys.exit(f"there is no call named {call}")


def measure(call: str, size: int, turns: int) -> None:
    make_call, expected = prepare(call, size)
    batch = SMALL_BATCH if size <= SMALL_BYTES else 1
    if call in ("all_reduce", "broadcast", "buckets"):
        initial = values(dist.get_rank(), len(expected))
    else:
        initial = torch.full_like(expected, UNWRITTEN)
    outputs = initial.repeat(batch, 1)
    rows = outputs.unbind()
    seconds = []
    for _ in range(WARM_UP + turns):
        outputs.copy_(initial)
        dist.barrier()
        began = time.perf_counter()
        for output in rows:
            make_call(output)
        seconds.append((time.perf_counter() - began) / batch)
        dist.barrier()

    wrong = (outputs != expected).sum()
    slowest = torch.tensor(seconds[WARM_UP:], dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    dist.all_reduce(wrong)
    if dist.get_rank() == 0:
        time_us = round(slowest.median().item() * 1e6, 2)
        row = {"call": call, "bytes": size, "time_us": time_us, "wrong": wrong.item()}
        print(json.dumps(row), flush=True)


def main(backend: str, *cases: str) -> None:
    if backend != "gloo":
        importlib.import_module(backend)
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)
    dist.init_process_group(backend)
    for case in cases:
        call, size, turns = case.split(":")
        measure(call, int(size), int(turns))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
