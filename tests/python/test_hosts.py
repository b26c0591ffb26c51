"""Jobs across hosts, which are network namespaces: shared memory within one, TCP between them."""

import subprocess
import time

import pytest
from support import Job, checkpoints, losses, outcome, succeed

from benchmarks.cluster import NoClusterError, make_cluster

ROUND_ROBIN = ("--map-by", "node")
NO_PAUSE = ("--mca", "odls_base_sigkill_timeout", "0")  # Between mpirun's signals to its ranks.


@pytest.fixture
def cluster():
    try:
        with make_cluster(hosts=3, mbit=1000) as made:
            yield made
    except NoClusterError as error:
        pytest.skip(str(error))


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.mark.parametrize(("ranks", "mapping"), [((2, 2, 2), ()), ((2, 1, 3), ROUND_ROBIN)])
def test_hosts_give_the_losses_of_one_rank(cluster, job, ranks, mapping):
    done = succeed(cluster.mpirun(ranks, *mapping) + job.command())
    assert "shared memory and messages" in done.stdout + done.stderr
    assert losses(job.out) == pytest.approx(losses(job.train("alone")), rel=2e-6)


@pytest.mark.parametrize("host", ["host0", "host1"])  # mpirun is on the first.
def test_a_cut_link_ends_the_job_and_the_same_command_resumes(cluster, job, host):
    timeout = 8
    options = {"steps": 20, "save_every": 2, "reproducible": True, "timeout": timeout}
    words = cluster.mpirun((2, 2, 2), *NO_PAUSE) + job.command(**options)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(words, text=True, **pipes)
    while not checkpoints(job.out):
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.005)
    assert cluster.processes().count("flatshard") == 6
    with cluster.cut(host):
        deadline = time.monotonic() + timeout
        while cluster.processes() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert cluster.processes() == []
    said = process.communicate()[0]
    assert process.returncode != 0
    assert any("cut off" in line and host in line for line in said.splitlines()), said
    assert max(checkpoints(job.out)) < options["steps"]
    succeed(words)
    assert outcome(job.out) == outcome(job.train("unbroken", **options))
