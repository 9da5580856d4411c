"""The work of pipeline.rs, with its arguments, under PyTorch's Schedule1F1B on Gloo."""

import statistics
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

WARM_UP, TURNS = 2, 7


class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, pause: float) -> torch.Tensor:
        time.sleep(pause)
        ctx.pause = pause
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        time.sleep(2 * ctx.pause)
        return gradients[0], None, None


class Stage(torch.nn.Module):
    def __init__(self, pause: float) -> None:
        super().__init__()
        self.weight, self.pause = torch.nn.Parameter(torch.zeros(1)), pause

    def forward(self, x: torch.Tensor) -> Any:
        return Sleep.apply(x, self.weight, self.pause)


def main(count: int = 8, size: int = 4096, milliseconds: int = 10) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank, stages = dist.get_rank(), dist.get_world_size()
    stage = PipelineStage(Stage(milliseconds / 1000), rank, stages, torch.device("cpu"))
    schedule = Schedule1F1B(stage, count, lambda output, _: output[0, 0])
    inputs = [torch.ones(count, size // 4)] if rank == 0 else []
    targets = torch.zeros(count) if rank == stages - 1 else None
    times = torch.zeros(WARM_UP + TURNS)
    for turn in range(len(times)):
        dist.barrier()
        start = time.perf_counter()
        schedule.step(*inputs, target=targets, return_outputs=False)
        times[turn] = time.perf_counter() - start
    dist.all_reduce(times, dist.ReduceOp.MAX)
    if rank == 0:
        print(f"a step takes {1000 * statistics.median(times[WARM_UP:].tolist()):.2f} ms")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
