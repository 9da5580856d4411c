"""Times how long PyTorch's calls on CUDA tensors hold the host, and how well they hide behind compute.

Start it with `tierce run`, on GPUs or under `scripts/mock-gpu` with `MOCK_GPU_MATH=0`. The first
argument is a layer's size in MiB, and any others are the backends.
"""

import copy
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

if "MOCK_GPU_LIBRARY" in os.environ:
    __import__("mock_gpu")

MIB = 1 << 20
LAYERS = 16
TURNS = 3


class Compute:
    """Keeps the current stream busy. PyTorch counts that in cycles, whose length is measured here."""

    def __init__(self) -> None:
        torch.cuda._sleep(1)
        self.cycles_a_second = 10**8 / seconds(lambda: torch.cuda._sleep(10**8))
        self.layer_seconds = 0.0

    def run(self, seconds: float) -> None:
        torch.cuda._sleep(int(seconds * self.cycles_a_second))


class Layer(nn.Module):
    """Its backward pass takes a set time on the device."""

    def __init__(self, mib: int, compute: Compute) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(mib * MIB // 4, device="cuda"))
        self.pause: Callable[[Tensor], None] = lambda _: compute.run(compute.layer_seconds)

    def forward(self, values: Tensor) -> Tensor:
        output = values + self.weight
        output.register_hook(self.pause)
        return output


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def slowest(value: float) -> float:
    values = torch.tensor([value], dtype=torch.float64)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.item()


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def time_the_host(backend: str, group: Any, mib: int, compute: Compute) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    own, other = (torch.zeros(mib * MIB // 4 // size, device="cuda") for _ in range(2))
    whole, exchanged = (torch.zeros(size * len(own), device="cuda") for _ in range(2))
    loss = torch.zeros(1, device="cuda")

    def earlier_wait() -> None:
        works = [dist.all_reduce(tensor, group=group, async_op=True) for tensor in (own, other)]
        for work in works:
            work.wait()

    def messages() -> None:
        send = dist.P2POp(dist.isend, own, (rank + 1) % size, group)
        receive = dist.P2POp(dist.irecv, other, (rank - 1) % size, group)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()

    calls: dict[str, Callable[[], object]] = {
        "all_reduce": lambda: dist.all_reduce(whole, group=group),
        "all_gather": lambda: dist.all_gather_into_tensor(whole, own, group),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(own, whole, group=group),
        "broadcast": lambda: dist.broadcast(whole, 0, group),
        "all_to_all": lambda: dist.all_to_all_single(exchanged, whole, group=group),
        "a small Max": lambda: dist.all_reduce(loss, dist.ReduceOp.MAX, group),
        "wait on an earlier call": earlier_wait,
        "a future": lambda: dist.all_reduce(whole, group=group, async_op=True).get_future().wait(),
        "send and recv": messages,
    }
    held = {}
    for busy in 0.0, 1.0:
        dist.barrier()
        compute.run(busy)
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            held[name] = time.perf_counter() - start
        torch.cuda.synchronize()
    held = {name: slowest(took) for name, took in held.items()}
    worst = max(held, key=held.__getitem__)
    report(
        f"{backend}: behind 1 s of compute, a call holds the host for "
        f"{statistics.median(held.values()) * 1e3:.2f} ms, and {worst} for {held[worst] * 1e3:.2f} ms"
    )


def time_backward(title: str, model: nn.Module, mib: int, compute: Compute) -> None:
    """The compute is made as long as the communication, where overlap is the hardest."""
    values = torch.zeros(mib * MIB // 4, device="cuda")

    def backward() -> float:
        model.zero_grad()
        output = model(values)
        dist.barrier()
        return slowest(seconds(lambda: output.backward(values)))

    compute.layer_seconds = 0
    alone = statistics.median([backward() for _ in range(2 + TURNS)][2:])
    compute.layer_seconds = alone / LAYERS
    both = statistics.median(backward() for _ in range(TURNS))
    report(
        f"{title}: backward pass {both:.3f} s, for {alone:.3f} s each of communication and compute, "
        f"ratio {both / alone:.2f}"
    )


def main(mib: int, backends: list[str]) -> None:
    torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
    dist.init_process_group("tierce")
    compute = Compute()
    layers = nn.Sequential(*(Layer(mib, compute) for _ in range(LAYERS)))
    for backend in backends:
        group: Any = dist.new_group(backend=backend)
        ddp = DistributedDataParallel(
            copy.deepcopy(layers), process_group=group, bucket_cap_mb=mib, init_sync=False
        )
        time_backward(f"{backend}, DDP", ddp, mib, compute)
        # Gloo lacks most of the other calls on CUDA tensors.
        if backend == "gloo":
            continue
        sharded, mesh = copy.deepcopy(layers), DeviceMesh.from_group(group, "cuda")
        for module in *sharded, sharded:
            fully_shard(module, mesh=mesh)
        time_backward(f"{backend}, FSDP2", sharded, mib, compute)
        time_the_host(backend, group, mib, compute)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or ["tierce"])
