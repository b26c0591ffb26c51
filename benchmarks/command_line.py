"""What the benchmark's commands have in common: checked options, progress, and how they end."""

import argparse
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.errors import BenchmarkError


def add_program(parser: argparse.ArgumentParser) -> None:
    def program(text: str) -> Path:
        if not (Path(text).is_file() and os.access(text, os.X_OK)):
            raise argparse.ArgumentTypeError(
                f"{text} is not a program; build flatshard or give its path"
            )
        return Path(text).resolve()

    default = "build/release/bin/flatshard"
    parser.add_argument("--program", type=program, default=default, help="flatshard's path")


def beside(program: Path, name: str) -> Path:
    """One of the benchmark's own programs, which are built with the tests."""
    if not program.with_name(name).is_file():
        raise BenchmarkError(f"{program.with_name(name)} is not there; run `make test-build`")
    return program.with_name(name)


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"{text} is too few; use {least} or more")
        return int(text)

    return integer


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def run_main(main: Callable[[], None]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Also end the ranks and clean up.
    try:
        main()
    except (BenchmarkError, OSError) as error:
        sys.exit(f"benchmark failed: {error}")
    except KeyboardInterrupt:
        sys.exit("benchmark interrupted")
