"""Times what kills and joins cost a job on four nodes, under `tierce.Elastic` and torchft on Gloo.

Usage: scripts/vcluster -n 4 [-r 1gbit] -- python benches/elastic/churn.py [SECONDS] [CONTENDER...]

A rank is killed every SECONDS, which is 15 by default, and a newcomer starts a third of that later.
The first victim is rank 0. Times are those of the last node, which is never killed. A usual step is
the median of that run's steps with as many ranks, and a cost is the time beyond usual steps.
"""

import contextlib
import os
import queue
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

NODES = 4
CYCLES = 5
WARM_UP_STEPS = 8
# DDP lays its buckets out again in its second step, so a change of members is over only after that.
SETTLING_STEPS = 2
PATIENCE = 300
LIGHTHOUSE = f"10.77.0.{NODES}:29510"


class Timeouts(NamedTuple):
    """torchft's, in seconds."""

    heartbeat: float
    join: float
    gloo: float


CONTENDERS = {
    "tierce": None,
    # These are its defaults, with the lighthouse's flags from its README.
    "torchft": Timeouts(heartbeat=5, join=10, gloo=60),
    "torchft-tuned": Timeouts(heartbeat=1, join=10, gloo=5),
}


class Step(NamedTuple):
    start: float
    end: float
    size: int


class Replica:
    """A process of replica.py, which waits to be released."""

    def __init__(self, library: str, node: int, variables: dict[str, str]) -> None:
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115 - it lasts as long as the process
        command = shlex.join([sys.executable, str(Path(__file__).with_name("replica.py")), library])
        self.process = subprocess.Popen(
            ["vsh", f"node{node}", "exec", command],
            env=os.environ | variables | {"TIERCE_IFACE": f"10.77.0.{node + 1}"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
        )
        self._events: queue.Queue[list[str]] = queue.Queue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        for line in self.process.stdout or []:
            if line.startswith("event "):
                self._events.put(line.split()[1:])
        self._events.put([])

    def next_event(self, kind: str) -> tuple[float, int]:
        """Returns its time, and its number if it has one."""
        while words := self._events.get(timeout=PATIENCE):
            if words[1] == kind:
                return float(words[0]), int(words[2]) if words[2:] else 0
        self.log.seek(0)
        sys.exit(f"{self.log.read()[-3000:]}\nA rank has ended unasked.")

    def release(self) -> None:
        print(file=self.process.stdin, flush=True)


@contextlib.contextmanager
def start_job(timeouts: Timeouts | None) -> Iterator[list[Replica]]:
    """Gives the first ranks, and then a spare for each cycle."""
    shared = {"TIERCE_TOKEN": "churn", "GLOO_SOCKET_IFNAME": "eth0"}
    processes = []
    if timeouts is not None:
        shared |= {"TORCHFT_LIGHTHOUSE": f"http://{LIGHTHOUSE}", "GLOO_TIMEOUT": str(timeouts.gloo)}
        serve = (
            "import signal, torchft.coordination as c; "
            f"server = c.LighthouseServer('{LIGHTHOUSE}', 1, {int(timeouts.join * 1000)}, 100, "
            f"{int(timeouts.heartbeat * 1000)}); signal.pause()"
        )
        command = ["vsh", f"node{NODES - 1}", "exec", shlex.join([sys.executable, "-c", serve])]
        processes.append(subprocess.Popen(command, stderr=subprocess.DEVNULL))
    library = "tierce" if timeouts is None else "torchft"
    place = {"WORLD_SIZE": str(NODES), "MASTER_ADDR": "10.77.0.1"}
    replicas = [Replica(library, n, shared | place | {"RANK": str(n)}) for n in range(NODES)]
    joining = shared | {"TIERCE_JOIN": f"10.77.0.{NODES}"}
    replicas += [Replica(library, cycle % (NODES - 1), joining) for cycle in range(CYCLES)]
    try:
        yield replicas
    finally:
        for process in processes + [replica.process for replica in replicas]:
            process.kill()
            process.wait()


class Run(NamedTuple):
    steps: list[Step]
    kills: list[float]
    joins: list[float]
    state_bytes: int


def run(timeouts: Timeouts | None, period: float) -> Run:
    with start_job(timeouts) as replicas:
        state_bytes = max(replica.next_event("ready")[1] for replica in replicas)
        witness = replicas[NODES - 1]
        spares = replicas[NODES:]
        for replica in replicas[:NODES]:
            replica.release()
        ends: list[tuple[float, int]] = []
        while sum(size == NODES for _, size in ends) < WARM_UP_STEPS:
            ends.append(witness.next_event("step"))

        start = time.monotonic()
        kills = []
        joins = []
        for cycle, (victim, spare) in enumerate(zip(replicas[: NODES - 1] + spares, spares)):
            victim.process.send_signal(signal.SIGUSR1)
            kills.append(victim.next_event("kill")[0])
            time.sleep(max(0, start + (cycle + 1 / 3) * period - time.monotonic()))
            spare.release()
            joins.append(time.monotonic())
            time.sleep(max(0, start + (cycle + 1) * period - time.monotonic()))
        while ends[-1][0] < start + CYCLES * period:
            ends.append(witness.next_event("step"))
    steps = [Step(before, end, size) for (before, _), (end, size) in pairwise(ends)]
    return Run(steps[SETTLING_STEPS:], kills, joins, state_bytes)


def report(name: str, result: Run) -> None:
    steps = result.steps
    sizes = [step.size for step in steps]
    # A step is undisturbed if the size has been the same for a few before it.
    calm = [
        step
        for place, step in enumerate(steps)
        if len(set(sizes[max(0, place - SETTLING_STEPS - 1) : place + 1])) == 1
        and not any(step.start < kill < step.end for kill in result.kills)
    ]

    def usual(size: int) -> float:
        alike = [step for step in calm if step.size == size] or calm
        return statistics.median(step.end - step.start for step in alike)

    def cost(moment: float, size: int) -> float:
        """Counts from a kill, or from the start of a join's step, until the job has settled."""
        later = [step for step in steps if step.end > moment]
        count = next((n for n, step in enumerate(later) if step.size == size), len(later))
        window = later[: count + SETTLING_STEPS]
        start = window[0].start if size == NODES else moment
        # The witness may still have been applying the step before the victim's last.
        if size < NODES and window[0].end - moment < usual(size) / 2:
            start = window.pop(0).end
        return window[-1].end - start - sum(usual(step.size) for step in window)

    def spread(values: list[float]) -> str:
        return f"{statistics.median(values):.2f} s ({min(values):.2f} to {max(values):.2f})"

    churning = [step for step in steps if step.end > result.kills[0]]
    share = sum(usual(step.size) for step in churning) / (churning[-1].end - churning[0].start)
    print(f"{name}: {len(churning)} steps in {churning[-1].end - churning[0].start:.1f} s")
    print(f"  a usual step: {usual(NODES):.2f} s, and {usual(NODES - 1):.2f} s with one rank less")
    print(f"  a kill: {spread([cost(kill, NODES - 1) for kill in result.kills])}")
    print(f"  a join: {spread([cost(join, NODES) for join in result.joins])}")
    print(f"  the state at 1 Gbit/s: {result.state_bytes * 8 / 1e9:.2f} s")
    print(f"  time spent training: {share:.0%}", flush=True)


def main(arguments: list[str]) -> None:
    period = int(arguments.pop(0)) if arguments and arguments[0].isdigit() else 15
    if unknown := set(arguments) - set(CONTENDERS):
        sys.exit(f"{unknown.pop()} is no contender. They are: {', '.join(CONTENDERS)}")
    for name in arguments or CONTENDERS:
        report(name, run(CONTENDERS[name], period))


if __name__ == "__main__":
    main(sys.argv[1:])
