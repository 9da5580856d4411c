"""Whole programs, which never import tierce: how they start, and how they end."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import DEADLINE

BIN = Path(sys.executable).parent
EXAMPLE = Path(__file__).parents[2] / "examples/ddp.py"
START = """
import os, signal, sys, time, torch, torch.distributed as dist
signal.signal(signal.SIGINT, signal.default_int_handler)
rank = int(sys.argv[2])
def join(): dist.init_process_group("tierce", "file://" + sys.argv[1], world_size=2, rank=rank)
"""


def succeeds(*command, **variables):
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        timeout=DEADLINE,
        check=False,
        env=os.environ | variables,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@pytest.fixture
def start(tmp_path):
    """Starts one of two ranks."""
    started = []

    def run(rank, program):
        command = [sys.executable, "-uc", START + program, tmp_path / "store", str(rank)]
        pipe = subprocess.PIPE
        started.append(subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True))
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.parametrize("launcher", ["tierce", "torchrun"])
def test_the_example_trains_under(launcher):
    words = {
        "tierce": ["run", "--layout", "2,1", "--", sys.executable],
        "torchrun": ["--nproc-per-node", "2", "--master-port", free_port()],
    }
    printed = succeeds(BIN / launcher, *words[launcher], EXAMPLE)
    assert float(printed.split("loss ")[-1]) < 0.1


def test_spawned_processes_join(tmp_path):
    program = tmp_path / "spawn.py"
    program.write_text("""
import torch, torch.distributed as dist
def main(rank):
    dist.init_process_group("tierce", rank=rank, world_size=2)
    dist.all_reduce(tensor := torch.tensor(rank + 1))
    print(tensor.item(), end="")
if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
""")
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    assert succeeds(sys.executable, program, **master) == "33"


def test_an_old_pytorch_is_named():
    program = """
import torch, torch.distributed as dist
from tierce import _compat
torch.__version__, _compat._VERSION = "2.6.0", (2, 6)
dist.init_process_group("tierce", store=dist.HashStore(), rank=0, world_size=1)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert b"needs PyTorch 2.7 or later, but this is 2.6.0" in done.stderr


def test_a_program_exits_cleanly_with_calls_and_callbacks_open(start):
    program = """
import atexit
atexit.register(lambda: dist.barrier(async_op=True).get_future().wait())
join()
dist.irecv(torch.zeros(1), 1 - rank, tag=5)
def slow(future):
    time.sleep(0.5)
    dist.barrier()
    print(future.value()[0][0].item())
time.sleep(rank)
dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().then(slow)
"""
    for process in [start(rank, program) for rank in (0, 1)]:
        assert (process.communicate(timeout=DEADLINE), process.returncode) == (("2.0\n", ""), 0)


@pytest.mark.parametrize(("end", "code"), [("1 / 0", 1), ("sys.exit(3)", 3)])
def test_a_program_ends_though_a_call_is_open(start, end, code):
    start(1, "join(); time.sleep(999)")
    assert start(0, f"join(); dist.barrier(async_op=True); {end}").wait(DEADLINE) == code


WAITS = {
    "join": "ready(); join()",
    "blocking": "join(); ready(); dist.barrier()",
    "work": "join(); ready(); dist.recv(torch.zeros(1), 1)",
    "ddp": "join(); model = ddp(); loss = model(torch.ones(2)).sum(); ready(); loss.backward()",
}


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait(start, wait):
    shared = """
import threading
def ddp(): return torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
def ready(): threading.Timer(1, print, ["waiting"]).start()
"""
    if wait != "join":
        start(1, shared + ("join(); ddp()" if wait == "ddp" else "join()") + "; time.sleep(999)")
    waiting = start(0, shared + WAITS[wait])
    assert waiting.stdout.readline() == "waiting\n"
    waiting.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in waiting.communicate(timeout=DEADLINE)[1]
    assert waiting.returncode in (1, -signal.SIGINT)
