"""PyTorch's parallel wrappers end with the weights of training in one process."""

import os
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from conftest import VERSION, needs_pytorch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

STEPS = 5
# A layer this wide is too large for the route of short calls, and so goes through NCCL and the ring.
WIDE = 128


def network(width=16):
    torch.manual_seed(0)
    shapes = pairwise([16, width, width, width, 16])
    return nn.Sequential(*(part for shape in shapes for part in (nn.Linear(*shape), nn.Tanh())))


def batch(step, share=slice(None)):
    torch.manual_seed(step + 1)
    return torch.randn(32, 16)[share], torch.randn(32, 16)[share]


def train(model, share=slice(None), rows=batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(STEPS):
        optimizer.zero_grad()
        inputs, targets = rows(step, share)
        mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return [p.full_tensor() if isinstance(p, DTensor) else p.data for p in model.parameters()]


def kind():
    return torch.get_default_device().type


def assert_nccl_has_reduced():
    """Only the mock counts calls."""
    if kind() == "cuda" and "MOCK_GPU_LIBRARY" in os.environ:
        from mock_gpu import rt

        assert rt.mock_count(b"ncclReduceScatter") + rt.mock_count(b"ncclReduce") >= STEPS


@pytest.mark.parametrize(
    "options",
    [
        {"bucket_cap_mb": 0.001},
        {"gradient_as_bucket_view": True, "static_graph": True},
        {"find_unused_parameters": True},
    ],
    ids=str,
)
def test_ddp(on_each_device, options):
    def body(rank):
        model = network(WIDE)
        model[0].bias.data += rank
        assert_close(train(DDP(model, **options), slice(rank, None, 4)), train(network(WIDE)))
        assert_nccl_has_reduced()

    on_each_device(body)


@pytest.mark.parametrize("hook", ["fp16", "PowerSGD"])
def test_ddp_with_a_communication_hook(on_each_device, hook):
    def body(rank):
        if kind() == "cpu":
            # Wherever there is a GPU, PowerSGD takes the tensors to be on one.
            torch.cuda.is_available = lambda: False
        model = DDP(network())
        if hook == "fp16":
            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        else:
            state = powerSGD_hook.PowerSGDState(None, 16, 2, min_compression_rate=0.1)
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        assert_close(train(model, slice(rank, None, 4)), train(network()), atol=1e-3, rtol=0)

    on_each_device(body)


def test_ddp_with_sparse_gradients(on_each_device):
    def table(sparse):
        torch.manual_seed(0)
        return nn.Embedding(50, 16, sparse=sparse)

    def rows(step, share):
        return (torch.arange(32) * (step + 2) % 50)[share], batch(step, share)[1]

    def body(rank):
        found = train(DDP(table(True)), slice(rank, None, 4), rows)
        assert_close(found, train(table(False), rows=rows))

    on_each_device(body)


@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=["sharded", "hybrid"])
@pytest.mark.parametrize("factor", [None, 4.0])
def test_fsdp2(on_each_device, shape, factor):
    def body(rank):
        names = ("replicate", "shard")[-len(shape) :]
        model, mesh = network(WIDE), init_device_mesh(kind(), shape, mesh_dim_names=names)
        for module in *model[::2], model:
            fully_shard(module, mesh=mesh)
            if factor and VERSION < (2, 8):
                module.set_reduce_scatter_divide_factor(factor / len(shape))
            elif factor:
                module.set_gradient_divide_factor(factor)
        with needs_pytorch(2, 8 if (kind(), shape) == ("cpu", (2, 2)) else 7):
            assert_close(train(model, slice(rank, None, 4)), train(network(WIDE)))
        if shape == (2, 2):
            assert_nccl_has_reduced()

    on_each_device(body)


def test_tensor_parallelism_on_a_mesh(job):
    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
        whole = torch.arange(35.0).reshape(5, 7)
        spread = distribute_tensor(whole + rank, mesh, [Shard(0), Shard(1)])
        assert_close(spread.redistribute(mesh, [Shard(1), Replicate()]).full_tensor(), whole)
        styles = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        assert_close(train(parallelize_module(network(), mesh["model"], styles)), train(network()))

    job(body)


def test_a_pipeline(job):
    def body(rank):
        own, whole, (inputs, targets) = network()[2 * rank : 2 * rank + 2], network(), batch(0)
        schedule = Schedule1F1B(PipelineStage(own, rank, 4, torch.device("cpu")), 8, mse_loss)
        schedule.step(*[inputs][: rank == 0], target=targets if rank == 3 else None)
        mse_loss(whole(inputs), targets).backward()
        assert_close(own[0].weight.grad, whole[2 * rank].weight.grad)

    job(body)


def test_distributed_checkpoints(job, tmp_path):
    def body(rank):
        model = fully_shard(network(), mesh=init_device_mesh("cpu", (4,)))
        saved = train(model, slice(rank, None, 4))
        dcp.save(model.state_dict(), checkpoint_id=tmp_path / "now")
        dcp.async_save(model.state_dict(), checkpoint_id=tmp_path / "later").result()
        for name in "now", "later":
            dcp.load(state := network().state_dict(), checkpoint_id=tmp_path / name)
            assert_close(list(state.values()), saved)

    job(body)


def test_accelerate(job):
    from accelerate import Accelerator

    def body(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="4", LOCAL_RANK=str(rank % 2))
        os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
        accelerator = Accelerator(cpu=True)
        model = accelerator.prepare(network())
        assert dist.get_backend() == "tierce"
        assert accelerator.gather(torch.tensor([rank])).tolist() == [0, 1, 2, 3]
        assert_close(train(model, slice(rank, None, 4)), train(network()))

    job(body)
