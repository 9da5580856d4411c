"""The ways to make a process group, and the methods that programs call on one directly."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from conftest import VERSION, needs_pytorch
from test_calls import RANKS, data, total
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close


def test_a_group_knows_its_name_and_place(job):
    def body(rank):
        group = dist.new_group([1, 2, 3], group_desc="the rest")
        if rank:
            assert (group.rank(), group.size(), dist.get_backend(group)) == (rank - 1, 3, "tierce")
            assert group.group_desc == "the rest"
            assert dist.distributed_c10d._resolve_process_group(group.group_name) is group
            assert {device.type for device in group._device_types} == {"cpu", "cuda"}

    job(body)


def test_a_groups_methods_take_their_short_forms(on_each_device):
    def body(rank):
        group, every = dist.group.WORLD, torch.stack([data(r, 5) for r in RANKS])

        def after(call):
            tensor = data(rank, 5)
            call(tensor).wait()
            return tensor

        options = dist.AllreduceOptions()
        options.reduceOp = ReduceOp.MIN
        assert_close(after(group.allreduce), total(5))
        assert_close(after(lambda own: group.allreduce([own])), total(5))
        assert_close(after(lambda own: group.allreduce([own], opts=options)), every.amin(0))
        assert_close(after(lambda own: group.allreduce([own], ReduceOp.MAX)), every.amax(0))
        assert_close(after(lambda own: group.allreduce(tensor=own, op=ReduceOp.AVG)), total(5) / 4)
        assert_close(after(lambda own: group.broadcast(own, 2)), every[2])
        reduced = after(lambda own: group.reduce(own, 1, ReduceOp.MAX))
        assert_close(reduced, every.amax(0) if rank == 1 else every[rank])
        shares = list(every.flip(0)) if rank == 3 else []
        assert_close(after(lambda own: group.scatter(own, shares, root=3)), every[3 - rank])
        shares = list(data(rank, 4, 5))
        assert_close(after(lambda own: group.reduce_scatter(own, shares)), total(4, 5)[rank])

        whole = torch.zeros(4, 5)
        group.gather(list(whole) if rank == 1 else [], every[rank], 1).wait()
        assert_close(whole, every * (rank == 1))
        group.allgather(list(whole), every[rank]).wait()
        assert_close(whole, every)
        group.alltoall_base(whole, data(rank, 4, 5), [], []).wait()
        assert_close(whole, torch.stack([data(r, 4, 5)[rank] for r in RANKS]))
        group.barrier().wait()
        with pytest.raises(TypeError):
            group.allreduce(whole, operation=ReduceOp.MAX)

    on_each_device(body)


def test_functional_collectives(on_each_device):
    def body(rank):
        group, own = dist.group.WORLD, data(rank, 4, 3)
        every = [data(r, 4, 3) for r in RANKS]
        operators, name = torch.ops._c10d_functional, group.group_name
        share = total(4, 3)[rank : rank + 1]
        pairs = [
            (operators.all_reduce(own, "avg", name), total(4, 3) / 4),
            (operators.all_reduce_coalesced([own, 2 * own], "sum", name)[1], 2 * total(4, 3)),
            (operators.broadcast(own, 2, name), every[2]),
            (operators.all_gather_into_tensor(own, 4, name), torch.cat(every)),
            (
                operators.all_gather_into_tensor_out(own, 4, name, out=torch.zeros(16, 3)),
                torch.cat(every),
            ),
            (operators.reduce_scatter_tensor(own, "sum", 4, name), share),
            (
                operators.all_to_all_single(own, [1] * 4, [1] * 4, name),
                torch.stack([each[rank] for each in every]),
            ),
            (
                torch.ops._dtensor.shard_dim_alltoall(own, 1, 0, name),
                torch.cat(every, 1)[rank : rank + 1],
            ),
        ]
        for found, expected in pairs:
            assert_close(operators.wait_tensor(found), expected)

    on_each_device(body)


def test_collectives_are_compiled_into_one_graph(job):
    def body(rank):
        group = dist.new_group()

        @torch.compile(backend="eager", fullgraph=True)
        def mean(own):
            return functional.all_reduce(own, "sum", group) / group.size() + group.rank()

        assert_close(mean(data(rank, 3)), (data(0, 3) + data(1, 3)) / 2 + rank)

    job(body, nodes=(0, 1))


def test_a_group_may_give_only_one_kind_of_device_to_tierce(job):
    def body(rank):
        group = dist.new_group(backend="cpu:tierce")
        dist.all_reduce(tensor := data(rank, 3), group=group)
        assert_close(tensor, total(3))

        with needs_pytorch(2, 14):
            group = dist.new_group(backend="cpu:tierce,cuda:gloo")
        if VERSION < (2, 14):
            return
        assert isinstance(group._get_backend(torch.device("cuda")), dist.ProcessGroupGloo)
        dist.all_reduce(tensor := data(rank, 3), group=group)
        assert_close(tensor, total(3))

        sent = dist.isend(data(rank, 3), rank ^ 1, group)
        with needs_pytorch(2, 16):
            assert dist.recv(tensor, group=group) == rank ^ 1
        if VERSION < (2, 16):
            dist.irecv(tensor, group=group).wait()
        sent.wait()
        assert_close(tensor, data(rank ^ 1, 3))

        dist.set_debug_level(dist.DebugLevel.DETAIL)
        with needs_pytorch(2, 16):
            dist.barrier(dist.new_group(backend="cpu:tierce,cuda:gloo"))

    job(body)


def test_a_monitored_barrier_still_reaches_gloo(job):
    def body(rank):
        gloo = dist.new_group(backend="gloo")
        if rank == 0:
            with pytest.raises(RuntimeError, match="Rank 1 failed to pass monitoredBarrier in"):
                dist.monitored_barrier(gloo, timedelta(milliseconds=50))
        dist.monitored_barrier()

    job(body, nodes=(0, 0))


def test_a_world_with_a_cuda_device_id_makes_a_mesh(job, gpu, tmp_path):
    def body(rank):
        device, store = gpu(rank), dist.FileStore(str(tmp_path / "bound"), 4)
        dist.destroy_process_group()
        dist.init_process_group("tierce", store=store, rank=rank, world_size=4, device_id=device)
        row = init_device_mesh("cuda", (2, 2)).get_group(1)
        dist.all_reduce(tensor := data(rank, 3).to(device), group=row)
        dist.barrier()
        assert_close(tensor.cpu(), data(rank, 3) + data(rank ^ 1, 3))

    job(body)


def test_groups_add_no_thread_or_descriptor(job):
    def held():
        return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]

    def used_group(rank):
        group = dist.new_group()
        dist.all_reduce(tensor := data(rank, 3), group=group, async_op=True).wait()
        assert_close(tensor, total(3))

    def body(rank):
        used_group(rank)
        before = held()
        for _ in range(100):
            used_group(rank)
        assert all(now <= then for now, then in zip(held(), before, strict=True))
        dist.barrier()

    job(body)


def test_a_group_can_be_split(job):
    def body(rank):
        if VERSION < (2, 16):
            # These versions split only a world that is bound to a GPU.
            if VERSION < (2, 9) or not torch.cuda.is_available():
                return old_body(rank)
            dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
        trio = dist.split_group(split_ranks=[[1, 2, 3]], group_desc="three")
        if rank == 0:
            assert trio is None or trio == dist.GroupMember.NON_GROUP_MEMBER
            return
        assert (dist.get_process_group_ranks(trio), trio.group_desc) == ([1, 2, 3], "three")
        dist.all_reduce(tensor := data(rank, 3), group=trio)
        assert_close(tensor, total(3) - data(0, 3))
        part = dist.split_group(trio, [[0, 2], [1]])
        dist.all_reduce(tensor := data(rank, 3), group=part)
        assert_close(tensor, data(2, 3) if rank == 2 else data(1, 3) + data(3, 3))

    def old_body(rank):
        with pytest.raises(RuntimeError, match="not safe to split|does not support splitting"):
            dist.split_group(split_ranks=[[1, 2, 3]])

    job(body)


def test_a_rank_can_send_to_itself(on_each_device):
    def body(rank):
        group, copy = dist.group.WORLD, torch.zeros(5)
        for work in [group.send([data(rank, 5)], rank, 0), group.recv([copy], rank, 0)]:
            work.wait()
        assert_close(copy, data(rank, 5))

    on_each_device(body)
