"""Process groups with a wire format of their own, and those of sites."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.distributed import distributed_c10d

from ._group import Group, named_group, world_group

_WIRES = ("exact", "bf16", "int8", "int8-all")
_site_groups: WeakKeyDictionary[Group, dist.ProcessGroup] = WeakKeyDictionary()


def new_group(
    ranks: Sequence[int] | None = None, *, wire: str | None = None, timeout: timedelta | None = None
) -> Any:
    """As `torch.distributed.new_group`, for a group whose sums and means take this wire format.

    `wire` is "exact", "bf16", "int8" or "int8-all". It overrides `TIERCE_WIRE` and
    `TIERCE_SITE_WIRE`, which hold if it is left out.
    """
    if wire is not None and wire not in _WIRES:
        raise ValueError(f'wire is {wire!r}: expected "exact", "bf16", "int8" or "int8-all"')
    group = dist.new_group(ranks, timeout=timeout, backend="tierce")
    if wire is not None and isinstance(group, dist.ProcessGroup):
        named_group(group.group_name).set_wire(wire)
    return group


def sites() -> list[int]:
    """Returns each rank's site, numbered from 0 in the order of the ranks. No other rank is asked."""
    return world_group("tierce.sites").context.sites()


def site_group() -> dist.ProcessGroup:
    """Returns the process group of the ranks at this rank's site.

    Every rank must make the first call, which makes the groups. Later calls return the same group.
    """
    world = world_group("tierce.site_group")
    if _site_groups.get(world) not in distributed_c10d._world.pg_map:
        site_of = world.context.sites()
        for site in range(max(site_of) + 1):
            group = new_group([rank for rank in range(world.size) if site_of[rank] == site])
            if site == site_of[world.rank]:
                _site_groups[world] = group
    return _site_groups[world]
