"""Bad arguments, failures between ranks, and Ctrl-C."""

import os
import pickle
import re
import signal
import threading
import time

import ml_dtypes
import numpy as np
import pytest
import tierce
from test_results import OnlyDLPack


def read_only(array):
    array.flags.writeable = False
    return array


class OnAnotherDevice:
    def __dlpack_device__(self):
        return 10, 0

    def __dlpack__(self, **options):
        raise AssertionError


class WithoutCapsule(OnlyDLPack):
    def __init__(self):
        super().__init__(np.zeros(1))
        self.__dlpack__ = lambda **options: "text"


def test_a_bad_argument_is_named_and_the_context_goes_on(job):
    data = np.zeros(6, np.float32)
    outputs = [
        (read_only(np.zeros(3)), "output is read-only"),
        (OnlyDLPack(read_only(np.zeros(3))), "output is read-only"),
        (b"abc", "output is read-only"),
        (np.float32(1), "output is read-only"),
        (data[::2], "output is strided"),
        (data.reshape(2, 3).T, "output is strided"),
        (OnlyDLPack(data[::2]), "output is strided"),
        (np.frombuffer(bytearray(9), np.float32, offset=1), "output is misaligned"),
        (np.zeros(3, np.complex64), "unsupported type, complex64"),
        (np.zeros(3, np.uint16), "unsupported type, uint16"),
        (np.zeros(3, ">f4"), "unsupported type, >f4"),
        (np.zeros(3, object), "unsupported type, object"),
        (np.zeros(3, "datetime64[s]"), "unsupported type, datetime64"),
        (np.zeros(3, ml_dtypes.float8_e4m3fn), "unsupported type, float8_e4m3fn"),
        (memoryview(np.zeros(3, np.uint16)), 'unsupported type, the buffer format "H"'),
        (OnlyDLPack(np.zeros(3, np.complex64)), "unsupported type, DLPack's type 5 of 64 bits"),
        (OnAnotherDevice(), "neither a CPU nor CUDA"),
        (WithoutCapsule(), "no capsule"),
        ([1.0], "output is a list: expected an array"),
        (None, "output is a NoneType"),
    ]
    calls = [
        *((words, "all_reduce", output) for output, words in outputs),
        ("its op is 'mean': expected one of sum, prod", "all_reduce", data, "mean"),
        ("Avg on i32", "all_reduce", np.zeros(3, np.int32), "avg"),
        ("float64 and of float32", "all_gather", np.zeros(2), data),
        ("an output of 6 elements: expected 15", "all_gather", np.zeros(5, np.float32), data),
        ("input overlaps its output", "all_reduce_into", data[:4], data[2:]),
        ("arrays overlap", "average", [data[3:], data[:4]]),
        ("its root is -1", "broadcast", data, -1),
        ("its root is '0'", "broadcast", data, "0"),
        ("root 3: expected a rank from 0 to 2", "broadcast", data, 3),
        ("its count is -2", "all_gather_varying", data[:0], data, [-2, 4, 4]),
        (f"its tag is {1 << 64}", "send", data, 0, 1 << 64),
        ("peer 7", "recv", data, 7),
    ]

    def body(ctx):
        for words, name, *arguments in calls:
            with pytest.raises(tierce.InvalidInput, match=re.escape(words)) as refusal:
                getattr(ctx, name)(*arguments)
            assert name in str(refusal.value)
            with pytest.raises(ValueError, match=re.escape(words)):
                getattr(ctx, f"start_{name}")(*arguments).wait()
        with pytest.raises(tierce.InvalidInput, match="no wire format fp4"):
            ctx.all_reduce(data, wire="fp4")
        with pytest.raises(tierce.InvalidInput, match="its rank is -1"):
            ctx.group([-1])
        with pytest.raises(tierce.InvalidInput, match="the time is nan"):
            ctx.timeout = float("nan")
        ctx.all_reduce(one := np.array([ctx.rank + 1]))
        assert one == 6
        ctx.close()
        with pytest.raises(tierce.Error, match="has been closed"):
            ctx.barrier()

    job(body)


@pytest.mark.parametrize("odd", [np.zeros(5), np.zeros(4, np.int64)])
def test_a_mismatch_names_the_odd_rank(job, odd):
    def body(ctx):
        with pytest.raises(tierce.Error, match="rank 1") as mismatch:
            ctx.all_reduce(odd if ctx.rank == 1 else np.zeros(4))
        for error in mismatch.value, pickle.loads(pickle.dumps(mismatch.value)):
            assert (error.kind, error.ranks) == ("Mismatch", [1])

    job(body)


def test_one_ranks_refusal_keeps_nobody_waiting(job):
    def body(ctx):
        with pytest.raises(tierce.Error) as failure:
            ctx.all_reduce_into(b"ab", b"cd" if ctx.rank == 2 else bytearray(2))
        assert failure.value.kind == ("InvalidInput" if ctx.rank == 2 else "Mismatch")

    job(body)


def test_survivors_go_on_without_rank_0(job):
    def body(ctx):
        ctx.barrier()
        if ctx.rank == 0:
            os._exit(0)
        with pytest.raises(tierce.Error) as loss:
            ctx.start_all_reduce(np.zeros(4)).wait()
        assert (loss.value.kind, loss.value.ranks) == ("RankLost", [0])
        with ctx.shrink() as survivors:
            survivors.all_gather(np.array([ctx.rank]), ranks := np.zeros(2, int))
            assert ranks.tolist() == survivors.parent_ranks == [1, 2]

    job(body)


def test_a_timeout_names_the_late_rank(job):
    def body(ctx):
        ctx.timeout = 0.2
        assert ctx.timeout == 0.2
        with pytest.raises(tierce.Error) as failure:
            while ctx.rank == 1:
                ctx.check()
                time.sleep(0.01)
            ctx.barrier()
        assert (failure.value.kind, failure.value.ranks) == ("Timeout", [1])

    job(body, nodes=[0, 1])


def test_other_threads_run_while_a_call_waits(job):
    def body(ctx):
        # Rank 0's barrier can end only after its other thread has run, which starts while it waits.
        if ctx.rank == 0:
            threading.Timer(0.2, ctx.send, (b"!", 1)).start()
        else:
            ctx.recv(message := bytearray(1), 0)
            assert message == b"!"
        ctx.barrier()

    job(body, nodes=[0, 1])


@pytest.mark.parametrize(
    "wait",
    [
        lambda ctx: ctx.barrier(),
        lambda ctx: ctx.recv(bytearray(1), 1),
        lambda ctx: ctx.start_barrier().wait(),
        lambda ctx: ctx.probe(seconds=float("inf")),
        lambda ctx: ctx.group([0, 1]),
    ],
)
def test_ctrl_c_ends_a_wait(job, wait):
    def body(ctx):
        done = ctx.group([1, 0])
        if ctx.rank == 0:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                wait(ctx)
        done.barrier()

    job(body, nodes=[0, 1])
