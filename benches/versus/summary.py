"""Reduces a layout's table to a few ratios, which versus.py describes."""

import statistics

from layouts import Layout
from measure import Times


def limits(layout: Layout) -> Times:
    return {case: layout.limit_us(case) for case in layout.cases}


def ratios(baseline: Times, ours: Times) -> list[float]:
    return [baseline[case] / ours[case] for case in ours]


def fastest(columns: list[Times]) -> Times:
    return {case: min(column[case] for column in columns) for case in columns[0]}


def summarise(layout: Layout, times: dict[str, Times]) -> dict[str, float]:
    """Gives each figure that the contenders allow. All but the worst are geometric means."""
    mean = statistics.geometric_mean
    summary = {}
    peers = [column for name, column in times.items() if not name.startswith(("tierce", "mpi4py"))]
    if ours := times.get("tierce"):
        if peers:
            best = fastest(peers)
            summary["speedup"] = mean(ratios(best, ours))
            summary["worst_speedup"] = min(ratios(best, ours))
        if layout.mbit:
            summary["of_limit"] = mean(ratios(limits(layout), ours))
        if "tierce-before" in times:
            summary["over_before"] = mean(ratios(times["tierce-before"], ours))
    if "tierce-torch" in times and "gloo" in times:
        summary["torch_speedup"] = mean(ratios(times["gloo"], times["tierce-torch"]))
    if "tierce-c" in times:
        summary["c_over_rust"] = mean(ratios(times["tierce-c"], times["tierce"]))
    if mpi4py := [column for name, column in times.items() if name.startswith("mpi4py")]:
        summary["numpy_speedup"] = mean(ratios(fastest(mpi4py), times["tierce-numpy"]))
    return summary
