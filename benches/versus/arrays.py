"""Times calls on NumPy's arrays by the method that versus.py describes.

Usage: arrays.py tierce|mpi4py CALL:BYTES:TURNS...
It prints one line of JSON for each case.
"""

import importlib
import json
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

WARM_UP = 2
SMALL_BYTES = 64 << 10
SMALL_BATCH = 20
# An output starts with this value, so that a call which fails to write it is noticed.
UNWRITTEN = 99

Array = NDArray[Any]


class Library(NamedTuple):
    rank: int
    world: int
    barrier: Callable[[], object]
    # Each takes an input and an output. Those that work in place ignore the input.
    calls: dict[str, Callable[[Array, Array], object]]


def with_tierce() -> Library:
    ctx = importlib.import_module("tierce").Context.from_env()
    to = (ctx.rank + 1) % ctx.world_size
    sender = (ctx.rank - 1) % ctx.world_size
    calls = {
        "all_reduce": lambda _, out: ctx.all_reduce(out),
        "broadcast": lambda _, out: ctx.broadcast(out, 0),
        "all_gather": lambda given, out: ctx.all_gather(given, out),
        "reduce_scatter": lambda given, out: ctx.reduce_scatter(given, out),
        "all_to_all": lambda given, out: ctx.all_to_all(given, out),
        "send_recv": lambda given, out: ctx.send_recv(given, to, out, sender),
    }
    return Library(ctx.rank, ctx.world_size, ctx.barrier, calls)


def with_mpi4py() -> Library:
    mpi = importlib.import_module("mpi4py.MPI")
    world = mpi.COMM_WORLD
    to = (world.rank + 1) % world.size
    sender = (world.rank - 1) % world.size
    calls = {
        "all_reduce": lambda _, out: world.Allreduce(mpi.IN_PLACE, out),
        "broadcast": lambda _, out: world.Bcast(out, 0),
        "all_gather": lambda given, out: world.Allgather(given, out),
        "reduce_scatter": lambda given, out: world.Reduce_scatter_block(given, out),
        "all_to_all": lambda given, out: world.Alltoall(given, out),
        "send_recv": lambda given, out: world.Sendrecv(given, to, 0, out, sender),
    }
    return Library(world.rank, world.size, world.Barrier, calls)


def values(rank: int, count: int) -> Array:
    """Gives a rank's input, which is the same as in native.rs."""
    period = ((np.arange(7) + rank * rank) % 7 - 3).astype(np.float32)
    return np.tile(period, count // 7 + 1)[:count]


def prepare(call: str, size: int, rank: int, world: int) -> tuple[Array, Array]:
    """Gives the call's input, and what its output must hold afterwards."""
    ranks = range(world)
    count = size // 4
    share = max(count // world, 1)
    own = slice(rank * share, (rank + 1) * share)
    match call:
        case "all_reduce":
            return values(rank, count), np.sum([values(r, count) for r in ranks], axis=0)
        case "broadcast":
            return values(rank, count), values(0, count)
        case "all_gather":
            return values(rank, share), np.concatenate([values(r, share) for r in ranks])
        case "reduce_scatter":
            parts = [values(r, own.stop)[own] for r in ranks]
            return values(rank, share * world), np.sum(parts, axis=0)
        case "all_to_all":
            parts = [values(r, own.stop)[own] for r in ranks]
            return values(rank, share * world), np.concatenate(parts)
        case "send_recv":
            return values(rank, count), values((rank - 1) % world, count)
        case _:
            sys.exit(f"arrays.py has no call named {call}")


def measure(library: Library, call: str, size: int, turns: int) -> None:
    given, expected = prepare(call, size, library.rank, library.world)
    make_call = library.calls[call]
    batch = SMALL_BATCH if size <= SMALL_BYTES else 1
    outputs = np.empty((batch, len(expected)), np.float32)
    rows = list(outputs)
    seconds = []
    for _ in range(WARM_UP + turns):
        outputs[:] = given if call in ("all_reduce", "broadcast") else UNWRITTEN
        library.barrier()
        began = time.perf_counter()
        for output in rows:
            make_call(given, output)
        seconds.append((time.perf_counter() - began) / batch)
        library.barrier()

    own = np.array([(outputs != expected).sum(), *seconds[WARM_UP:]])
    every = np.empty((library.world, len(own)))
    library.calls["all_gather"](own, every)
    if library.rank == 0:
        time_us = round(float(np.median(every[:, 1:].max(axis=0))) * 1e6, 3)
        row = {"call": call, "bytes": size, "time_us": time_us, "wrong": int(every[:, 0].sum())}
        print(json.dumps(row), flush=True)


def main(name: str, *cases: str) -> None:
    library = with_tierce() if name == "tierce" else with_mpi4py()
    for case in cases:
        call, size, turns = case.split(":")
        measure(library, call, int(size), int(turns))


if __name__ == "__main__":
    main(*sys.argv[1:])
