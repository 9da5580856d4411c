"""Whole programs, which never import tierce: how they start, and how they end."""

import atexit
import ctypes
import gc
import multiprocessing
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
from conftest import DEADLINE, succeeds

EXAMPLE = Path(__file__).parents[2] / "examples/ddp.py"
START = """
import os, signal, sys, time, torch, torch.distributed as dist
signal.signal(signal.SIGINT, signal.default_int_handler)
rank = int(sys.argv[2])
def join(): dist.init_process_group("tierce", "file://" + sys.argv[1], world_size=2, rank=rank)
"""


class Program:
    """Python source that runs in a fork, since a new interpreter spends seconds on PyTorch.

    It ends as a program does: the interpreter reports an exception, joins its threads, runs the
    handlers of `atexit` and shuts down.
    """

    def __init__(self, source, *arguments):
        pipes = os.pipe(), os.pipe()
        writers = [writer for _, writer in pipes]
        self.process = multiprocessing.get_context("fork").Process(
            target=self._run, args=(source, arguments, writers)
        )
        self.process.start()
        for writer in writers:
            os.close(writer)
        self.stdout, self.stderr = (os.fdopen(reader) for reader, _ in pipes)

    @staticmethod
    def _run(source, arguments, writers):
        # What the test runner has made and registered is not this program's to clean up.
        gc.freeze()
        atexit._clear()
        os.dup2(writers[0], 1)
        os.dup2(writers[1], 2)
        sys.stdout = os.fdopen(1, "w", buffering=1, closefd=False)
        sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False)
        sys.argv = ["program", *map(str, arguments)]
        has_failed = ctypes.pythonapi.PyRun_SimpleString(source.encode())
        ctypes.pythonapi.Py_Exit(1 if has_failed else 0)

    def wait(self):
        self.process.join(DEADLINE)
        assert self.process.exitcode is not None, "the program hangs"
        return self.process.exitcode

    def close(self):
        self.process.kill()
        self.process.join()
        self.stdout.close()
        self.stderr.close()


@pytest.fixture
def start(tmp_path):
    """Starts one of two ranks."""
    started = []

    def run(rank, source):
        started.append(Program(START + source, tmp_path / "store", rank))
        return started[-1]

    yield run
    for program in started:
        program.close()


def test_the_example_trains_under_tierce_run():
    command = shutil.which("tierce", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    assert command, "the wheel has not installed the command"
    python = [sys.executable, *(["-m", "mock_gpu"] if "MOCK_GPU_LIBRARY" in os.environ else [])]
    printed = succeeds(command, "run", "--layout", "1,1", "--", *python, EXAMPLE)
    assert float(printed.split("loss ")[-1]) < 0.1


def test_diloco_learns_on_two_sites_through_a_kill_and_a_restart(port):
    # Rank 0 is killed as it reports its second round.
    program = f"""
import builtins, faulthandler, os, runpy
faulthandler.dump_traceback_later({DEADLINE - 30})
os.environ["TIERCE_SITE"] = "site" + os.environ["GROUP_RANK"]
def report(line, write=print):
    write(line)
    if line.startswith("round 2:") and os.environ["RANK"] == "0":
        os.kill(os.getpid(), 9)
builtins.print = report
runpy.run_path("{EXAMPLE.with_name("diloco.py")}", run_name="__main__")
"""
    launch = ["tierce", "run", "--elastic", "--max-restarts", "1", "--layout", "1,1", "--"]
    flags = ["--rounds", "5", "--local-steps", "10", "--min-ranks", "2"]
    variables = {"MASTER_PORT": port, "CUDA_VISIBLE_DEVICES": ""}
    printed = succeeds(*launch, sys.executable, "-c", program, *flags, **variables)
    rounds = re.findall(r"\[rank (.)\] round (.): loss ([\d.]+), ranks: 2, sites: 2", printed)
    assert [each[0] + each[1] for each in rounds] == ["01", "02", "13", "14", "15"], printed
    assert float(rounds[-1][2]) < float(rounds[0][2]) - 0.3


@pytest.mark.parametrize("launcher", ["torchrun", "spawn"])
def test_ranks_join_under(launcher, start, tmp_path, port):
    script = tmp_path / "ranks.py"
    script.write_text("""
import torch, torch.distributed as dist
def main(rank=-1):
    dist.init_process_group("tierce", rank=rank, world_size=-1 if rank < 0 else 2)
    dist.all_reduce(tensor := torch.tensor(dist.get_rank() + 1))
    print(tensor.item(), end="")
if __name__ == "__main__":
    main()
""")
    sources = {
        "torchrun": f"""
from torch.distributed.run import main
main(["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0",
      "--local-addr=127.0.0.1", "{script}"])
""",
        "spawn": f"""
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="{port}")
# Spawned processes would import the main module, which is the test runner's.
sys.modules["__main__"].__spec__ = sys.modules["__main__"].__file__ = None
sys.path.append("{tmp_path}")
import ranks
torch.multiprocessing.spawn(ranks.main, nprocs=2)
""",
    }
    program = start(0, sources[launcher])
    assert program.wait() == 0, program.stderr.read()
    assert program.stdout.read() == "33"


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
    for ended in [start(rank, program) for rank in (0, 1)]:
        assert (ended.wait(), ended.stdout.read()) == (0, "2.0\n"), ended.stderr.read()
        # At the very end, Triton's bindings report the objects that the fork has inherited.
        assert ended.stderr.read().partition("nanobind: leaked")[0] == ""


@pytest.mark.parametrize(("end", "code"), [("1 / 0", 1), ("sys.exit(3)", 3)])
def test_a_program_ends_though_a_call_is_open(start, end, code):
    start(1, "join(); time.sleep(999)")
    assert start(0, f"join(); dist.barrier(async_op=True); {end}").wait() == code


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
    os.kill(waiting.process.pid, signal.SIGINT)
    assert waiting.wait() == 1
    assert "KeyboardInterrupt" in waiting.stderr.read()
