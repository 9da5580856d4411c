"""Jobs that form again, whatever earlier tries have counted or left behind."""

import multiprocessing
import os
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from conftest import DEADLINE
from tierce._rendezvous import _host_of

# In the first try, the worker of agent b fails or loses its machine. Only one agent counts a restart.
WORKER = """
import os, sys, time, torch, torch.distributed as dist
marker, fault, agent = sys.argv[1:]
is_first_try = not os.path.exists(marker)
dist.init_process_group("tierce")
dist.barrier()
if is_first_try and agent == "b":
    open(marker, "w").close()
    if fault == "machine":
        os.kill(os.getppid(), 9)
    os._exit(1)
if is_first_try and fault == "worker":
    time.sleep(1000)
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
print("formed again, with the sum", total.item())
"""


@pytest.mark.parametrize("fault", ["worker", "machine"])
def test_a_job_forms_again_under_two_torchrun_agents(tmp_path, monkeypatch, port, fault):
    if fault == "machine":
        # Without this, torchrun never starts a new machine's workers, whatever their backend.
        monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    (tmp_path / "worker.py").write_text(WORKER)
    agents = []

    def start(name):
        flags = (
            f"--nnodes 2 --max-restarts 3 --rdzv-backend c10d --rdzv-id job --local-addr 127.0.0.1 "
            f"--rdzv-endpoint 127.0.0.1:{port} "
            f"--rdzv-conf is_host={name == 'a'},keep_alive_interval=1,keep_alive_max_attempt=10"
        )
        command = [sys.executable, "-m", "torch.distributed.run", *flags.split(), "worker.py"]
        with open(tmp_path / name, "w") as log:
            agent = subprocess.Popen(
                [*command, "marker", fault, name], cwd=tmp_path, stdout=log, stderr=log
            )
        agents.append(agent)
        return name, agent

    try:
        first = start("a")
        second = start("b")
        if fault == "machine":
            assert second[1].wait(DEADLINE) != 0
            second = start("c")
        for name, agent in (first, second):
            code = agent.wait(DEADLINE)
            printed = (tmp_path / name).read_text()
            assert code == 0 and "formed again, with the sum 3" in printed, printed
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()


def _join(path, rank, restarts):
    os.environ["TORCHELASTIC_RESTART_COUNT"] = restarts
    store = dist.FileStore(str(path), -1)
    limit = timedelta(seconds=60)
    dist.init_process_group("tierce", store=store, rank=rank, world_size=2, timeout=limit)
    total = torch.tensor([rank + 1])
    dist.all_reduce(total)
    os._exit(int(total.item() != 3))


@pytest.mark.parametrize("restarts", ["0", "1"])
def test_the_key_of_a_killed_rank_0_does_no_harm(tmp_path, restarts):
    path = tmp_path / "store"

    def start(rank, restarts="0"):
        fork = multiprocessing.get_context("fork")
        process = fork.Process(target=_join, args=(path, rank, restarts), daemon=True)
        process.start()
        return process

    killed = start(0)
    while killed.is_alive() and not (path.exists() and b"tierce/rank0" in path.read_bytes()):
        time.sleep(0.01)
    killed.kill()
    killed.join()
    ranks = [start(1, restarts)]
    # This only makes it likely that rank 1 has read the old value.
    time.sleep(1)
    ranks.append(start(0))
    for rank in ranks:
        rank.join(DEADLINE)
    assert [rank.exitcode for rank in ranks] == [0, 0]


def test_the_stores_host_is_found_under_its_prefixes():
    store = dist.TCPStore("127.0.0.2", 0, is_master=True)
    assert _host_of(dist.PrefixStore("outer", dist.PrefixStore("inner", store))) == "127.0.0.2"
    assert _host_of(dist.HashStore()) is None
