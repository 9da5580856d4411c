"""Lost ranks, disagreements, timeouts and bad arguments."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from conftest import VERSION
from torch.nn.parallel import DistributedDataParallel as DDP

SHORT = timedelta(seconds=0.5)
KILLED = -signal.SIGKILL


def raises(pattern):
    return pytest.raises(dist.DistBackendError, match=pattern)


@pytest.mark.parametrize("way", ["blocking", "waited", "future", "recv"])
def test_a_killed_rank_is_named(job, way):
    def body(rank):
        if rank == 2:
            dist.recv(torch.zeros(1), 0)
            os.kill(os.getpid(), signal.SIGKILL)
        kind = RuntimeError if way == "future" and VERSION < (2, 16) else dist.DistBackendError
        with pytest.raises(kind, match=r"rank 2 \(127.0.0.2:\d+\) was lost during"):
            if rank == 0:
                dist.send(torch.zeros(1), 2)
            if way == "recv":
                dist.recv(torch.zeros(1), 2)
            work = dist.all_reduce(torch.zeros(1), async_op=way != "blocking")
            (work.get_future() if way == "future" else work).wait()

    job(body, codes=[0, 0, KILLED, 0])


def test_ddp_names_a_killed_rank(job):
    def body(rank):
        model = DDP(torch.nn.Linear(2, 2))
        with pytest.raises(RuntimeError, match=r"rank 3 \(.*\) was lost during"):
            for step in range(1000):
                loss = model(torch.ones(2)).sum()
                if (rank, step) == (3, 3):
                    os.kill(os.getpid(), signal.SIGKILL)
                loss.backward()

    job(body, codes=[0, 0, 0, KILLED])


def test_a_mismatch_shows_both_sides_and_the_groups_ranks(job):
    def body(rank):
        group = dist.new_group([1, 2, 3])
        if rank:
            with raises(r"rank 1 \(.*\) passed 3 × f32.* passed 2 × f32.*the world's 1, 2, 3\]"):
                dist.all_reduce(torch.zeros(3 if rank == 2 else 2), group=group)
        dist.barrier()

    job(body)


def test_sparse_tensors_of_different_shapes_are_a_mismatch(job):
    def body(rank):
        with raises("passed a sparse tensor of another shape"):
            dist.all_reduce(torch.ones(3 + (rank == 1)).to_sparse())

    job(body)


@pytest.mark.parametrize("whose", ["group", "call", "monitored"])
def test_a_timeout_names_the_missing_rank(job, whose):
    def body(rank):
        side = dist.new_group()
        start = "Rank 1 failed to pass monitoredBarrier: " if whose == "monitored" else "barrier"
        dist.barrier()
        if rank == 0:
            with raises(rf"^{start}.* timed out after 500ms .* timeout .*rank 1 \(.*\) never"):
                if whose == "group":
                    dist.group.WORLD.set_timeout(SHORT)
                    dist.barrier()
                elif whose == "call":
                    options = dist.BarrierOptions()
                    options.timeout = SHORT
                    dist.group.WORLD.barrier(options).wait()
                else:
                    dist.monitored_barrier(timeout=SHORT)
        # A rank that left would be lost, rather than late.
        dist.barrier(side)

    job(body, nodes=(0, 1))


def test_a_wait_that_times_out_leaves_the_call_running(job):
    def body(rank):
        tensor = torch.ones(1)
        if rank == 0:
            work = dist.all_reduce(tensor, async_op=True)
            with raises("all_reduce has not ended within the timeout of"):
                work.wait(timedelta(milliseconds=50))
            assert not work.is_completed()
            dist.send(torch.zeros(1), 1)
            assert work.wait() and work.result()[0].item() == 2
        else:
            dist.recv(torch.zeros(1), 0)
            dist.all_reduce(tensor)

    job(body, nodes=(0, 0))


def test_a_receive_is_timed_only_while_it_is_waited_for(job):
    def body(rank):
        side = dist.new_group()
        if rank == 0:
            dist.group.WORLD.set_timeout(SHORT)
            early = dist.irecv(torch.zeros(1), 1)
            time.sleep(1.5)
            dist.barrier(side)
            early.wait(timedelta(minutes=2))
            with raises("recv timed out after 500ms .* never matched by rank 1"):
                dist.recv(torch.zeros(1), 1)
        else:
            dist.barrier(side)
            dist.send(torch.zeros(1), 0)
        dist.barrier(side)

    job(body, nodes=(0, 1))


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGINT])
def test_a_handler_that_makes_a_call_runs_after_the_waiting_one_or_is_refused(job, number):
    def body(rank):
        side = dist.new_group()
        if rank == 1:
            dist.recv(torch.zeros(1), 0, side)
            if number == signal.SIGUSR1:
                dist.barrier()
                dist.all_reduce(torch.ones(1))
            return
        total, go = torch.ones(1), threading.Timer(2, dist.send, [torch.zeros(1), 1, side])
        signal.signal(number, lambda *_: dist.all_reduce(total))
        threading.Timer(1, os.kill, [os.getpid(), number]).start()
        if number == signal.SIGINT:
            with raises("a handler of Ctrl-C cannot make a call"):
                dist.barrier()
            dist.send(torch.zeros(1), 1, side)
        else:
            go.start()
            dist.barrier()
            go.join()
            assert total.item() == 2

    job(body, nodes=(0, 0))


def test_a_wait_lets_other_threads_run(job):
    def body(rank):
        if rank == 0:
            threading.Timer(0.3, dist.send, [torch.zeros(1), 1]).start()
        else:
            dist.recv(torch.zeros(1), 0)
        dist.all_reduce(tensor := torch.ones(1))
        assert tensor.item() == 2

    job(body, nodes=(0, 0))


def freed():
    tensor = torch.zeros(8)[4:]
    tensor.untyped_storage().resize_(0)
    return tensor


def test_bad_arguments_are_named_and_the_group_goes_on(job):
    def body(rank):
        one, two = torch.zeros(1), torch.zeros(2)
        for pattern, call in {
            "all_reduce has Avg on i64": lambda: dist.all_reduce(one.long(), dist.ReduceOp.AVG),
            "all_reduce has BitOr on f32": lambda: dist.all_reduce(one, dist.ReduceOp.BOR),
            "SUM on torch.float8_e5m2": lambda: dist.all_reduce(one.to(torch.float8_e5m2)),
            "MAX on a sparse": lambda: dist.all_reduce(one.to_sparse(), dist.ReduceOp.MAX),
            "storage has been freed": lambda: dist.all_reduce(freed()),
            "an expanded tensor": lambda: dist.all_reduce(one.expand(3)),
            "a list of 2 tensors": lambda: dist.group.WORLD.allreduce([one, one]),
            "3 tensors: expected one for each": lambda: dist.all_gather([one] * 3, one),
            "an output of 2 elements: expected 4": lambda: dist.all_gather_into_tensor(two, one),
            "an input of torch.int32": lambda: dist.all_gather_into_tensor(two, one.int()),
            "broadcast has root 9": lambda: dist.broadcast(one, group_src=9),
            "an input of 2 rows": lambda: dist.all_to_all_single(two, two),
            r"splits \[3, -1, 0, 0\]": lambda: dist.all_to_all_single(two, two, [], [3, -1, 0, 0]),
            "send has tag -1": lambda: dist.send(one, rank ^ 1, tag=-1),
            "recv has peer 7": lambda: dist.recv(one, group_src=7),
        }.items():
            with raises(pattern):
                call()
        dist.all_reduce(tensor := torch.tensor([rank]))
        assert tensor.item() == 6

    job(body)


def test_a_call_that_one_rank_refuses_is_a_mismatch_on_the_others(job):
    def body(rank):
        if rank == 1:
            with raises("storage has been freed"):
                dist.all_reduce(freed())
        with raises(r"rank 1 \(.*refused there"):
            dist.all_reduce(torch.zeros(4))

    job(body)


def test_a_refused_call_is_reported_as_the_call_that_it_was(job):
    def body(rank):
        if rank == 1:
            with raises("broadcast has root 9"):
                dist.broadcast(torch.zeros(4), group_src=9)
        with raises(r"rank 1 \(.*\) called broadcast #\d+ \(refused there"):
            dist.broadcast(torch.zeros(4), 0)

    job(body)


def test_a_forked_child_is_refused_and_harms_nothing(job):
    def body(rank):
        if rank == 0:
            work = dist.irecv(torch.zeros(1), 1)
            if not (child := os.fork()):
                for call in work.wait, dist.barrier:
                    with raises("forked"):
                        call()
                dist.destroy_process_group()
                os._exit(7)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        dist.barrier()
        work.wait() if rank == 0 else dist.send(torch.zeros(1), 0)

    job(body, nodes=(0, 0))
