"""Going on without some ranks, through `shrink_group` and `reconfigure`."""

import multiprocessing
import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

KILLED = -signal.SIGKILL
FORK = multiprocessing.get_context("fork")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def lost_ranks():
    with pytest.raises(dist.DistBackendError) as caught:
        dist.barrier()
    return caught.value.global_ranks


def gathered(own, group=None):
    shares = torch.zeros(dist.get_world_size(group), dtype=torch.int64)
    dist.all_gather_into_tensor(shares, torch.tensor([own]), group)
    return shares.tolist()


def start_on_a_store_of_rank_0(rank, **options):
    port = torch.zeros(1, dtype=torch.int64)
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        port[0] = store.port
    dist.broadcast(port, 0)
    if rank:
        store = dist.TCPStore("127.0.0.1", int(port))
    size = dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("tierce", store=store, rank=rank, world_size=size, **options)


def check_world(rank, members):
    """The default group must be that of `members`, which are the ranks as the test first had them."""
    size = len(members)
    assert (dist.get_rank(), dist.get_world_size()) == (members.index(rank), size)
    assert dist.get_process_group_ranks(dist.group.WORLD) == list(range(size))
    assert dist.get_backend() == "tierce"
    assert gathered(rank) == members

    model = DDP(torch.nn.Linear(1, 1, bias=False))
    model(torch.tensor([float(rank * size)])).sum().backward()
    assert model.module.weight.grad.item() == pytest.approx(sum(members))

    ends = dist.new_group([0, size - 1])
    if rank in (members[0], members[-1]):
        assert gathered(rank, ends) == [members[0], members[-1]]


def test_an_error_names_the_lost_rank_in_its_group_and_in_the_world(job):
    def body(rank):
        group = dist.new_group([1, 3])
        with pytest.raises(dist.DistBackendError) as caught:
            dist.send(torch.zeros(1), (rank + 1) % 4, tag=-1)
        assert (caught.value.ranks, caught.value.global_ranks) == ([], [])
        if rank == 3:
            dist.recv(torch.zeros(1), 1)
            die()
        if rank == 1:
            with pytest.raises(dist.DistBackendError) as caught:
                ready.wait()
                dist.send(torch.zeros(1), 3)
                dist.barrier(group)
            assert (caught.value.ranks, caught.value.global_ranks) == ([1], [3])
        else:
            ready.wait()
        assert lost_ranks() == [3]

    ready = FORK.Barrier(3)
    job(body, codes=[0, 0, 0, KILLED])


# Older versions have neither function, so there is nothing to test on them.
if hasattr(dist, "shrink_group"):

    @pytest.mark.parametrize("flags", [0, 1], ids=["default", "abort"])
    def test_survivors_shrink_twice_after_the_store_has_died(job, flags):
        def body(rank):
            start_on_a_store_of_rank_0(rank)
            dist.new_group([1, 2])
            for members in [1, 2, 3], [1, 3]:
                model = DDP(torch.nn.Linear(1, 1))
                with pytest.raises(RuntimeError, match="was lost"):
                    for step in range(1000):
                        loss = model(torch.ones(1)).sum()
                        if rank not in members and step == 3:
                            die()
                        loss.backward()
                assert dist.shrink_group(lost_ranks(), shrink_flags=flags) is dist.group.WORLD
                check_world(rank, members)

        job(body, codes=[KILLED, 0, KILLED, 0])

    def test_a_live_rank_can_be_excluded(on_each_device):
        def body(rank):
            if rank == 1:
                with pytest.raises(dist.DistBackendError, match="dropped its context"):
                    dist.recv(torch.zeros(1, device="cpu"), 0)
                return
            dist.shrink_group([1])
            assert gathered(rank) == [0, 2, 3]
            total = torch.tensor([rank], device="cpu")
            dist.all_reduce(total)
            assert total.item() == 5

        on_each_device(body)

    def test_a_subgroup_shrinks_in_its_own_numbers_and_leaves_the_world_alone(job):
        def body(rank):
            group = dist.new_group([1, 2, 3])
            if rank in (1, 2):
                group = dist.shrink_group([2], group)
                assert dist.get_process_group_ranks(group) == [1, 2]
                value = torch.tensor([rank])
                dist.broadcast(value, 2, group)
                assert value.item() == 2
            check_world(rank, [0, 1, 2, 3])

        job(body)

    def test_a_lost_rank_that_is_not_excluded_is_named(job):
        def body(rank):
            ready.wait()
            if rank in (0, 2):
                die()
            with pytest.raises(dist.DistBackendError, match="lost") as caught:
                dist.shrink_group([0])
            assert 2 in caught.value.ranks
            dist.shrink_group([0, 2])
            check_world(rank, [1, 3])

        ready = FORK.Barrier(4)
        job(body, codes=[KILLED, 0, KILLED, 0])

    def test_a_survivor_that_waits_in_a_subgroup_is_released(job):
        def body(rank):
            group = dist.new_group([1, 3])
            ready.wait()
            if rank == 0:
                die()
            if rank == 3:
                with pytest.raises(dist.DistBackendError, match="aborted by rank 0"):
                    dist.barrier(group)
            dist.shrink_group(lost_ranks())
            check_world(rank, [1, 2, 3])

        ready = FORK.Barrier(4)
        job(body, codes=[KILLED, 0, 0, 0])

    def test_a_minority_that_has_given_the_others_up_may_not_shrink(job):
        def body(rank):
            os.environ["TIERCE_PEER_TIMEOUT"] = "3"
            start_on_a_store_of_rank_0(rank)
            process = torch.tensor([os.getpid()])
            dist.broadcast(process, 0)
            ready.wait()
            if rank == 0:
                signal.pause()
            os.kill(int(process), signal.SIGSTOP)
            try:
                with pytest.raises(dist.DistBackendError, match=r"only ranks \[1\] are in reach"):
                    dist.shrink_group(lost_ranks())
            finally:
                os.kill(int(process), signal.SIGKILL)

        ready = FORK.Barrier(2)
        job(body, nodes=[0, 1], codes=[KILLED, 0])


if hasattr(dist, "_reconfigure"):

    def test_reconfigure_drops_the_host_of_the_store_and_admits_a_newcomer(job):
        def body(rank):
            start_on_a_store_of_rank_0(rank, enable_reconfigure=True)
            assert dist._supports_reconfigure()
            with pytest.raises(dist.DistBackendError, match="until it is reconfigured"):
                dist.barrier()
            boxes[rank].value = dist._get_reconfigure_handle().encode()
            ready.wait()
            handles = [box.value.decode() for box in boxes]
            if rank < 3:
                dist._reconfigure(1, set(handles[:3])).wait()
                check_world(rank, [0, 1, 2])
                first.wait()
                if rank == 0:
                    die()
                assert lost_ranks() == [0]
            dist._reconfigure(2, [handles[2], handles[3], handles[1]]).wait()
            check_world(rank, [2, 3, 1])

        boxes = [FORK.Array("c", 200) for _ in range(4)]
        ready = FORK.Barrier(4)
        first = FORK.Barrier(3)
        job(body, codes=[KILLED, 0, 0, 0])

    def test_reconfigure_refuses_bad_options_and_keeps_the_group(job):
        def refused(pattern):
            return pytest.raises(dist.DistBackendError, match=pattern)

        def body(rank):
            assert not dist._supports_reconfigure()
            with refused("enable_reconfigure=True"):
                dist._get_reconfigure_handle()
            start_on_a_store_of_rank_0(rank, enable_reconfigure=True)
            own = dist._get_reconfigure_handle()
            other = own.replace("tierce:0", "tierce:1")
            dist._reconfigure(1, [own]).wait()
            for uuid, handles, pattern in [
                (1, [own], "uuid 1 again"),
                (2, [own, own], "a handle twice"),
                (2, [other], "lacks this rank's handle"),
                (2, [own, "gloo"], "no handle of tierce's"),
            ]:
                with refused(pattern):
                    dist._reconfigure(uuid, handles)
            assert gathered(7) == [7]

            with refused("missing rank 1") as caught:
                dist._reconfigure(2, [own, other], timeout=timedelta(seconds=0.5))
            assert caught.value.ranks == [1]
            dist._reconfigure(3, [own]).wait()
            assert gathered(8) == [8]

        job(body, nodes=[0])
