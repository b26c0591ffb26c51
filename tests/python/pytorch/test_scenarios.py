"""The scenarios under each launcher. run.py runs any other combination."""

import re

import pytest
from support import DEVICE, needs_standins, succeed

from pytorch.run import command, environment

CORE = ("graphs", "interface", "optimizers", "muon", "tensors", "saving", "failures")
OVER_MESSAGES = ("weights_tied_across_units", "ranks_use_different_parameters", "accumulation")


@pytest.mark.parametrize(
    ("launcher", "ranks", "selection"),
    [
        ("none", 1, ("graphs", "interface", "tensors", "failures", "ecosystem", "muon_is_torchs")),
        ("torchrun", 2, ("graphs", "saving", "muon_is_torchs", "transformers_t5")),
        ("mpirun", 3, CORE),
        ("mpirun", 4, ("hybrid",)),
        ("tcp", 2, OVER_MESSAGES),
    ],
)
def test_scenarios(launcher, ranks, selection):
    check(launcher, ranks, DEVICE, selection)


@needs_standins
def test_the_cuda_back_end_on_its_stand_ins():
    fused = ("fused_adamw_is_torchs", "fused_adamw_keeps_the_cast_right", "muon_is_torchs")
    mistakes = ("next_step_is_right_after_an_exception", "ranks_build_different_models")
    check(
        "mpirun",
        2,
        "standin",
        (*OVER_MESSAGES, "bf16_compute", "gradients_travel_as_bf16", *fused, *mistakes),
    )


def check(launcher, ranks, device, selection):
    done = succeed(command(launcher, ranks, device, *selection), env=environment(device))
    passed = re.search(r"scenarios: (\d+) passed", done.stdout)
    assert passed and int(passed[1]) >= len(selection), done.stdout
    skipped = re.findall(r"(?m)^skipped .*: (needs \d+ ranks)$", done.stdout)
    assert ranks < 3 or not skipped, done.stdout
