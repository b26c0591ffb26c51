"""Several hosts on one machine: network namespaces with names of their own, on limited links.

    host0 ──┐
    host1 ──┼── bridge
    host2 ──┘

All of it lies in private network, mount and process namespaces. So the machine's own network is
untouched, and nothing outlives the cluster, or the process that made it. Files are shared.
"""

import json
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.errors import BenchmarkError
from benchmarks.link import find_tool

INTERFACE = "eth0"
_HEADER_BYTES = 66  # Of a packet: Ethernet, IPv4, and TCP with time stamps.

# Runs in the cluster's folder. The queues are long enough to drop nothing, and TCP's early probes
# are off, so that no byte is sent twice. OpenMPI names its shared memory by host name and process
# id, which are the same in every cluster, so each has its own /dev/shm.
_BUILD = """
set -e
rate=$1 && shift
limit="root tbf rate ${rate}mbit burst 256kb limit 64mb"
echo 127.0.0.1 localhost > hosts
ip link add name switch up type bridge
for host; do
  address=10.0.0.$((${host#host} + 1))
  echo $address $host >> hosts
  touch $host.net $host.uts
  unshare --net=$host.net --uts=$host.uts sh -ec "
    hostname $host
    echo 0 > /proc/sys/net/ipv4/tcp_early_retrans
    ip link set dev lo up
    ip link add name eth0 mtu 9000 up type veth peer name $host mtu 9000 netns 1
    ip address add $address/24 dev eth0
    tc qdisc add dev eth0 $limit"
  ip link set dev $host master switch up
  tc qdisc add dev $host $limit
done
mount --bind hosts /etc/hosts
mount -t tmpfs none /dev/shm
echo ready
read -r _
"""

# Stands in for ssh. It leaves no signal and no output a way round the links.
_AGENT = """#!/bin/sh
at="$(dirname "$0")/$1" && shift
exec setsid --fork nsenter --net="$at.net" --uts="$at.uts" sh -c "$*" </dev/null >>"$at.log" 2>&1
"""


class NoClusterError(BenchmarkError):
    """This machine, or this user, may not make one."""


@dataclass(frozen=True)
class Traffic:
    bytes: int = 0
    packets: int = 0

    @property
    def payload(self) -> int:
        """Without Ethernet's, IP's and TCP's headers. MPI's and gloo's own remain."""
        return self.bytes - _HEADER_BYTES * self.packets


class Cluster:
    def __init__(self, hosts: list[str], folder: Path, first_process: int) -> None:
        self.hosts = hosts
        self._folder = folder
        self._first_process = first_process

    def mpirun(self, ranks: Sequence[int], *settings: str) -> list[str]:
        """The words that launch from the first host, with `ranks[i]` ranks on host i."""
        places = ",".join(f"{host}:{count}" for host, count in zip(self.hosts, ranks, strict=True))
        parameters = {
            "plm_rsh_agent": self._folder / "agent",
            "plm_rsh_no_tree_spawn": 1,
            "orte_tmpdir_base": self._folder,
            "pml": "ob1",
            "btl": "self,vader,tcp",
            "btl_tcp_if_include": INTERFACE,
            "oob_tcp_if_include": INTERFACE,
            "rtc": "^hwloc",  # Its daemons crash when several share a machine.
        }
        words = ["mpirun", "--allow-run-as-root", "--host", places, "--bind-to", "none"]
        words += [str(word) for pair in parameters.items() for word in ("--mca", *pair)]
        return self.on(self.hosts[0], [*words, *settings, "-np", str(sum(ranks))])

    def on(self, host: str, command: Sequence[str]) -> list[str]:
        """The words that run `command` on that host."""
        at = self._folder / host
        return self._inside(["nsenter", f"--net={at}.net", f"--uts={at}.uts", *command])

    def sent(self, host: str) -> Traffic:
        """All that the host has put on its link."""
        show = [find_tool("tc"), "-s", "-json", "qdisc", "show", "dev", INTERFACE]
        (queue,) = json.loads(_output_of(self.on(host, show)))
        return Traffic(queue["bytes"], queue["packets"])

    def payload(self) -> int:
        """The bytes that the hosts have sent each other, without the packets' headers."""
        return sum(self.sent(host).payload for host in self.hosts)

    @contextmanager
    def cut(self, host: str) -> Iterator[None]:
        """The host's packets vanish, both ways, and nobody is told."""
        port = self._inside([find_tool("ip"), "link", "set", "dev", host])
        _output_of([*port, "nomaster"])
        try:
            yield
        finally:
            _output_of([*port, "master", "switch"])

    def processes(self) -> list[str]:
        """The name of each live process on any host."""
        names = []
        for folder in Path(f"/proc/{self._first_process}/root/proc").glob("[0-9]*"):
            with suppress(OSError):  # It has just ended.
                name, _, rest = (folder / "stat").read_text().partition("(")[2].rpartition(") ")
                if folder.name != "1" and not rest.startswith("Z"):
                    names.append(name)
        return names

    def _inside(self, command: Sequence[str]) -> list[str]:
        user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        enter = ["nsenter", f"--target={self._first_process}", *user, "--net", "--mount", "--pid"]
        return [*enter, "env", f"--chdir={Path.cwd()}", *command]


@contextmanager
def make_cluster(hosts: int, mbit: int) -> Iterator[Cluster]:
    """Each link carries `mbit` Mbit/s each way. Leaving kills whatever still runs on a host."""
    try:
        tools = {str(Path(find_tool(name)).parent) for name in ("ip", "tc", "unshare", "nsenter")}
    except BenchmarkError as error:
        raise NoClusterError(str(error)) from None
    names = [f"host{number}" for number in range(hosts)]
    user = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    private = ["unshare", *user, "--net", "--mount", "--pid", "--fork", "--mount-proc"]
    with (
        tempfile.TemporaryDirectory(prefix="flatshard-hosts-") as name,
        subprocess.Popen(
            [*private, "bash", "-c", _BUILD, "-", str(mbit), *names],
            cwd=name,
            env=os.environ | {"PATH": os.pathsep.join([*os.get_exec_path(), *tools])},
            stdin=subprocess.PIPE,  # When it closes, the namespaces end.
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as keeper,
    ):
        assert keeper.stdout is not None
        said = ""
        while (line := keeper.stdout.readline()) != "ready\n":
            if not line:
                raise NoClusterError(
                    "several hosts need root or unprivileged user namespaces, and a kernel with "
                    f"veth, bridge and tbf ({said.strip()})"
                )
            said += line
        agent = Path(name, "agent")
        agent.write_text(_AGENT)
        agent.chmod(0o755)
        first = Path(f"/proc/{keeper.pid}/task/{keeper.pid}/children").read_text()
        yield Cluster(names, Path(name), int(first))


def _output_of(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        raise BenchmarkError(f"`{shlex.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout
