"""One rank of run.py: `worker DEVICE [NAME...]`. It stops at the first failure."""

import gc
import importlib
import inspect
import shutil
import sys
import tempfile
import time
from pathlib import Path

import flatshard
import torch
import torch.distributed as dist

from pytorch.harness import Job, Skip

FILES = (
    "graphs",
    "interface",
    "optimizers",
    "muon",
    "tensors",
    "saving",
    "hybrid",
    "failures",
    "ecosystem",
)


def scenarios(selection):
    """A scenario is a public function that takes `job` alone."""
    found = {
        (file, name): function
        for file in FILES
        for name, function in vars(importlib.import_module(f"pytorch.{file}")).items()
        if inspect.isfunction(function) and list(inspect.signature(function).parameters) == ["job"]
    }
    if unknown := set(selection) - {word for key in found for word in key}:
        sys.exit(f"no such scenarios: {sorted(unknown)}")
    return [f for key, f in found.items() if not selection or set(key) & set(selection)]


def main():
    device, *selection = sys.argv[1:]
    if device == "standin":
        importlib.import_module("pytorch.standin").install()
        device = "cpu"
    flatshard.init_process_group(device)
    folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(folder)
    job = Job(device, Path(folder[0]))
    counts = {"ok": 0, "skipped": 0}
    chosen = scenarios(selection)
    gc.freeze()  # Or each collection walks through all that has been imported.
    for scenario in chosen:
        torch.manual_seed(0)
        start, outcome, reason = time.monotonic(), "ok", ""
        try:
            scenario(job)
        except Skip as skip:
            outcome, reason = "skipped", f": {skip}"
        except BaseException:
            print(f"FAILED {scenario.__name__} on rank {job.rank}", flush=True)
            raise
        dist.barrier()
        counts[outcome] += 1
        if job.rank == 0:
            seconds = time.monotonic() - start
            print(f"{outcome:8}{scenario.__name__} ({seconds:.1f} s){reason}", flush=True)
    if job.rank == 0:
        shutil.rmtree(job.folder)
        print(f"scenarios: {counts['ok']} passed, 0 failed, {counts['skipped']} skipped")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
