"""Every call gives the right values, on every kind of array."""

import array
import ctypes
import gc
import mmap
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import pytest
import tierce
from numpy.testing import assert_array_equal

RANKS = 3


def values(rank, count, dtype=np.float32):
    return ((np.arange(count) * 7 + rank * rank * 5 + rank) % 31).astype(dtype)


def total(count, dtype=np.float32):
    return sum(values(rank, count) for rank in range(RANKS)).astype(dtype)


class OnlyDLPack:
    def __init__(self, inner):
        self.__dlpack__ = inner.__dlpack__
        self.__dlpack_device__ = inner.__dlpack_device__


class OldDLPack(OnlyDLPack):
    def __init__(self, inner):
        super().__init__(inner)
        self.__dlpack__ = lambda stream=None: inner.__dlpack__()


@pytest.mark.parametrize("is_started", [False, True])
@pytest.mark.parametrize("count", [0, 2, 50_001])
def test_every_collective(job, is_started, count):
    def body(ctx):
        def call(name, *arguments, **named):
            if is_started:
                return getattr(ctx, f"start_{name}")(*arguments, **named).wait()
            return getattr(ctx, name)(*arguments, **named)

        def blank(*shape):
            return np.full(shape, -1, np.float32)

        rank = ctx.rank
        own = values(rank, count)
        shares = values(rank, RANKS * count).reshape(RANKS, count)
        own.flags.writeable = shares.flags.writeable = False
        gathered = np.stack([values(each, count) for each in range(RANKS)])
        assert (ctx.world_size, ctx.node_count, ctx.local_rank) == (3, 2, [0, 1, 0][rank])
        assert call("barrier") is None

        call("all_reduce", data := own.copy())
        assert_array_equal(data, total(count))
        call("all_reduce_into", own, data := blank(count), op="max")
        assert_array_equal(data, gathered.max(axis=0))
        call("average", pair := [own * RANKS, shares * RANKS])
        assert_array_equal(pair[0], total(count))
        assert_array_equal(pair[1].ravel(), total(RANKS * count))
        call("broadcast", data := own if rank == 1 else blank(count), root=1)
        assert_array_equal(data, values(1, count))
        call("reduce", data := own.copy() if rank == 2 else own, "sum", 2)
        assert_array_equal(data, total(count) if rank == 2 else values(rank, count))

        call("all_gather", own, data := blank(RANKS, count))
        assert_array_equal(data, gathered)
        data = blank(RANKS, count)
        data[rank] = own
        call("all_gather_in_place", data)
        assert_array_equal(data, gathered)
        call("gather", own, data := blank(RANKS, count) if rank == 1 else None, 1)
        assert_array_equal(data, gathered if rank == 1 else None)

        mine = slice(rank * count, (rank + 1) * count)
        call("reduce_scatter", shares, data := blank(count))
        assert_array_equal(data, total(RANKS * count)[mine])
        call("scatter", shares if rank == 2 else None, data := blank(count), 2)
        assert_array_equal(data, values(2, RANKS * count)[mine])
        call("all_to_all", shares, data := blank(RANKS, count))
        assert_array_equal(data, [values(each, RANKS * count)[mine] for each in range(RANKS)])

        counts = [each * count for each in range(RANKS)]
        call("all_gather_varying", values(rank, counts[rank]), data := blank(sum(counts)), counts)
        assert_array_equal(data, np.concatenate([values(*each) for each in enumerate(counts)]))
        sent = values(rank, counts[rank] * RANKS)
        call("all_to_all_varying", sent, data, [counts[rank]] * RANKS, counts)
        parts = [np.split(values(each, size * RANKS), RANKS) for each, size in enumerate(counts)]
        assert_array_equal(data, np.concatenate([each[rank] for each in parts]))

        call("send_recv", own, (rank + 1) % RANKS, data := blank(count), (rank - 1) % RANKS)
        assert_array_equal(data, values((rank - 1) % RANKS, count))

    job(body)


def test_messages_keep_their_tags_and_give_their_sender(job):
    def body(ctx):
        if ctx.rank == 2:
            later = ctx.start_send(values(7, 5, np.int64), to=0, tag=9)
            ctx.send(values(2, 4), 0)
            later.wait()
        if ctx.rank == 0:
            assert ctx.probe(tag=9, seconds=100) == tierce.Envelope(2, 9, 5, "int64")
            assert ctx.probe(sender=1) is None
            data = np.empty(4, np.float32)
            assert ctx.recv(data, 2) == 2
            assert_array_equal(data, values(2, 4))
            data = np.empty(5, np.int64)
            assert ctx.start_recv(data, None, tag=9).wait() == 2
            assert_array_equal(data, values(7, 5))
        ctx.barrier()

    job(body)


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack, OldDLPack])
def test_every_type_and_operation(job, wrap):
    arithmetic = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
    bitwise = {"bit_and": np.bitwise_and, "bit_or": np.bitwise_or, "bit_xor": np.bitwise_xor}
    names = "float16 float32 float64 int8 int16 int32 int64 uint8 uint32 uint64 bool"

    def body(ctx):
        for dtype in map(np.dtype, names.split()):
            inputs = [(values(rank, 100, np.int64) - 9).astype(dtype) for rank in range(RANKS)]
            for op, function in (arithmetic if dtype.kind == "f" else arithmetic | bitwise).items():
                data = inputs[ctx.rank].copy()
                ctx.all_reduce(wrap(data), op)
                assert_array_equal(data, function.reduce(inputs, dtype=dtype), f"{op} of {dtype}")

    job(body)


def test_bfloat16_and_arrays_that_are_not_numpys(job):
    def body(ctx):
        ctx.all_reduce(halves := values(ctx.rank, 9, ml_dtypes.bfloat16))
        assert_array_equal(halves.astype(np.float32), total(9))
        ctx.all_reduce(doubles := array.array("d", values(ctx.rank, 9)))
        assert_array_equal(doubles, total(9))
        ctx.all_reduce(integers := (ctypes.c_int32 * 9)(*values(ctx.rank, 9, int)))
        assert_array_equal(integers, total(9))
        ctx.all_reduce(scalar := np.array(ctx.rank + 1.0), "avg")
        assert scalar == 2
        ctx.all_gather(b"%d!" % ctx.rank, text := bytearray(6))
        assert text == b"0!1!2!"
        ctx.all_gather(bytes([ctx.rank + 1]), mapped := mmap.mmap(-1, 3))
        assert mapped[:] == b"\1\2\3"

    job(body)


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack])
def test_a_strided_input_is_read_in_order(job, wrap):
    def views(rank):
        block = values(rank, 60).reshape(3, 4, 5)
        return [
            block.T,
            block[::-1],
            block[:, 1:3],
            block[..., ::2],
            block[1, :, 2],
            block[:, None, 0],
        ]

    def body(ctx):
        for place, view in enumerate(views(ctx.rank)):
            ctx.all_gather(wrap(view), data := np.empty((RANKS, *view.shape), np.float32))
            assert_array_equal(data, [views(rank)[place] for rank in range(RANKS)])
        misaligned = np.frombuffer(b"-" + values(ctx.rank, 9).tobytes(), np.float32, offset=1)
        ctx.all_reduce_into(misaligned, data := np.empty(9, np.float32))
        assert_array_equal(data, total(9))

    job(body)


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack])
def test_a_contiguous_array_is_not_copied(job, wrap):
    def body(ctx):
        given = values(ctx.rank, 1 << 20).reshape(1024, 1, 1024)
        data = np.empty_like(given)
        tracemalloc.start()
        ctx.all_reduce_into(wrap(given), wrap(data))
        assert tracemalloc.get_traced_memory()[1] < 10_000
        ctx.all_reduce_into(wrap(given.T), wrap(data))
        assert tracemalloc.get_traced_memory()[1] >= given.nbytes

    job(body)


def test_a_wire_format_applies_to_its_call_only(job):
    def body(ctx):
        thirds = np.full(1 << 16, 1 / 3, np.float32) * (ctx.rank == 0)
        ctx.all_reduce(rounded := thirds.copy(), wire="bf16")
        ctx.all_reduce(thirds)
        assert_array_equal(thirds, np.float32(1 / 3))
        assert_array_equal(rounded, np.float32(ml_dtypes.bfloat16(1 / 3)))

    job(body)


def test_a_started_call_holds_its_array_until_it_has_ended(job):
    def body(ctx):
        if ctx.rank == 0:
            growable = bytearray(b"abc")
            first = ctx.start_broadcast(growable, 0)
            with pytest.raises(BufferError):
                growable.extend(b"d")
            data = values(0, 1000)
            alive = weakref.ref(data)
            ctx.start_all_reduce(data)
            del data
            gc.collect()
            assert alive() is not None and not first.ends_within(0.01)
            ctx.send(b"!", 1)
            first.wait()
            ctx.barrier()
            ctx.barrier()
            assert alive() is None
            growable.extend(b"d")
        else:
            ctx.recv(bytearray(1), 0)
            ctx.broadcast(bytearray(3), 0)
            ctx.all_reduce(data := np.zeros(1000, np.float32))
            assert_array_equal(data, values(0, 1000))
            ctx.barrier()
            ctx.barrier()

    job(body, nodes=[0, 1])


def test_a_group_has_its_own_ranks(job):
    def body(ctx):
        if ctx.rank != 1:
            with ctx.group([2, 0]) as group:
                assert (group.rank, group.world_size) == (int(ctx.rank == 0), 2)
                assert group.parent_ranks == [2, 0]
                group.broadcast(data := values(ctx.rank, 5), 0)
                assert_array_equal(data, values(2, 5))
        ctx.barrier()

    job(body)
