"""Runs one rank's command and records its peak resident memory.

    mpirun -np N python -m benchmarks.rank FOLDER COMMAND...

Linux starts a child's peak at its parent's size, so this module imports nothing large.
"""

import os
import sys
from pathlib import Path


def peak_file(folder: Path, rank: int) -> Path:
    return folder / f"peak_kib.{rank}"


def measured(folder: Path, command: list[str]) -> list[str]:
    return [sys.executable, "-m", "benchmarks.rank", str(folder), *command]


def main() -> int:
    folder, *command = sys.argv[1:]
    _, status, usage = os.wait4(os.posix_spawn(command[0], command, os.environ), 0)
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    peak_file(Path(folder), rank).write_text(str(usage.ru_maxrss))
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main())
