"""The process group for torchft, under its real manager. `.ci/full torchft` installs that."""

import multiprocessing
import os
import signal
from datetime import timedelta

import pytest
import tierce
import torch
import torch.distributed as dist
import torchft
from torchft.checkpointing.pg_transport import PGTransport
from torchft.coordination import LighthouseServer

FORK = multiprocessing.get_context("fork")
PATIENCE = timedelta(seconds=60)


def local_store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def test_replicas_train_on_after_one_is_killed_and_another_joins(job, device):
    """Replicas 0 and 1 begin. Replica 0 dies, and replica 2 takes its state from replica 1."""

    def body(rank):
        place = device(rank)
        dist.destroy_process_group()
        if rank == 1:
            lighthouse = LighthouseServer(
                "127.0.0.1:0", min_replicas=2, join_timeout_ms=100, heartbeat_timeout_ms=2000
            )
            port.value = int(lighthouse.address().rpartition(":")[2])
        ready.wait()
        if rank == 2:
            assert has_failed.wait(PATIENCE.total_seconds())

        model = torch.nn.Linear(1, 1, bias=False, device=place)
        torch.nn.init.zeros_(model.weight)
        group = tierce.ProcessGroupTierce(PATIENCE)
        store = local_store()
        manager = torchft.Manager(
            pg=group,
            load_state_dict=model.load_state_dict,
            state_dict=model.state_dict,
            min_replica_size=2,
            use_async_quorum=False,
            rank=0,
            world_size=1,
            store_addr="127.0.0.1",
            store_port=store.port,
            lighthouse_addr=f"http://127.0.0.1:{port.value}",
            replica_id=f"replica_{rank}",
            hostname="127.0.0.1",
            checkpoint_transport=PGTransport(group, PATIENCE, torch.device("cpu")),
        )
        optimizer = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), lr=1))
        while manager.current_step() < 6:
            optimizer.zero_grad()
            if (rank, manager.current_step()) == (0, 3):
                os.kill(os.getpid(), signal.SIGKILL)
            model(torch.tensor([2.0**rank], device=place)).sum().backward()
            manager.allreduce(model.weight.grad).wait()
            optimizer.step()
            if manager.errored():
                has_failed.set()
        assert model.weight.item() == -(3 * (1 + 2) / 2 + 3 * (2 + 4) / 2)
        done.wait()
        manager.shutdown(wait=False)
        group.shutdown()

    port = FORK.Value("i")
    ready = FORK.Barrier(3)
    done = FORK.Barrier(2)
    has_failed = FORK.Event()
    job(body, nodes=[0, 1, 2], codes=[-signal.SIGKILL, 0, 0])


def test_the_group_reports_an_abort_and_is_configured_again_beside_a_default_group(job):
    def body(rank):
        store = local_store()
        port = torch.tensor([store.port])
        dist.broadcast(port, 0)
        group = tierce.ProcessGroupTierce(PATIENCE)
        for quorum in range(2):
            group.configure(f"127.0.0.1:{int(port)}/{quorum}", f"replica_{rank}", 1 - rank, 2)
            assert group.errored() is None
            shares = [torch.zeros(1), torch.zeros(1)]
            options = dist.distributed_c10d.AllgatherOptions()
            group.allgather([shares], [torch.tensor([float(rank)])], options).wait()
            assert (group.size(), torch.cat(shares).tolist()) == (2, [1, 0])
            dist.barrier()
            if rank == 0:
                group.abort()
            else:
                with pytest.raises(dist.DistBackendError, match="aborted by rank 1"):
                    group.barrier().wait()
                assert group.errored().ranks == [1]
            dist.barrier()
        group.shutdown()

    job(body, nodes=[0, 1])
