from __future__ import annotations

import argparse
import signal
import socket
import sys
import time
from collections import Counter
from contextlib import suppress

from .. import arguments as shared
from ..bpf.kernel_filter import now
from ..errors import Error, printable, say
from ..operations import formats
from ..parsing import values
from ..state import events, files, metadata
from ..targets import running

_TOP, _MAX_SOURCES = 10, 100_000


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s NAME [--top] [--for TIME]"
    shared.add_filter_name(parser)
    parser.add_argument("--top", action="store_true", help="show the busiest sources, every two seconds")
    parser.add_argument(
        "--for", dest="time", type=shared.typed(values.duration), metavar="TIME", help="stop after this"
    )


def _line(event: events.Event, known: metadata.Metadata) -> str:
    wall = time.time() - (now() - event.time) / 1e9
    interface = f"#{event.ifindex}"
    with suppress(OSError):
        interface = socket.if_indextoname(event.ifindex)
    action = "grant" if event.reason == "granted" else "would drop" if known.dry_run else "drop"
    words = [f"{action} {event.reason}" if action != "grant" else action]
    words += [f"({known.grantor(event.grantor) or 'a new key'})"] * bool(event.grantor)
    if event.reason in ("clock_skew", "before_start"):
        words.append(f"its clock is {formats.skew(event.clock_ahead_ms / 1000)}")
    stamp = f"{time.strftime('%H:%M:%S', time.localtime(wall))}.{int(wall % 1 * 1000):03}"
    return printable(f"{stamp}  {event.source!s:15}  {interface:6}  {' '.join(words)}")


def _print_top(busiest: Counter[tuple[str, str]], left_out: int) -> None:
    rows = [(source, count, reason) for (source, reason), count in busiest.most_common(_TOP)]
    print("\033[H\033[J" * sys.stdout.isatty(), end="")
    print(*formats.columns([("SOURCE", "PACKETS", "REASON"), *rows]), f"{left_out} left out\n", sep="\n", flush=True)


def execute(options: argparse.Namespace) -> None:
    target = running.find(options.name)
    known = metadata.read(target.loaded)
    busiest: Counter[tuple[str, str]] = Counter()
    missed, look_at, end = 0, 0, now() + (options.time or 2**63)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    busy = f"{target.name} is being watched already; end that `watch` first"
    with files.locked(target.loaded, "watch", busy), suppress(KeyboardInterrupt):
        for batch, left_out in events.batches(target.loaded):
            if not look_at:
                say(f"watching {target.name}")
                look_at = now() + values.SECOND
            missed += left_out
            if options.top:
                busiest.update((str(event.source), event.reason) for event in batch)
            elif batch:
                print("\n".join(_line(event, known) for event in batch), flush=True)
            if now() >= end:
                break
            if now() >= look_at:
                look_at = now() + 2 * values.SECOND
                if options.top:
                    _print_top(busiest, missed)
                    if len(busiest) > _MAX_SOURCES:
                        busiest = Counter(dict(busiest.most_common(_MAX_SOURCES // 2)))
                elif missed:
                    print(f"{missed} left out", flush=True)
                    missed = 0
                try:
                    known = metadata.read(target.again().loaded)
                except Error:
                    say(f"{target.name} has closed")
                    break
    if options.top:
        _print_top(busiest, missed)
    elif missed:
        print(f"{missed} left out")
