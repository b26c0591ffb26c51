"""Runs the manual's Python blocks, each with the names that its page takes for granted."""

import json
import sys

import flatshard
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 5))
        self.head = nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.blocks(x))


def prelude(text):
    torch.manual_seed(0)
    names = {"torch": torch, "flatshard": flatshard, "model": Model()}
    if "flatshard.optim" in text and "fully_shard" not in text:
        flatshard.fully_shard(names["model"])
    if "from flatshard import" not in text:
        names |= {
            name: getattr(flatshard, name) for name in ("fully_shard", "MixedPrecisionPolicy")
        }
    names |= {"init_device_mesh": init_device_mesh, "replicas": 2, "world_size": 2}
    names |= {"AutoModelForCausalLM": transformers.AutoModelForCausalLM, "folder": "exported"}
    rows = torch.randint(256, (16, 9))
    return names | {"data": [{"input_ids": row, "labels": row} for row in rows]}


def take_a_step(model, optimizer):
    """What a snippet has set up must train."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    before = [parameter.full_tensor() for parameter in parameters]
    model(torch.randn(4, 5)).float().square().mean().backward()
    optimizer.step()
    for old, parameter in zip(before, parameters, strict=True):
        new = parameter.full_tensor()
        assert new.isfinite().all() and not torch.equal(old, new)


flatshard.init_process_group()
for page, line, text in json.loads(sys.argv[1]):
    names = prelude(text)
    # The blank lines give a traceback the page's line numbers.
    exec(compile("\n" * line + text.replace('"cuda"', '"cpu"'), page, "exec"), names)
    model = names["model"]
    if isinstance(model, Model) and isinstance(model, flatshard.FSDPModule):
        made = [value for value in names.values() if isinstance(value, torch.optim.Optimizer)]
        take_a_step(model, made[0] if made else torch.optim.SGD(model.parameters(), lr=0.1))
    dist.barrier()
    if dist.get_rank() == 0:
        print(f"\nran {page}:{line}", flush=True)
dist.destroy_process_group()
