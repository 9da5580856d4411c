"""Times whole DDP steps of a transformer of 25 million parameters, on tierce and Gloo in turns.

Start it on every rank of a job: ddp_step.py [SEQUENCES [TOKENS]], which are each rank's batch.
"""

import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

WIDTH, LAYERS, WARM_UP, STEPS = 512, 8, 2, 3


def main(sequences: int = 1, tokens: int = 32) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("tierce")
    layer = nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, dropout=0, batch_first=True)
    models = {
        backend: nn.parallel.DistributedDataParallel(
            nn.TransformerEncoder(layer, LAYERS),
            process_group=dist.new_group(backend=backend),
            gradient_as_bucket_view=True,
        )
        for backend in ("gloo", "tierce")
    }
    optimizers = {name: torch.optim.SGD(m.parameters(), lr=0.01) for name, m in models.items()}
    times: dict[str, list[float]] = {backend: [] for backend in models}
    for _ in range(WARM_UP + STEPS):
        for backend, model in models.items():
            batch = torch.randn(sequences, tokens, WIDTH)
            dist.barrier()
            start = time.perf_counter()
            optimizers[backend].zero_grad()
            model(batch).square().mean().backward()
            optimizers[backend].step()
            slowest = torch.tensor(time.perf_counter() - start)
            dist.all_reduce(slowest, dist.ReduceOp.MAX)
            times[backend].append(slowest.item())
    gloo, tierce = (statistics.median(each[WARM_UP:]) for each in times.values())
    if dist.get_rank() == 0:
        millions = sum(p.numel() for p in models["gloo"].parameters()) / 1e6
        print(f"{millions:.1f} million parameters, {sequences} × {tokens} tokens a rank")
        print(f"Gloo {gloo:.3f} s, tierce {tierce:.3f} s: {gloo / tierce:.2f} times as fast")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
