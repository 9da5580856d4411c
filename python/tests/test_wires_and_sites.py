"""`tierce.new_group`, `tierce.sites` and `tierce.site_group`."""

import os

import pytest
import tierce
import torch
import torch.distributed as dist

# Smaller sums are always exact.
COUNT = 1 << 16


def counts(rank):
    return (torch.arange(COUNT) * (rank + 1) + 1001).float()


def test_each_group_sums_in_its_own_wire_format(on_each_device, monkeypatch):
    def error_of(rank, group, async_op):
        total = counts(rank)
        if work := dist.all_reduce(total, group=group, async_op=async_op):
            work.wait()
        expected = sum(counts(member) for member in dist.get_process_group_ranks(group))
        return float(((total - expected).abs() / expected).max())

    def body(rank):
        exact = tierce.new_group(wire="exact")
        inherited = tierce.new_group()
        for async_op in False, True:
            assert error_of(rank, exact, async_op) == 0
            assert 0 < error_of(rank, inherited, async_op) < 0.1

    monkeypatch.setenv("TIERCE_WIRE", "int8")
    on_each_device(body)


@pytest.mark.parametrize("wire", ["bf16", "int8", "int8-all"])
def test_a_compressed_group_leaves_the_world_exact(job, wire):
    def body(rank):
        group = tierce.new_group([1, 2], wire=wire)
        if rank in (1, 2):
            expected = (counts(1) + counts(2)).chunk(2)[rank - 1]
            share = torch.zeros(COUNT // 2)
            dist.reduce_scatter_tensor(share, counts(rank), group=group)
            assert torch.allclose(share, expected, rtol=0.1) and not share.equal(expected)
        else:
            assert group == dist.GroupMember.NON_GROUP_MEMBER
        total = counts(rank)
        dist.all_reduce(total)
        assert total.equal(sum(map(counts, range(4))))

    job(body)


def test_an_unknown_wire_is_refused_and_differing_ones_are_a_mismatch(job):
    def body(rank):
        with pytest.raises(ValueError, match="wire is 'fp8': expected \"exact\""):
            tierce.new_group([0], wire="fp8")
        group = tierce.new_group(wire="int8" if rank else "bf16")
        with pytest.raises(dist.DistBackendError, match="does not match.*bf16 wire format"):
            dist.all_reduce(counts(rank), group=group)

    job(body, nodes=[0, 1])


def test_each_rank_gets_the_group_of_its_site(job, tmp_path):
    def body(rank):
        dist.destroy_process_group()
        with pytest.raises(dist.DistBackendError, match="tierce.sites needs a default group"):
            tierce.sites()
        os.environ["TIERCE_SITE"] = ["west", "east", "east", "west"][rank]
        dist.init_process_group("tierce", f"file://{tmp_path}/store", rank=rank, world_size=4)

        assert tierce.sites() == [0, 1, 1, 0]
        group = tierce.site_group()
        assert tierce.site_group() is group
        assert dist.get_process_group_ranks(group) == ([0, 3] if rank in (0, 3) else [1, 2])
        total = torch.tensor([10**rank])
        dist.all_reduce(total, group=group)
        assert total.item() == (1001 if rank in (0, 3) else 110)

    job(body, nodes=[0, 1, 1, 2])
