"""Sends state from the members that hold it to those that lack it."""

import pickle
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._native import Request
from .members import Members
from .parcel import Parcel, as_bytes


class Route:
    """One rank's end of a broadcast or of a series of messages."""

    def __init__(self, members: Members, request: Request, is_source: bool) -> None:
        self._members = members
        self._request = request
        self.is_source = is_source

    @classmethod
    def broadcast(cls, members: Members, root: int) -> "Route":
        return cls(members, Request.broadcast(root), members.rank == root)

    def move(self, tensors: Sequence[Tensor]) -> None:
        """All are started at once, so that no tensor waits a round trip for the one before."""
        flat = [as_bytes(tensor) for tensor in tensors if tensor.numel()]
        for call in [self._members.start(self._request, data, self.is_source) for data in flat]:
            call.wait_for_message()
            call.check()

    def move_bytes(self, data: bytes) -> bytes:
        """Returns the source's."""
        length = torch.tensor([len(data)], device="cpu")
        self.move([length])
        room = bytearray(data if self.is_source else int(length.item()))
        self.move([torch.frombuffer(room, dtype=torch.uint8)])
        return bytes(room)

    def move_parcels(self, parcels: list[Parcel]) -> list[Parcel]:
        """Returns the source's."""
        outlines = pickle.loads(self.move_bytes(pickle.dumps([each.outline for each in parcels])))
        if not self.is_source:
            parcels = [Parcel(outline) for outline in outlines]
        self.move([tensor for parcel in parcels for tensor in parcel.tensors])
        return parcels


def choose_route(members: Members, holders: list[int]) -> Route | None:
    """Returns this rank's part in the next round, if it has one. Every rank chooses the same pairs."""
    if len(holders) == 1:
        return Route.broadcast(members, holders[0])
    for source, rank in _pairs(members.places, holders):
        if members.rank == source:
            return Route(members, Request.send(rank, 0), is_source=True)
        if members.rank == rank:
            return Route(members, Request.recv(source, 0), is_source=False)
    return None


def _pairs(places: list[tuple[str, int]], holders: list[int]) -> Iterator[tuple[int, int]]:
    """Yields sources and receivers. The state crosses to a node or a site once, and then spreads there."""
    idle = list(holders)
    # The nodes and sites that hold the state, or that are getting it in this round.
    served: set[str | int] = {area for holder in holders for area in places[holder]}
    for rank in sorted(set(range(len(places))) - set(holders)):
        nearest = next((area for area in places[rank] if area in served), None)
        sources = [each for each in idle if nearest is None or nearest in places[each]]
        if sources:
            idle.remove(sources[0])
            served.update(places[rank])
            yield sources[0], rank
