"""Fits a small network to a curve, with DDP. Start it with `tierce run` or `torchrun`."""

import torch
import torch.distributed as dist
from torch import nn


def main() -> None:
    dist.init_process_group("tierce")
    rank, device = dist.get_rank(), torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", dist.get_node_local_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)

    # Each rank draws data of its own. DDP gives all of them the weights of rank 0.
    torch.manual_seed(rank)
    network = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    for step in range(1, 301):
        x = 6 * torch.rand(128, 1, device=device) - 3
        loss = (model(x) - x.sin()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            dist.all_reduce(loss.detach(), dist.ReduceOp.AVG)
            if rank == 0:
                print(f"step {step}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
