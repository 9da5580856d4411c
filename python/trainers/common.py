"""The model, data and check for the programs beside it, which follow docs/pytorch.md's recipes.

Each step covers all the samples, divided among the ranks. So a trainer may shuffle them, and must
still end with the weights of one process.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import Dataset

STEPS = 5
RATE = 0.1
SAMPLES = 8
WORLD_SIZE = int(os.environ["WORLD_SIZE"])
BATCH_SIZE = SAMPLES // WORLD_SIZE

_generator = torch.Generator().manual_seed(1)
INPUTS = torch.randn(SAMPLES, 4, generator=_generator)
LABELS = torch.randn(SAMPLES, 3, generator=_generator)


class Samples(Dataset[dict[str, Tensor]]):
    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"inputs": INPUTS[index], "labels": LABELS[index]}


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 3))

    def forward(self, inputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": nn.functional.mse_loss(self.layers(inputs), labels)}


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """Unlike Adam, SGD shows a gradient that has been summed where it should be averaged."""
    return torch.optim.SGD(model.parameters(), lr=RATE, momentum=0.9)


def check(name: str, trained: nn.Module, device: torch.device) -> None:
    """Checks that every group is tierce's, and that the weights are those of one process."""
    backends = {dist.get_backend(group) for group in dist.distributed_c10d._world.pg_map}
    assert backends == {"tierce"}, backends
    assert dist.get_world_size() == WORLD_SIZE > 1
    assert (device.type == "cuda") == torch.cuda.is_available(), device

    alone = Network()
    optimizer = make_optimizer(alone)
    for _ in range(STEPS):
        optimizer.zero_grad()
        alone(INPUTS, LABELS)["loss"].backward()
        optimizer.step()
    weights = [parameter.cpu() for parameter in trained.parameters()]
    torch.testing.assert_close(weights, list(alone.parameters()))
    print(f"{name}, on {device}: the weights are those of one process")
