"""Reduces a layout's table to a few ratios, in each of which more is better for tierce."""

import statistics

from layouts import Layout
from measure import Times


def limits(layout: Layout) -> Times:
    return {case: layout.limit_us(case) for case in layout.cases}


def ratios(baseline: Times, ours: Times) -> list[float]:
    return [baseline[case] / ours[case] for case in ours]


def summarise(layout: Layout, times: dict[str, Times]) -> dict[str, float]:
    """Gives each figure that the contenders allow. All but the worst are geometric means."""
    mean = statistics.geometric_mean
    summary = {}
    peers = [column for name, column in times.items() if not name.startswith("tierce")]
    if ours := times.get("tierce"):
        if peers:
            best = {case: min(peer[case] for peer in peers) for case in layout.cases}
            summary["speedup"] = mean(ratios(best, ours))
            summary["worst_speedup"] = min(ratios(best, ours))
        if layout.mbit:
            summary["of_limit"] = mean(ratios(limits(layout), ours))
        if "tierce-before" in times:
            summary["over_before"] = mean(ratios(times["tierce-before"], ours))
    if "tierce-torch" in times and "gloo" in times:
        summary["torch_speedup"] = mean(ratios(times["gloo"], times["tierce-torch"]))
    return summary
