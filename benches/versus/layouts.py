"""The clusters and the work that versus.py times, and the physical limit of each."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

KIB = 1 << 10
MIB = 1 << 20
# This is the share of a full Ethernet frame that is TCP's payload.
PAYLOAD = 1448 / 1514


class Case(NamedTuple):
    """One row of a table. The size is that of the call's larger buffer, in bytes."""

    call: str
    size: int
    turns: int


@dataclass(frozen=True)
class Layout:
    """A cluster, the ranks on it, and the calls to time there."""

    # This gives each rank's node.
    nodes: tuple[int, ...]
    cases: tuple[Case, ...]
    # These are options for scripts/vcluster.
    network: str = ""
    # This shell command runs on node0 before the ranks start.
    setup: str = ":"
    # These describe the tightest link. A rate of 0 means that it has no cap, and so sets no limit.
    mbit: float = 0
    delay_ms: float = 0
    # An allreduce's buffer must cross that link this often. 0 stands for the usual 2(N−1)/N.
    crossings: float = 0
    # This describes the network in a table's caption.
    about: str = ""

    @property
    def node_count(self) -> int:
        return max(self.nodes) + 1

    @property
    def nics(self) -> list[str]:
        """The names of each node's NICs."""
        option = re.search(r"-i\s*(\d+)", self.network)
        return [f"eth{k}" for k in range(int(option[1]) if option else 1)]

    def least_bytes(self, case: Case) -> float:
        """The bytes that the average node must send in one call."""
        remote_share = 1 - 1 / self.node_count
        ranks_per_node = len(self.nodes) / self.node_count
        match case.call:
            case "all_reduce" | "buckets":
                return case.size * remote_share * 2
            case "all_to_all":
                return case.size * remote_share * ranks_per_node
            case "skewed":
                return case.size * ranks_per_node * (3 + remote_share) / 4
            case _:
                return case.size * remote_share

    def limit_us(self, case: Case) -> float:
        """The time for the fewest bytes to cross the tightest link, plus one delay."""
        crossing: float
        if case.call in ("broadcast", "send_recv"):
            crossing = case.size
        elif self.crossings:
            crossing = case.size * self.crossings
        else:
            crossing = self.least_bytes(case)
        return crossing * 8 / (self.mbit * PAYLOAD) + self.delay_ms * 1000


def on(*counts: int) -> tuple[int, ...]:
    """Places ranks in order on nodes that hold this many each."""
    return tuple(node for node, count in enumerate(counts) for _ in range(count))


def timed(turns_by_size: dict[int, int], *calls: str) -> tuple[Case, ...]:
    """Makes a case for each call at each size. The default call is the allreduce."""
    return tuple(
        Case(call, size, turns)
        for call in calls or ("all_reduce",)
        for size, turns in turns_by_size.items()
    )


SWEEP = timed({8: 200, 4 * KIB: 100, 256 * KIB: 50, 4 * MIB: 20, 64 * MIB: 7})
BUCKETS = timed({4 * MIB: 7, 25 * MIB: 5})
OTHERS = ("broadcast", "all_gather", "reduce_scatter", "all_to_all", "send_recv")
CALLS = timed({64: 100, 64 * KIB: 30, 16 * MIB: 9}, *OTHERS)
MIDDLE = timed({4 * MIB: 5, 16 * MIB: 3})
LATENCY = (
    *timed({8: 3, 16 * KIB: 3, 256 * KIB: 5, 2 * MIB: 3}),
    *timed({32 * KIB: 3}, "all_gather", "broadcast"),
)
FOUR = on(1, 1, 1, 1)

LAYOUTS = {
    # In these, the processor is the limit.
    "node": Layout(on(2), SWEEP),
    "node-calls": Layout(on(2), CALLS),
    "crowded": Layout(on(8), timed({8: 20, 256 * KIB: 20, 25 * MIB: 5})),
    "tcp": Layout(on(1, 1), SWEEP),
    "tcp-calls": Layout(on(1, 1), CALLS),
    # In these, the link's rate is the limit.
    "2x4": Layout(on(4, 4), BUCKETS, "-r 1gbit", mbit=1000, about="1 Gbit/s"),
    "4x2": Layout(on(2, 2, 2, 2), BUCKETS, "-r 1gbit", mbit=1000, about="1 Gbit/s"),
    "uneven": Layout(
        on(4, 2, 1), BUCKETS, "-r 1gbit", mbit=1000, about="4, 2 and 1 to a node, 1 Gbit/s"
    ),
    # These resemble real networks, with rates scaled down so that two cores can carry them.
    "far": Layout(
        FOUR,
        timed({25 * MIB: 5, 100 * MIB: 3}),
        "-r 1gbit -d 25",
        mbit=1000,
        delay_ms=25,
        about="1 Gbit/s, 25 ms each way",
    ),
    "cloud": Layout(
        on(1, 1),
        MIDDLE,
        "-r 400mbit -f 50mbit -d 0.25",
        mbit=400,
        delay_ms=0.25,
        about="400 Mbit/s, each flow capped at 50 Mbit/s",
    ),
    "rails": Layout(
        FOUR,
        MIDDLE,
        "-r 200mbit -i 2 -d 0.25",
        mbit=400,
        delay_ms=0.25,
        about="two NICs of 200 Mbit/s in each node",
    ),
    "lossy": Layout(
        FOUR,
        timed({4 * MIB: 5}),
        "-r 400mbit -d 1 -l 1 -c cubic",
        mbit=400,
        delay_ms=1,
        about="400 Mbit/s, 1 ms each way, 1% loss, under CUBIC",
    ),
    "buckets": Layout(
        FOUR,
        timed({4 * MIB: 5, 16 * MIB: 5}, "buckets"),
        "-r 1gbit -d 5",
        mbit=1000,
        delay_ms=5,
        about="1 Gbit/s, 5 ms each way",
    ),
    "skewed": Layout(
        on(*[1] * 8),
        timed({8 * MIB: 3}, "skewed"),
        "-r 200mbit -d 0.25",
        mbit=200,
        delay_ms=0.25,
        about="200 Mbit/s",
    ),
    "many": Layout(
        on(*[1] * 33),
        LATENCY,
        "-r 50mbit -d 2",
        mbit=50,
        delay_ms=2,
        about="50 Mbit/s, 2 ms each way",
    ),
    "sites": Layout(
        (0, 4, 1, 5, 2, 6, 3, 7),
        timed({4 * MIB: 3}),
        "-r 1gbit -d 0.25 -w 4,4",
        mbit=100,
        delay_ms=10,
        crossings=1,
        about="dealt in turn to two sites that share 100 Mbit/s, 10 ms each way",
    ),
    "slow-node": Layout(
        FOUR,
        timed({8 * MIB: 3}),
        "-r 1gbit -d 0.25",
        setup="vslow node2 100mbit",
        mbit=100,
        delay_ms=0.25,
        crossings=1,
        about="1 Gbit/s, with one node at 100 Mbit/s",
    ),
}

# MORE_LAYOUTS may name a Python file that adds to LAYOUTS. It can use every name defined above.
if more := os.environ.get("MORE_LAYOUTS"):
    exec(Path(more).read_text())  # noqa: S102
