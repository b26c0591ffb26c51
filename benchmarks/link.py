"""The slow link: a rate-limited loopback device in a network namespace that ends with the run.

`over_link` builds a command that enters the namespace and runs this module there.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.errors import BenchmarkError

# Keeps MPI, and flatshard's own collectives with it, off shared memory.
TCP_ONLY = [
    *("--mca", "pml", "ob1"),
    *("--mca", "btl", "tcp,self"),
    *("--mca", "btl_tcp_if_include", "lo"),
    *("--mca", "oob_tcp_if_include", "lo"),
]


def over_link(command: list[str], mbit: int, bytes_file: Path) -> list[str]:
    """`command` on a link of `mbit` Mbit/s. The bytes that crossed it go to `bytes_file`."""
    user = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    inside = [sys.executable, "-m", "benchmarks.link", str(mbit), str(bytes_file)]
    return [find_tool("unshare"), *user, "--net", *inside, *command]


def find_tool(name: str) -> str:
    # An ordinary user's PATH often lacks the sbin folders, where ip and tc are.
    path = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"]))
    if path is None:
        raise BenchmarkError(f"{name} is not installed; install iproute2 and util-linux")
    return path


def _call(tool: str, arguments: str) -> str:
    done = subprocess.run([find_tool(tool), *arguments.split()], capture_output=True, text=True)
    if done.returncode != 0:
        raise BenchmarkError(f"`{tool} {arguments}` failed: {done.stderr.strip()}")
    return done.stdout


def main() -> int:
    mbit, bytes_file, *command = sys.argv[1:]
    # A fresh namespace has its loopback down. Throttling one in use would slow the whole machine.
    if "UP" in json.loads(_call("ip", "-json link show dev lo"))[0]["flags"]:
        raise BenchmarkError("not in a new network namespace; run `python -m benchmarks`")
    _call("ip", "link set lo up")
    _call("tc", f"qdisc add dev lo root tbf rate {int(mbit)}mbit burst 512kb latency 100ms")
    status = subprocess.run(command).returncode
    (qdisc,) = json.loads(_call("tc", "-s -json qdisc show dev lo"))
    Path(bytes_file).write_text(str(qdisc["bytes"]))
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BenchmarkError as error:
        sys.exit(str(error))
