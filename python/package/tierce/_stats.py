"""`tierce.stats()`: which rank and which link hold the job back."""

from dataclasses import dataclass

from ._group import world_group

# A link that has carried less than this share of the busiest one's bytes is not compared. Its rate
# tells more about round trips than about bandwidth.
_TELLING_SHARE = 1 / 16


def _in_units(size: float) -> str:
    for unit, scale in ("GB", 1e9), ("MB", 1e6):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size / 1e3:.1f} kB"


@dataclass(frozen=True)
class Link:
    """One direction of the TCP link between two ranks."""

    sender: int
    receiver: int
    bytes: int
    # In bytes a second, over the time for which bytes were on their way.
    rate: float

    def __str__(self) -> str:
        figures = f"{_in_units(self.rate)}/s over {_in_units(self.bytes)}"
        return f"rank {self.sender} to rank {self.receiver}, at {figures}"


@dataclass(frozen=True)
class Stats:
    """The job's figures so far, in the world's ranks. It prints as a short report."""

    # The rank with the longest delay, or `None` if no rank has any.
    slowest_rank: int | None
    # The link with the lowest rate, or `None` if no link has been seen.
    slowest_link: Link | None
    # By rank, the seconds for which it has kept others waiting in collectives.
    delays: list[float]
    links: list[Link]
    # The ranks that did not answer.
    silent_ranks: list[int]

    def __str__(self) -> str:
        rank = "none, since no rank has kept another waiting"
        if self.slowest_rank is not None:
            delay = self.delays[self.slowest_rank]
            rank = f"rank {self.slowest_rank}, which has kept others waiting for {delay:.3f} s"
        link = self.slowest_link or "none, since nothing was seen to cross TCP"
        lines = [f"slowest rank: {rank}", f"slowest link: {link}"]
        if self.silent_ranks:
            lines.append(
                f"no answer from ranks {self.silent_ranks}: their links are left out, "
                "and their delays are only this rank's own waits for them"
            )
        return "\n".join(lines)


def stats() -> Stats:
    """Names the slowest rank and link. Any rank may call it alone, from any thread."""
    delays, traffic, silent_ranks = world_group("tierce.stats").context.stats()
    links = [Link(sender, receiver, size, size / busy) for sender, receiver, size, busy in traffic]
    least_bytes = _TELLING_SHARE * max((link.bytes for link in links), default=0)
    telling = [link for link in links if link.bytes >= least_bytes]
    return Stats(
        slowest_rank=delays.index(max(delays)) if any(delays) else None,
        slowest_link=min(telling, key=lambda link: link.rate, default=None),
        delays=delays,
        links=links,
        silent_ranks=silent_ranks,
    )
