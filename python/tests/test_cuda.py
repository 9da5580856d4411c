"""What only CUDA tensors have: streams, graphs, the allocator, and failures behind a stream."""

import os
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


def test_a_call_in_a_capture_is_refused_and_harms_nothing(job, gpu):
    def body(rank):
        tensor = data(rank).to(gpu(rank))
        copy, graph = torch.zeros_like(tensor), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            copy.copy_(tensor)
            for call in (
                lambda: dist.all_reduce(tensor),
                lambda: dist.all_gather([tensor, copy], tensor, async_op=True),
                lambda: dist.isend(tensor, 1 - rank),
            ):
                with pytest.raises(dist.DistBackendError, match="is capturing a CUDA graph"):
                    call()
        dist.all_reduce(tensor)
        graph.replay()
        assert_close(copy.cpu(), total(2))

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
            future = dist.all_reduce(tensor, async_op=True).get_future()
            graph.capture_begin()
            copy.copy_(source)
            (tmp_path / "capturing").touch()
            eventually(future.done)
            graph.capture_end()
            assert_close(future.wait()[0].cpu(), total(4))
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


def test_a_lost_rank_is_an_error_of_the_next_call_and_the_gpu_stays_usable(lose_a_rank):
    def afterwards(tensor):
        with pytest.raises(dist.DistBackendError, match="rank 2 .* was lost"):
            dist.all_reduce(tensor)
        assert tensor.fill_(2).sum().item() == 2 * LARGE

    lose_a_rank(afterwards, code=0)
