"""Times what an attempt adds to a step of plain DDP, beside one small allreduce.

Usage: tierce run --layout 1,1 -- python benches/elastic/attempt_cost.py

The model is tiny, so that the difference is not lost in the step's own time.
"""

import statistics
import time

import tierce
import torch
import torch.distributed as dist
from torch import nn

ROUNDS = 20
STEPS = 200


def main() -> None:
    torch.set_num_threads(1)
    model = nn.Linear(16, 16)
    job = tierce.Elastic({"model": model})
    elastic = job.data_parallel(model)
    plain = nn.parallel.DistributedDataParallel(nn.Linear(16, 16))
    batch = torch.ones(16)
    small = torch.zeros(2, dtype=torch.int64)

    def attempt() -> None:
        with job.attempt() as attempt:
            elastic(batch).sum().backward()
            attempt.commit()

    def step() -> None:
        plain(batch).sum().backward()

    def step_and_allreduce() -> None:
        step()
        dist.all_reduce(small)

    works = {"DDP": step, "DDP and a small allreduce": step_and_allreduce, "an attempt": attempt}
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(ROUNDS):
        for name, work in works.items():
            start = time.perf_counter()
            for _ in range(STEPS):
                work()
            times[name].append((time.perf_counter() - start) / STEPS)
    if job.rank == 0:
        for name, each in times.items():
            print(f"{name}: {statistics.median(each) * 1e6:.0f} µs")


if __name__ == "__main__":
    main()
