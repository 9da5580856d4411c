"""`tierce.Context` on PyTorch's tensors, which come through DLPack. python/array_tests has the rest."""

import sys

import pytest
import tierce
import torch
import torch.distributed as dist
from conftest import succeeds


def test_tensors_are_reduced_where_they_are(on_each_device, monkeypatch, port):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", port)
    monkeypatch.setenv("WORLD_SIZE", "4")

    def body(rank):
        monkeypatch.setenv("RANK", str(rank))
        with tierce.Context.from_env() as ctx:
            for dtype in torch.float32, torch.bfloat16, torch.int64:
                steps = torch.arange(12).to(dtype)
                data = torch.zeros_like(steps)
                if data.is_cuda:
                    # The call must wait for what the current stream has queued.
                    torch.cuda._sleep(20_000_000)
                data += steps * (rank + 1)
                ctx.all_reduce(data[2:])
                assert data.tolist() == [0, rank + 1, *range(20, 120, 10)]

                gathered = steps.new_zeros(4, 12)
                ctx.start_all_gather(steps + rank, gathered).wait()
                assert gathered.tolist() == [list(range(each, each + 12)) for each in range(4)]
                ctx.send_recv(steps * rank, rank ^ 2, data, rank ^ 2)
                assert torch.equal(data, steps * (rank ^ 2))

            refusals = {
                "output is strided": torch.zeros(4)[::2],
                "unsupported type, complex64": torch.zeros(4, dtype=torch.complex64),
                "negated view": torch.zeros(1, dtype=torch.complex64).conj().imag,
                "gradient": torch.zeros(4, requires_grad=True),
            }
            for words, tensor in refusals.items():
                with pytest.raises(tierce.InvalidInput, match=words):
                    ctx.all_reduce(tensor)
            ctx.barrier()
        dist.barrier()

    on_each_device(body)


def test_a_context_does_not_import_pytorch():
    program = """
import sys, tierce
tierce.Context.from_env().all_reduce(bytearray(1))
print("torch" in sys.modules)
"""
    assert succeeds(sys.executable, "-c", program).split() == ["False"]
