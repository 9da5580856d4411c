"""Times the contenders in turns, and checks their results and their traffic."""

import json
import os
import statistics
import sys

from cluster import run_on_cluster
from layouts import Case, Layout

TIMEOUT_S = 300
# Each value of TIERCE_WIRE divides the bytes of an f32 by this much.
COMPRESSION = {"bf16": 2, "int8": 4, "int8-all": 4}

# This gives one contender's time for each case, in microseconds.
Times = dict[Case, float]


def run_once(layout: Layout, name: str, command: str) -> Times:
    run = run_on_cluster(layout, command, TIMEOUT_S)
    rows = [json.loads(line) for line in run.stdout.splitlines() if line.startswith("{")]
    if len(rows) != len(layout.cases):
        run.fail(f"{name} finished only {len(rows)} of {len(layout.cases)} cases.")
    if any(row["wrong"] for row in rows):
        run.fail(f"{name} gave wrong results.")

    needed = sum(layout.least_bytes(case) * case.turns for case in layout.cases)
    if name.startswith("tierce"):
        needed /= COMPRESSION.get(os.environ.get("TIERCE_WIRE", ""), 1)
    if run.sent < needed:
        sys.exit(
            f"{name} went around the network: it sent {run.sent:.0f} bytes a node, "
            f"and the calls need {needed:.0f}."
        )
    times = {(row["call"], row["bytes"]): row["time_us"] for row in rows}
    return {case: times[case.call, case.size] for case in layout.cases}


def measure(layout: Layout, commands: dict[str, str], rounds: int) -> dict[str, Times]:
    """Gives each contender's median times. They alternate, so that noise affects them alike."""
    runs: dict[str, list[Times]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            runs[name].append(run_once(layout, name, command))
    return {
        name: {case: statistics.median(run[case] for run in runs[name]) for case in layout.cases}
        for name in commands
    }
