"""Draws the last training step of a pipeline's timeline: draw_timeline.py TRACE > PICTURE.svg"""

import json
import sys
from pathlib import Path

COLOURS = {"forward": "#8ecae6", "backward": "#ffb703"}
WIDTH, MARGIN, ROW = 900, 60, 30


def text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}">{words}</text>'


def main(trace: str) -> None:
    spans = [event for event in json.loads(Path(trace).read_text()) if event["ph"] == "X"]
    starts = {span["pid"]: span["ts"] for span in spans if span["name"] == "learning rate"}
    tasks = [span for span in spans if span["name"] in COLOURS and span["ts"] > starts[span["pid"]]]
    start = min(task["ts"] for task in tasks)
    length = max(task["ts"] + task["dur"] for task in tasks) - start
    scale, bottom = (WIDTH - MARGIN - 10) / length, ROW * len(starts) + 22

    size = f'width="{WIDTH}" height="{bottom + 8}"'
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    print(f'<rect {size} fill="white"/>')
    for rank in sorted(starts):
        print(text(6, ROW * rank + 22, f"rank {rank}", "start"))
    for task in tasks:
        x, width = MARGIN + scale * (task["ts"] - start), scale * task["dur"]
        y, fill = ROW * task["pid"] + 5, COLOURS[task["name"]]
        place = f'x="{x:.1f}" y="{y}" width="{width:.1f}" height="{ROW - 4}"'
        label = task["name"][0].upper() + task["args"]["detail"].split()[-1]
        print(f'<rect {place} fill="{fill}" stroke="white"/>{text(x + width / 2, y + 17, label)}')
    print(text(MARGIN, bottom, "0", "start"))
    print(text(WIDTH - 10, bottom, f"{length / 1000:.0f} ms", "end"), "</svg>")


if __name__ == "__main__":
    main(*sys.argv[1:])
