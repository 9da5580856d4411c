"""What only CUDA tensors have: streams, graphs, the allocator, and failures behind a stream."""

import contextlib
import ctypes
import os
import random
import signal
import time

import pytest
import torch
import torch.distributed as dist
from conftest import DEADLINE
from torch.testing import assert_close

LARGE = 100_003
KILLED = -signal.SIGKILL
ONE_NODE = (0, 0, 0)
# In the cycles of a GPU, or the nanoseconds of the mock.
BRIEFLY, FOR_MINUTES = 100_000_000, 400_000_000_000


def data(rank):
    return ((torch.arange(LARGE) * 3 + rank * rank) % 11).float()


def total(ranks):
    return sum(map(data, range(ranks)))


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def eventually(condition):
    deadline = time.monotonic() + DEADLINE / 2
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_calls_follow_the_current_stream(job, gpu):
    def body(rank):
        device = gpu(rank)
        producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
        values = data(rank).to(device)
        for end in lambda work: work.wait(), lambda work: work.get_future().wait():
            for lay in torch.clone, strided:
                tensor = lay(0 * values)
                torch.cuda.synchronize()
                with torch.cuda.stream(producer):
                    torch.cuda._sleep(BRIEFLY)
                    work = dist.all_reduce(tensor.copy_(values), async_op=True)
                with torch.cuda.stream(consumer):
                    end(work)
                    assert_close(tensor.cpu(), total(4))
        assert device.index == 0 or not torch._C._cuda_hasPrimaryContext(0)

    job(body)


def test_a_call_frees_its_tensors_without_a_further_call(job, gpu):
    def body(rank):
        device = gpu(rank)
        dist.all_reduce(torch.ones(LARGE, device=device))
        assert torch.cuda.memory_allocated() == 0

        work = dist.all_reduce(strided(torch.ones(LARGE, device=device)), async_op=True)
        work.get_future().wait()
        del work
        eventually(lambda: torch.cuda.memory_allocated() == 0)

        tensor = torch.ones(LARGE, device=device)
        torch.cuda._sleep(BRIEFLY)
        dist.all_reduce(tensor, async_op=True)
        del tensor
        eventually(lambda: torch.cuda.memory_allocated() == 0)

    job(body, nodes=(0, 0))


@pytest.mark.parametrize("lend", [torch.Tensor.detach, torch.from_dlpack], ids=["own", "foreign"])
def test_a_freed_input_is_not_reused_before_its_call_has_read_it(job, gpu, lend):
    def body(rank):
        device = gpu(rank)
        own, output = lend(data(rank).to(device)), torch.zeros(2 * LARGE, device=device)
        zeros = torch.zeros_like(own)
        dist.all_reduce(zeros)
        torch.cuda.synchronize()
        with torch.cuda.stream(side := torch.cuda.Stream()):
            torch.cuda._sleep(5 * BRIEFLY)
            dist.all_gather_into_tensor(output, own)
        del own
        torch.empty_like(zeros).copy_(zeros)
        side.synchronize()
        assert_close(output.cpu(), torch.cat([data(0), data(1)]))

    job(body, nodes=(0, 0))


def test_collectives_on_one_node_are_captured_and_replayed(job, gpu):
    def body(rank):
        tensor = data(rank).to(gpu(rank))
        shares, graph = [torch.zeros_like(tensor) for _ in range(2)], torch.cuda.CUDAGraph()
        dist.all_reduce(tensor)
        with torch.cuda.graph(graph):
            dist.all_reduce(tensor)
            dist.all_gather(shares, tensor, async_op=True).wait()
            with pytest.raises(dist.DistBackendError, match="graph, which can hold no message"):
                dist.isend(tensor, 1 - rank)
        for factor in 2, 4:
            graph.replay()
            assert_close(shares[1 - rank].cpu(), factor * total(2))

    job(body, nodes=(0, 0))


def test_a_call_between_nodes_is_refused_in_a_capture_and_harms_nothing(job, gpu):
    def body(rank):
        tensor = data(rank).to(gpu(rank))
        copy, graph = torch.zeros_like(tensor), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            copy.copy_(tensor)
            with pytest.raises(dist.DistBackendError, match="can hold no call between nodes"):
                dist.all_reduce(tensor)
        dist.all_reduce(tensor)
        graph.replay()
        assert_close(copy.cpu(), total(2))

    job(body, nodes=(0, 1))


@contextlib.contextmanager
def stalled():
    """Holds the current stream meanwhile, so whatever waits for it on the host hangs."""
    word = torch.zeros(1, dtype=torch.int32, pin_memory=True)
    stream, address = torch.cuda.current_stream().cuda_stream, word.data_ptr()
    wait = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2
    assert wait(ctypes.c_void_p(stream), ctypes.c_uint64(address), 1, 0) == 0
    yield
    word.fill_(1)
    torch.cuda.synchronize()


@pytest.mark.parametrize("nodes", [(0, 0), (0, 1), (0, 0, 1, 1)], ids=str)
def test_no_warm_call_waits_for_the_compute_before_it(job, gpu, nodes):
    def body(rank):
        device, size = gpu(rank), len(nodes)
        before, after = (rank - 1) % size, (rank + 1) % size
        for hold in contextlib.nullcontext, stalled:
            sums, own, received, share = (data(rank).to(device) for _ in range(4))
            whole, exchanged = (torch.zeros(size * LARGE, device=device) for _ in range(2))
            listed = [torch.zeros_like(own) for _ in range(size)]
            loss = torch.tensor([float(rank)]).to(device)
            with hold():
                first = dist.all_reduce(sums, async_op=True)
                second = dist.all_gather_into_tensor(whole, sums, async_op=True)
                first.wait()
                second.get_future().then(lambda future: future.value()).wait()
                dist.all_to_all_single(exchanged, whole)
                dist.reduce_scatter_tensor(share, exchanged)
                dist.all_gather(listed, share)
                dist.all_reduce(loss, dist.ReduceOp.MAX)
                for work in dist.irecv(received, before), dist.isend(own, after):
                    work.wait()
                assert hold is not stalled or not first.is_completed()
            assert_close(listed[after].cpu(), size * total(size))
            assert_close(received.cpu(), data(before))
            assert loss.item() == size - 1

    job(body, nodes=nodes)


def test_two_groups_do_not_deadlock_when_the_driver_waits_for_the_device(job, gpu):
    def body(rank):
        groups = [dist.new_group() for _ in range(2)]
        tensors = [torch.full((20_000,), float(rank), device=gpu(rank)) for _ in groups]
        rng = random.Random(rank)
        for _ in range(1000):
            works = []
            for tensor, group in zip(tensors, groups):
                works.append(dist.all_reduce(tensor, dist.ReduceOp.MAX, group, async_op=True))
                if rng.random() < 0.5:
                    wait_for_the_device_under_the_drivers_lock()
            for work in works:
                work.wait()
        assert all((tensor == 1).all() for tensor in tensors)

    job(body, nodes=(0, 0))


def wait_for_the_device_under_the_drivers_lock():
    """As the first launch of a kernel does, or freeing memory."""
    driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    assert driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(256)) == 0
    assert driver.cuMemFree_v2(address) == 0


def test_a_receive_that_is_never_matched_does_not_hold_the_exit(job, gpu):
    def body(rank):
        tensor, group = data(rank).to(gpu(rank)), dist.new_group()
        dist.all_reduce(tensor, group=group)
        dist.all_reduce(tensor)
        exchange = [dist.irecv(torch.empty_like(tensor), 1 - rank, group)]
        for work in *exchange, dist.isend(tensor, 1 - rank, group):
            work.wait()
        torch.cuda.synchronize()
        for tag in 0, 1:
            dist.irecv(torch.empty_like(tensor), 1 - rank, group, tag)
        dist.irecv(torch.empty_like(tensor), 1 - rank, tag=1)
        # This one is followed, so it must still arrive.
        if rank == 0:
            torch.cuda._sleep(BRIEFLY)
            dist.send(tensor.fill_(5), 1, tag=2)
        else:
            dist.recv(tensor, 0, tag=2)
        dist.destroy_process_group()
        torch.cuda.synchronize()
        assert (tensor == 5).all()

    job(body, nodes=(0, 0))


def test_a_call_that_ends_during_a_capture_stays_out_of_it(job, gpu, tmp_path):
    def body(rank):
        device = gpu(rank)
        source, graph = data(7).to(device), torch.cuda.CUDAGraph()
        copy = torch.zeros_like(source)
        dist.all_reduce(strided(copy))
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = strided(data(rank).to(device))
            if rank > 0:
                eventually((tmp_path / "capturing").exists)
                return dist.all_reduce(tensor)
            work = dist.all_reduce(tensor, async_op=True)
            graph.capture_begin()
            copy.copy_(source)
            (tmp_path / "capturing").touch()
            eventually(work.is_completed)
            graph.capture_end()
            assert_close(work.get_future().wait()[0].cpu(), total(4))
            graph.replay()
            assert_close(copy.cpu(), data(7))

    job(body)


@pytest.fixture
def lose_a_rank(job, gpu, tmp_path):
    """Kills the last of three ranks, once each has gone past a blocking call that it has not done."""

    def run(afterwards, code):
        def body(rank):
            tensor = data(rank).to(gpu(rank))
            dist.all_reduce(tensor.clone())
            torch.cuda.synchronize()
            if rank == 2:
                torch.cuda._sleep(FOR_MINUTES)
            dist.all_reduce(tensor)
            (tmp_path / str(rank)).touch()
            if rank == 2:
                eventually(lambda: (tmp_path / "0").exists() and (tmp_path / "1").exists())
                os.kill(os.getpid(), signal.SIGKILL)
            if rank == 0:
                return afterwards(tensor)
            # This rank aborts its kernel on the error, and that can let rank 0's end.
            with pytest.raises(dist.DistBackendError, match="rank 2 .* was lost"):
                dist.barrier()

        job(body, nodes=ONE_NODE, codes=[code, 0, KILLED])

    return run


@pytest.mark.parametrize(
    "afterwards",
    [lambda tensor: print("the sum is", tensor[1].item(), flush=True), lambda tensor: None],
    ids=["reads", "leaves"],
)
def test_a_lost_rank_ends_a_program_that_does_not_ask(lose_a_rank, afterwards, capfd):
    lose_a_rank(afterwards, code=1)
    printed = capfd.readouterr()
    assert "the sum is" not in printed.out
    assert "tierce: rank 2 (" in printed.err and "ending this process" in printed.err


def test_a_lost_rank_is_an_error_of_a_later_call_and_the_gpu_stays_usable(lose_a_rank):
    def afterwards(tensor):
        with pytest.raises(dist.DistBackendError, match="rank 2 .* was lost"):
            while True:
                dist.all_reduce(tensor)
                time.sleep(0.01)
        assert tensor.fill_(2).sum().item() == 2 * LARGE

    lose_a_rank(afterwards, code=0)
