"""Starts a job for a test. Ranks are forked, so that PyTorch is imported only once."""

import contextlib
import multiprocessing
import os
import socket
import subprocess
import sys
import traceback
from datetime import timedelta

import pytest

# Asking for GPUs must not start CUDA, which no forked process could then use.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
for name in list(os.environ):
    if name.startswith(("TIERCE_", "MASTER_", "TORCHELASTIC_")) or name in ("RANK", "WORLD_SIZE"):
        del os.environ[name]

import torch
import torch._dynamo  # or each rank spends seconds on it
import torch.distributed as dist

if "MOCK_GPU_LIBRARY" in os.environ:
    import mock_gpu  # noqa: F401

# Only a hang takes this long.
DEADLINE = 180
VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])


def needs_pytorch(major, minor):
    """On an older version, expects the block to raise the error that names this one."""
    if VERSION >= (major, minor):
        return contextlib.nullcontext()
    return pytest.raises(dist.DistBackendError, match=rf"needs PyTorch {major}\.{minor} or later")


def succeeds(*command, **variables):
    """Runs a command with further variables, and returns what it has printed."""
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            timeout=DEADLINE,
            check=False,
            env=os.environ | variables,
        )
    except subprocess.TimeoutExpired as hang:
        printed = ((hang.stdout or b"") + (hang.stderr or b"")).decode(errors="replace")
        raise pytest.fail.Exception(f"the command hangs:\n{printed}", pytrace=False) from None
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def reserve_port():
    """While this socket is open, the kernel lends its port to nobody, yet ranks can listen on it."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("0.0.0.0", 0))
    return reservation


@pytest.fixture(autouse=True)
def backend_is_left_to_the_ranks():
    """A fork that inherited the backend would not register its handler of `atexit` again."""
    yield
    assert "tierce._group" not in sys.modules, "only forked processes may import the backend"


@pytest.fixture
def port():
    """A port for this test alone, as text."""
    with reserve_port() as reservation:
        yield str(reservation.getsockname()[1])


def _rank(body, rank, nodes, store, timeout):
    code = 1
    try:
        os.environ["TIERCE_IFACE"] = f"127.0.0.{nodes[rank] + 1}"
        timeout = timedelta(seconds=timeout)
        dist.init_process_group(
            "tierce", f"file://{store}", timeout, world_size=len(nodes), rank=rank
        )
        body(rank)
        if dist.is_initialized():
            dist.destroy_process_group()
        code = 0
    except BaseException:  # noqa: BLE001 - the test reads it from the exit code and the output
        print(f"rank {rank}: {traceback.format_exc()}", file=sys.stderr)
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


@pytest.fixture
def job(tmp_path_factory):
    """Runs `body(rank)` on two nodes of two ranks, or with each rank on the node given."""

    def run(body, nodes=(0, 0, 1, 1), timeout=120, codes=None):
        store, fork = tmp_path_factory.mktemp("job") / "store", multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=_rank, args=(body, rank, nodes, store, timeout))
            for rank in range(len(nodes))
        ]
        try:
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join(DEADLINE)
                assert rank.exitcode is not None, "a rank hangs"
        finally:
            for rank in ranks:
                rank.kill()
        assert [rank.exitcode for rank in ranks] == (codes or [0] * len(nodes))

    return run


@pytest.fixture
def gpu(capfd):
    """Gives a function that makes a rank's GPU the current one, and gives it."""
    if not torch.cuda.is_available():
        assert not os.environ.get("TEST_ON_GPU"), "PyTorch finds no GPU"
        pytest.skip("it needs a GPU")

    def choose(rank):
        if torch.cuda.device_count() < dist.get_world_size():
            # NCCL takes these ranks for different machines, and so lets them share a GPU.
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo")
        torch.cuda.set_device(rank % torch.cuda.device_count())
        return torch.device("cuda", torch.cuda.current_device())

    yield choose
    printed = capfd.readouterr()
    print(printed.out + printed.err)
    assert "staging through the host" not in printed.err


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """As `gpu`, once for each kind of device."""
    return request.getfixturevalue("gpu") if request.param == "cuda" else lambda _: "cpu"


@pytest.fixture
def on_each_device(job, device):
    """As `job`, once for each kind of device, which is where new tensors go."""

    def run(body, **options):
        def placed(rank):
            with torch.device(device(rank)):
                body(rank)

        job(placed, **options)

    return run
