from __future__ import annotations

import argparse
import json

from ..report import audit, audit_formats


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--public ADDRESS]... [--json | --prometheus]"
    text = "an address as audit shows it, which no rule can cover and is meant to be open"
    parser.add_argument("--public", action="append", default=[], metavar="ADDRESS", help=text)
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print JSON")
    forms.add_argument("--prometheus", action="store_true", help="print Prometheus metrics")


def execute(options: argparse.Namespace) -> int:
    result = audit.take(options.public)
    if options.json:
        print(json.dumps(result, indent=2))
    elif options.prometheus:
        print(audit_formats.prometheus(result))
    else:
        print(audit_formats.text(result))
    return 1 if result["findings"] else 0
