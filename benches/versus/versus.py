#!/usr/bin/env python3
"""Times tierce and its peers in turns, on clusters of network namespaces.

Run benches/versus/install-peers first. Take timings as root, on a machine that is otherwise idle.
The peers are in $PEERS (default ~/.cache/tierce-peers), and layouts.py defines the layouts.

Calls are on f32, with two warm-up turns and a barrier before each turn. Buffers up to 64 KiB are
timed in batches of 20. A turn's time is its slowest rank's, and a figure is the median over turns,
then over rounds. The results are checked, and so are the bytes that the nodes sent.

Each summary is a geometric mean over a layout's rows:

  speedup         the fastest peer's time in the row, over tierce's; worst_speedup is the least
  of_limit        the time for the fewest bytes to cross the tightest link at TCP's payload rate,
                  plus one delay, over tierce's time
  over_before     the earlier commit's time, over the working tree's
  torch_speedup   Gloo's time over tierce's, both through PyTorch
  c_over_rust     tierce's time from C, over its time from Rust
  numpy_speedup   the fastest mpi4py's time in the row, over tierce's from NumPy
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from build import build_in_c, build_native, checkout
from contenders import language_commands, peer_commands, tierce_commands
from layouts import LAYOUTS
from measure import measure
from paths import PEERS, PYTHON, ROOT
from report import as_markdown, as_text
from training import ddp_lines, require_wheel


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    names = [*LAYOUTS, "all"]
    add("layouts", nargs="+", metavar="LAYOUT", choices=names, help=f"any of {', '.join(names)}")
    add("--rounds", type=int, help="runs of each contender (default 3, or 1 with --ddp)")
    sides = parser.add_mutually_exclusive_group()
    sides.add_argument("--peers-only", action="store_true", help="leave tierce out")
    sides.add_argument("--alone", action="store_true", help="leave the peers out")
    add("--torch", action="store_true", help="also time the wheel installed in $PEERS/torch")
    add("--languages", action="store_true", help="time C and NumPy too, with mpi4py for the peers")
    add("--before", metavar="COMMIT", help="also time tierce as it was at that commit")
    add("--ddp", action="store_true", help="time whole DDP steps instead, on Gloo and that wheel")
    add("--markdown", action="store_true", help="print tables for docs/performance.md")
    args = parser.parse_args()

    if "all" in args.layouts:
        args.layouts = list(LAYOUTS)
    if args.rounds is None:
        args.rounds = 1 if args.ddp else 3
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.ddp and (args.peers_only or args.alone or args.before):
        parser.error("--ddp cannot be combined with --peers-only, --alone or --before")
    if args.languages and (args.ddp or args.peers_only):
        parser.error("--languages cannot be combined with --ddp or --peers-only")
    if (args.torch or not args.alone) and not PYTHON.exists():
        parser.error(f"the peers are not in {PEERS}: run benches/versus/install-peers")
    return args


def tables(args: argparse.Namespace) -> Iterator[str]:
    """Yields each layout's table as soon as it is timed."""
    natives: dict[str, Path] = {}
    if args.before:
        natives["tierce-before"] = build_native("before", checkout(args.before))
    if not args.peers_only:
        natives["tierce"] = build_native("timed", ROOT)
    in_c = build_in_c() if args.languages else None
    formatted = as_markdown if args.markdown else as_text
    for title in args.layouts:
        layout = LAYOUTS[title]
        if in_c:
            commands = language_commands(layout, in_c, with_peers=not args.alone)
        else:
            commands = {} if args.alone else peer_commands(layout)
        commands |= tierce_commands(layout, natives, args.torch)
        yield formatted(title, layout, measure(layout, commands, args.rounds)) + "\n"


def main() -> None:
    args = parse_arguments()
    if args.torch or args.ddp or args.languages:
        require_wheel()
    for text in ddp_lines(args.layouts, args.rounds, args.markdown) if args.ddp else tables(args):
        print(text, flush=True)


if __name__ == "__main__":
    main()
