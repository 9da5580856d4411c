"""Runs a command on a layout's cluster, and counts the bytes that the nodes send."""

import shlex
import statistics
import subprocess
import sys
from dataclasses import dataclass
from typing import NoReturn

from layouts import Layout
from paths import ROOT

# This is the status with which `timeout` exits when the time is up.
TIMED_OUT = 124


@dataclass(frozen=True)
class Run:
    """What a command printed, and the bytes that the average node sent."""

    stdout: str
    stderr: str
    sent: float

    def fail(self, reason: str) -> NoReturn:
        sys.exit(f"{self.stdout}{self.stderr[-2000:]}\n{reason}")


def run_on_cluster(layout: Layout, command: str, timeout_s: int) -> Run:
    steps = [
        layout.setup,
        f"timeout {timeout_s} bash -c {shlex.quote(command)}",
        f"[ $? != {TIMED_OUT} ] || echo 'It was stopped after {timeout_s} s.' >&2",
        *(f"echo sent $(vsent node{node})" for node in range(layout.node_count)),
    ]
    cluster = [
        str(ROOT / "scripts/vcluster"),
        "-n",
        str(layout.node_count),
        *layout.network.split(),
    ]
    done = subprocess.run(
        [*cluster, "--", "bash", "-c", "\n".join(steps)],
        capture_output=True,
        text=True,
        check=False,
    )
    sent = [int(line.split()[1]) for line in done.stdout.splitlines() if line.startswith("sent ")]
    if not sent:
        sys.exit(
            f"{done.stderr}\nThe cluster did not start. See scripts/vcluster for what it needs."
        )
    return Run(done.stdout, done.stderr, statistics.mean(sent))
