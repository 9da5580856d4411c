"""Times whole DDP steps under Gloo and tierce, by running benches/ddp_step.py on a layout."""

import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

from cluster import run_on_cluster
from contenders import MOST_PYTORCH_RANKS, pytorch
from layouts import LAYOUTS, Layout
from paths import PYTHON, ROOT
from report import caption, markdown_row, time_text

# Each step reduces 100 MB, which takes Gloo about a minute on the slowest layouts.
TIMEOUT_S = 3600
RESULT = re.compile(r"Gloo ([\d.]+) s, tierce ([\d.]+) s")


class StepSeconds(NamedTuple):
    gloo: float
    tierce: float


def require_wheel() -> None:
    """Exits with the command that installs tierce beside the peers' PyTorch, if it is not there."""
    probe = "import importlib.metadata as packages; packages.version('tierce')"
    found = subprocess.run([PYTHON, "-c", probe], stderr=subprocess.DEVNULL, check=False)
    if found.returncode != 0:
        install = f"{PYTHON} -m pip install --force-reinstall --no-deps {ROOT / 'python'}"
        sys.exit(f"The peers' PyTorch has no tierce backend. Install it with:\n{install}")


def time_step(layout: Layout) -> StepSeconds:
    run = run_on_cluster(layout, pytorch(layout, ROOT / "benches/ddp_step.py"), TIMEOUT_S)
    result = RESULT.search(run.stdout)
    if not result:
        run.fail("ddp_step.py printed no times.")
    return StepSeconds(gloo=float(result[1]), tierce=float(result[2]))


def ddp_lines(titles: list[str], rounds: int, markdown: bool) -> Iterator[str]:
    """Yields a line for each layout as soon as it is timed."""
    if markdown:
        yield markdown_row(["DDP step", "Gloo", "tierce", "Speedup"])
        yield markdown_row(["---", "---:", "---:", "---:"])
    for title in titles:
        layout = LAYOUTS[title]
        if len(layout.nodes) > MOST_PYTORCH_RANKS:
            print(f"{title} is skipped, as it has too many ranks for PyTorch.", file=sys.stderr)
            continue
        steps = [time_step(layout) for _ in range(rounds)]
        gloo = statistics.median(step.gloo for step in steps)
        tierce = statistics.median(step.tierce for step in steps)
        if markdown:
            times = [time_text(seconds * 1e6) for seconds in (gloo, tierce)]
            yield markdown_row([caption(f"`{title}`", layout), *times, f"{gloo / tierce:.2f}"])
        else:
            yield f"{title}: Gloo {gloo:.3f} s, tierce {tierce:.3f} s, speedup {gloo / tierce:.2f}"
