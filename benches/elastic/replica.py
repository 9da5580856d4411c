"""One rank of churn.py's job. It trains a transformer of 25 million parameters with AdamW.

It prints a line for each event, and starts only when it reads a line. So its imports are over by
then, and do not take the cores that it shares with the other ranks. After `SIGUSR1`, it kills
itself at the start of its next backward pass.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta

import tierce
import torch
from torch import nn
from torch._C._distributed_c10d import TCPStore

WIDTH = 512
LAYERS = 8
TOKENS = 32
is_doomed = threading.Event()


def report(*words: object) -> None:
    print("event", time.monotonic(), *words, flush=True)


def backward(model: nn.Module) -> None:
    loss = model(torch.randn(1, TOKENS, WIDTH)).square().mean()
    if is_doomed.is_set():
        report("kill")
        os.kill(os.getpid(), signal.SIGKILL)
    loss.backward()


def train_with_tierce(model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[int]:
    """Yields the job's size after each step that it has applied."""
    job = tierce.Elastic({"model": model, "optimizer": optimizer})
    ddp = job.data_parallel(model)
    while True:
        with job.attempt() as attempt:
            optimizer.zero_grad()
            backward(ddp)
            if attempt.commit():
                optimizer.step()
                yield job.size


def train_with_torchft(model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[int]:
    import torchft

    def load(state: dict[str, dict[str, object]]) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    address = os.environ["TIERCE_IFACE"]
    store = TCPStore(address, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timedelta(seconds=float(os.environ["GLOO_TIMEOUT"]))),
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr=address,
        store_port=store.port,
        replica_id=f"replica_{os.getpid()}",
        hostname=address,
        init_sync=False,
    )
    # Its own DDP fails an assertion after a loss, so the gradients are one buffer that is sent whole.
    parameters = list(model.parameters())
    gradients = torch.zeros(sum(each.numel() for each in parameters))
    parts = gradients.split([each.numel() for each in parameters])
    for parameter, part in zip(parameters, parts, strict=True):
        parameter.grad = part.view_as(parameter)
    while True:
        manager.start_quorum()
        gradients.zero_()
        backward(model)
        manager.allreduce(gradients).wait()
        if manager.should_commit():
            optimizer.step()
            yield manager.num_participants()


def main(library: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, dropout=0, batch_first=True)
    model = nn.TransformerEncoder(layer, LAYERS)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    train = train_with_tierce
    if library == "torchft":
        __import__("torchft")
        train = train_with_torchft
    signal.signal(signal.SIGUSR1, lambda *_: is_doomed.set())
    # AdamW keeps two more tensors for each parameter.
    report("ready", 3 * sum(each.nbytes for each in model.parameters()))
    sys.stdin.readline()
    for size in train(model, optimizer):
        report("step", size)


if __name__ == "__main__":
    main(sys.argv[1])
