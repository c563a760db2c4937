"""Run one shell script as root in a fresh guest that has the working tree's package installed."""

import argparse
import sys
import tempfile
from pathlib import Path

from guest_image import GUESTS, GuestError
from guest_machine import booted, build_package, make_disk


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("guest", choices=GUESTS)
    parser.add_argument("script", type=argparse.FileType(), help="a file for `bash -e`, or - for standard input")
    parser.add_argument("--deb", type=Path, help="install this package, and build none")
    parser.add_argument("--timeout", type=float, default=600, help="in seconds (default: %(default)s)")
    parser.add_argument("--memory", default="2G", help="the guest's memory (default: %(default)s)")
    parser.add_argument(
        "--count-instructions",
        action="store_true",
        help="run the guest's clock at a nanosecond for each instruction, so that its times leave out the emulation",
    )
    arguments = parser.parse_args()
    script = arguments.script.read()
    options = ["-m", arguments.memory, *(["-icount", "shift=0"] if arguments.count_instructions else [])]

    with tempfile.TemporaryDirectory() as directory:
        package = arguments.deb or build_package(directory)
        with booted(make_disk(GUESTS[arguments.guest], package), options) as guest:
            result = guest.run(script, check=False, timeout=arguments.timeout)
            print(result.stdout, end="", flush=True)
            print(result.stderr, end="", file=sys.stderr)
            if result.returncode != 0:
                print(f"--- journal\n{guest.journal()}", end="", file=sys.stderr)
            return result.returncode


if __name__ == "__main__":
    try:
        sys.exit(main())
    except GuestError as error:
        sys.exit(str(error))
