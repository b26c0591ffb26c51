"""`flatshard doctor` as a user runs it. tests/doctor shows that it finds planted faults."""

import os

from support import DEVICE, command, run, succeed


def test_two_ranks_get_one_report_and_one_verdict():
    lines = succeed(command("doctor", ranks=2, device=DEVICE)).stdout.splitlines()
    assert [line for line in lines if "verdict" in line] == [lines[-1]]
    assert lines[-1].startswith("verdict: fit to train")
    topics = [line.split()[0] for line in lines]
    assert (topics.count("kernels"), topics.count("training")) == (2, 2)
    assert {"flatshard", "ranks", "device", "libraries", "collectives", "speed"} <= set(topics)
    assert ("cuda" in topics) == (DEVICE == "cpu")
    assert any("reduce-scatter at" in line for line in lines)
    assert any("libmpi.so" in line for line in lines)


def test_a_device_that_cannot_be_opened_is_a_failing_verdict_with_its_reason():
    done = run(
        command("doctor", ranks=2, device="cuda"), env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert done.returncode == 1
    assert done.stderr.count("verdict: NOT fit to train") == 1
    reasons = ("no NVIDIA driver", "no GPU is visible", "built without CUDA", "cannot load")
    assert any(reason in done.stderr for reason in reasons), done.stderr
