"""The results of each call, on four ranks. The data depend on both rank and position."""

import contextlib
import ctypes
import gc
import itertools
import math
import sys
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from conftest import VERSION
from torch.distributed import ReduceOp
from torch.testing import assert_close

RANKS = range(4)
LARGE = 100_003


def data(rank, *shape, dtype=torch.float32):
    return ((torch.arange(math.prod(shape)) * 3 + rank * rank) % 11).reshape(shape).to(dtype)


def total(*shape, dtype=torch.float32):
    return sum(data(rank, *shape, dtype=dtype) for rank in RANKS)


def strided(tensor):
    """The same values, in every other element of memory that is otherwise -1."""
    return torch.stack([tensor, torch.full_like(tensor, -1)], -1)[..., 0]


def blocking(function, *arguments):
    function(*arguments)


def waited(function, *arguments):
    function(*arguments, async_op=True).wait()


def through_future(function, *arguments):
    function(*arguments, async_op=True).get_future().wait()


CALLS = blocking, waited, through_future
LAYOUTS = torch.clone, strided


def for_each(*choices):
    """Makes a body run once for each combination of its further arguments, all in one job."""

    def decorate(body):
        def run(rank):
            for chosen in itertools.product(*choices):
                # The output of a failed test then says how far each rank got.
                print(f"rank {rank}:", *(each.__name__ for each in chosen))
                body(rank, *chosen)

        return run

    return decorate


def test_each_type_is_reduced_with_each_of_its_operations(on_each_device):
    folds = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}
    bits = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    integers = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool]

    def body(rank):
        for dtype in floats + integers:
            for name, fold in (folds if dtype in floats else folds | bits).items():
                a, b, c, d = every = [(data(r, 9) % 4).to(dtype) for r in RANKS]
                expected = fold(fold(a, b), fold(c, d))
                dist.all_reduce(every[rank], getattr(ReduceOp, name))
                assert torch.equal(every[rank], expected), (dtype, name)
        tensor = data(rank, LARGE) * (1 + 2j)
        dist.all_reduce(tensor, ReduceOp.AVG)
        assert_close(tensor, total(LARGE) / 4 * (1 + 2j))

    on_each_device(body)


def test_in_place_calls_leave_the_gaps_of_a_tensor_alone(on_each_device):
    @for_each(CALLS, LAYOUTS)
    def body(rank, call, lay):
        for shape in (), (0, 3), (5, 3), (LARGE,):
            tensor = lay(data(rank, *shape))
            call(dist.all_reduce, tensor)
            assert_close(tensor, total(*shape))
            assert tensor._base is None or (tensor._base[..., 1] == -1).all()

            tensor = lay(data(rank, *shape))
            call(dist.reduce, tensor, 2)
            assert_close(tensor, total(*shape) if rank == 2 else data(rank, *shape))
            call(dist.broadcast, tensor, 3)
            assert_close(tensor, data(3, *shape))

    on_each_device(body)


def test_shares_are_gathered_and_scattered(on_each_device):
    @for_each(CALLS, LAYOUTS)
    def body(rank, call, lay):
        for length in 0, 5, LARGE:
            every, own = [data(r, length) for r in RANKS], lay(data(rank, length))
            shares, whole = [lay(torch.zeros(length)) for _ in RANKS], lay(torch.zeros(4 * length))
            call(dist.gather, own, shares if rank == 1 else None, 1)
            assert_close(shares, every if rank == 1 else [0 * share for share in every])
            call(dist.all_gather, shares, own)
            call(dist.all_gather_into_tensor, whole, own)
            assert_close([shares, whole], [every, torch.cat(every)])
            call(dist.scatter, own, shares[::-1] if rank == 2 else None, 2)
            assert_close(own, every[3 - rank])
        uneven = [lay(torch.zeros(r, 2)) for r in RANKS]
        call(dist.all_gather, uneven, data(rank, rank, 2))
        assert_close(uneven, [data(r, r, 2) for r in RANKS])

    on_each_device(body)


def test_reduce_scatter_gives_each_rank_its_share(on_each_device):
    @for_each(CALLS, LAYOUTS)
    def body(rank, call, lay):
        for length in 0, 5, LARGE:
            whole, own = lay(data(rank, 4, length)), lay(torch.zeros(length))
            call(dist.reduce_scatter_tensor, own, whole, ReduceOp.AVG)
            assert_close(own, total(4, length)[rank] / 4)
            call(dist.reduce_scatter, own, list(whole))
            assert_close([own, whole], [total(4, length)[rank], data(rank, 4, length)])
        own = lay(torch.zeros(rank))
        call(dist.reduce_scatter, own, [data(rank, r) for r in RANKS])
        assert_close(own, total(rank))

    on_each_device(body)


def test_all_to_all_takes_equal_and_unequal_splits(on_each_device):
    @for_each(CALLS, LAYOUTS)
    def body(rank, call, lay):
        received = lay(torch.zeros(4, LARGE))
        listed = [[1] * 4] * 2 if rank == 1 else []
        call(dist.all_to_all_single, received, lay(data(rank, 4, LARGE)), *listed)
        assert_close(received, torch.stack([data(r, 4, LARGE)[rank] for r in RANKS]))

        def part(sender, receiver):
            return data(4 * sender + receiver, sender * receiver, 3) * 1j

        sent, expected = [part(rank, r) for r in RANKS], [part(r, rank) for r in RANKS]
        parts, rows = [lay(0 * each) for each in expected], [rank * r for r in RANKS]
        received = lay(torch.cat(parts))
        call(dist.all_to_all, parts, sent)
        call(dist.all_to_all_single, received, torch.cat(sent), rows, rows)
        assert_close([parts, received], [expected, torch.cat(expected)])

    on_each_device(body)


def test_an_input_may_lie_in_its_output(on_each_device):
    def body(rank):
        for shift in 0, 1:
            whole = data(rank, 4, LARGE)
            dist.all_gather_into_tensor(whole, whole[rank - shift])
            assert_close(whole, torch.stack([data(r, 4, LARGE)[r - shift] for r in RANKS]))
        whole = data(rank, 4, LARGE)
        dist.reduce_scatter_tensor(whole[rank], whole)
        assert_close(whole[rank], total(4, LARGE)[rank])
        whole = data(rank, 4, LARGE)
        dist.all_to_all_single(whole, whole)
        assert_close(whole, torch.stack([data(r, 4, LARGE)[rank] for r in RANKS]))

    on_each_device(body)


def test_a_premultiplied_sum_changes_only_outputs(on_each_device):
    @for_each(CALLS)
    def body(rank, call):
        for factor in 0.5, torch.tensor([0.5]):
            op, whole, own = dist._make_nccl_premul_sum(factor), data(rank, 4, 3), torch.zeros(3)
            call(dist.reduce_scatter_tensor, own, whole, op)
            call(dist.reduce, whole, 0, op)
            assert_close(own, total(4, 3)[rank] / 2)
            assert_close(whole, data(rank, 4, 3) if rank else total(4, 3) / 2)
            call(dist.all_reduce, tensor := data(rank, 3), op)
            assert_close(tensor, total(3) / 2)

    on_each_device(body)


def test_sparse_tensors_are_summed(on_each_device):
    def dense(rank):
        return data(rank, 6, 2) * (torch.arange(6) < 2 * rank)[:, None]

    @for_each(CALLS)
    def body(rank, call):
        call(dist.all_reduce, tensor := dense(rank).to_sparse(1))
        assert_close(tensor.to_dense(), sum(map(dense, RANKS)))

    on_each_device(body)


def test_unusual_tensors_keep_their_values(job):
    @for_each(CALLS)
    def body(rank, call):
        with torch.inference_mode():
            inference = strided(data(rank, 3))
        unaligned = torch.frombuffer(bytearray(13), dtype=torch.float32, offset=1)
        parameter = torch.nn.Parameter(strided(data(rank, 3)))
        for tensor in inference, unaligned.copy_(data(rank, 3)), parameter:
            call(dist.all_reduce, tensor)
            assert tensor.tolist() == total(3).tolist()
        for dtype in torch.float8_e4m3fn, torch.uint16:
            call(
                dist.all_gather_into_tensor,
                whole := torch.zeros(12).to(dtype),
                data(rank, 3).to(dtype),
            )
            assert_close(whole.float(), torch.cat([data(r, 3) for r in RANKS]))

    job(body)


def test_messages_match_by_tag_and_hold_up_nothing(on_each_device):
    @for_each(LAYOUTS)
    def body(rank, lay):
        after, before = (rank + 1) % 4, (rank - 1) % 4
        sends = [dist.isend(lay(data(rank + tag, LARGE)), after, tag=tag) for tag in (1, 2)]
        dist.barrier()
        for tag in 2, 1:
            tensor = lay(torch.zeros(LARGE))
            assert dist.recv(tensor, None if tag == 1 else before, tag=tag) == before
            assert_close(tensor, data(before + tag, LARGE))
        assert all(send.wait() for send in sends)
        if tensor.is_cuda:
            torch.cuda.synchronize()
        assert all(send.is_completed() for send in sends)

    on_each_device(body)


def test_objects_travel_in_subgroups_and_in_later_worlds(job, tmp_path):
    def body(rank):
        store = dist.FileStore(str(tmp_path / "again"), 4)
        for world in range(3):
            group, members = dist.new_group([1, 2, 3]), [None] * 3
            if rank:
                dist.all_gather_object(members, {world: "x" * rank}, group)
                assert members == [{world: "x" * r} for r in (1, 2, 3)]
            dist.destroy_process_group()
            dist.init_process_group("tierce", store=store, rank=rank, world_size=4)

    job(body)


def test_pytorchs_own_checks_can_wrap_a_group(job):
    def body(rank):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        is_old = VERSION < (2, 16)
        with pytest.warns(match="needs PyTorch 2.16") if is_old else contextlib.nullcontext():
            group = dist.new_group()
        dist.all_reduce(tensor := data(rank, 3), group=group)
        assert_close(tensor, total(3))

    job(body)


def test_a_dropped_work_keeps_its_tensor_until_the_end_and_no_longer(job):
    def body(rank):
        if rank == 0:
            dropped, copied = data(0, LARGE), strided(data(0, 3))
            storage = weakref.ref(dropped.untyped_storage())
            dist.all_reduce(dropped, async_op=True)
            dist.all_reduce(copied, async_op=True)
            del dropped
            gc.collect()
            assert storage() is not None
            dist.send(torch.zeros(1), 1)
            while storage() is not None or not torch.equal(copied, data(0, 3) + data(1, 3)):
                # Any call lets go of what the library's threads have dropped.
                dist.group.WORLD.set_timeout(dist.default_pg_timeout)
                time.sleep(0.01)
        else:
            dist.recv(torch.zeros(1), 0)
            dist.all_reduce(tensor := data(1, LARGE))
            dist.all_reduce(data(1, 3))
            assert_close(tensor, data(0, LARGE) + data(1, LARGE))

    job(body, nodes=(0, 0))


def test_a_barrier_completes_the_calls_before_it(job):
    def body(rank):
        sys.setswitchinterval(1)
        for step in range(100):
            shares = [torch.zeros(3) for _ in RANKS]
            dist.all_gather(shares, data(rank + step, 3), async_op=True)
            dist.barrier(async_op=True).wait() if step % 2 else dist.barrier()
            assert shares[0].tolist() == data(step, 3).tolist()

    job(body)


def test_callbacks_may_wait_for_further_calls(job):
    def body(rank):
        def again(future, times):
            if not times:
                return future.value()
            inner = dist.all_reduce(future.value()[0], async_op=True).get_future()
            return inner.then(lambda done: again(done, times - 1)).wait()

        future = dist.all_reduce(data(rank, LARGE), async_op=True).get_future()
        assert_close(future.then(lambda done: again(done, 8)).wait(), [total(LARGE) * 4**8])

    job(body)


def test_a_contiguous_tensor_is_not_copied_and_shows_in_the_profiler(job):
    def body(rank):
        whole, other, own = data(rank, 4, 5), torch.zeros(4, 5), torch.zeros(5)
        with torch.autograd.profiler.profile() as profile:
            dist.all_reduce(whole)
            dist.broadcast(whole, 1, async_op=True).wait()
            dist.reduce_scatter_tensor(own, whole)
            dist.all_gather_into_tensor(whole, own)
            dist.all_to_all_single(other, whole)
        names = {event.name for event in profile.function_events}
        assert "tierce:all_reduce" in names
        assert not names & {"aten::copy_", "aten::clone", "aten::cat"}

    job(body)


class MallInfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_int * 7), ("in_use", ctypes.c_int), ("after", ctypes.c_int * 2))


def test_memory_stays_flat(job):
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = MallInfo

    def body(rank):
        tensor, gapped = torch.zeros(64), strided(torch.zeros(64))

        def in_use_after(rounds):
            for _ in range(rounds):
                dist.all_reduce(torch.zeros(64))
                dist.all_reduce(gapped, async_op=True).wait()
                dist.all_reduce(torch.zeros(64), async_op=True)
                dist.all_reduce(tensor, async_op=True).get_future().wait()
                (dist.recv if rank else dist.send)(tensor, 1 - rank)
            return sys.getallocatedblocks(), mallinfo().in_use

        gc.disable()
        rounds = 250
        samples = torch.tensor([in_use_after(rounds) for _ in range(6)])
        # A leak grows in every interval, by at least one object or 32 bytes a round. A new thread
        # or a cache grows in only a few.
        objects, allocated = samples.diff(dim=0).amin(0).tolist()
        assert objects < rounds / 2
        assert allocated < 16 * rounds

    job(body, nodes=(0, 0))


def test_a_blocking_call_runs_on_the_callers_thread(job):
    def body(rank):
        from tierce._work import Work

        # Only a call that is handed to the library's thread has a `Work`.
        Work.__init__ = None
        dist.all_reduce(tensor := data(rank, 3))
        dist.all_gather(shares := [torch.zeros(3) for _ in RANKS], data(rank, 3))
        dist.barrier()
        assert_close([tensor, shares], [total(3), [data(r, 3) for r in RANKS]])

    job(body)
