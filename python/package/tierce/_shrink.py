"""The end of `dist.shrink_group`, which puts the survivors' group in the place of the old one.

PyTorch's own version connects to the store again, which has died if rank 0 has. It also registers
the backend for one kind of device only, and leaves the old numbers in a new default group. So
tierce's groups are instead made again, in the way in which any group is made.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from ._group import Group, handing_over

# The value of `SHRINK_ABORT`, which old versions lack.
ABORT = 1


@functools.cache
def route_last_step() -> None:
    """Replaces PyTorch's last step for tierce's groups, and leaves it as it is for all others."""
    original: Callable[..., Any] = distributed_c10d._finalize_shrunk_group

    def finalize(info: Any, excluded: set[int], backend: Any, *rest: Any) -> Any:
        # Under `TORCH_DISTRIBUTED_DEBUG=DETAIL`, PyTorch may have wrapped the backend.
        group = getattr(getattr(backend, "wrapped_pg", backend), "_group", None)
        if not isinstance(group, Group):
            return original(info, excluded, backend, *rest)
        return _replace(info["process_group"], group)

    distributed_c10d._finalize_shrunk_group = finalize  # type: ignore[assignment]


def _replace(old: dist.ProcessGroup, group: Group) -> dist.ProcessGroup:
    world = distributed_c10d._world
    backend, store = world.pg_map[old]
    name: Any = f"{old.group_name}:shrunk"
    description = f"{old.group_desc}:shrunk"
    device = old.bound_device_id
    dist.destroy_process_group(old)
    if group.is_world:
        # Only here does every rank take a number from PyTorch's count of groups.
        name = distributed_c10d._process_group_name([], use_hashed_name=False)
    with handing_over(group):
        new, _ = distributed_c10d._new_process_group_helper(
            group.size,
            group.rank,
            [] if group.is_world else group.members,
            backend,
            store,
            name,
            timeout=group.context.timeout(),
            device_id=device,
            group_desc=description,
        )
    assert isinstance(new, dist.ProcessGroup)
    world.pg_group_ranks[new] = {member: rank for rank, member in enumerate(group.members)}
    if group.is_world:
        distributed_c10d._update_default_pg(new)
    return new
