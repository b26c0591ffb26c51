"""A unit as `fully_shard` declares it: parameters, where they are cut, and settings."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch import nn

from flatshard import _native
from flatshard._launch import World
from flatshard._native import FlatshardError
from flatshard._partition import Partition
from flatshard._tensor import Edits, ShardedTensor

if TYPE_CHECKING:
    from flatshard._gradients import UnitGradients
    from flatshard._model import Model
    from flatshard._weights import UnitWeights

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@dataclasses.dataclass(eq=False)
class Param:
    unit: "Unit"
    index: int
    tensor: ShardedTensor
    partition: Partition
    cast_to: torch.dtype | None
    group: int  # Its flat buffer. Fixed, so that the cuts never move under an optimizer's state.

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.cast_to or self.tensor.dtype


_by_partition: weakref.WeakValueDictionary[int, Param] = weakref.WeakValueDictionary()


def param_of(tensor: torch.Tensor) -> Param | None:
    """The parameter that a sharded tensor is, or is the gradient or the state of."""
    return _by_partition.get(id(tensor._partition)) if isinstance(tensor, ShardedTensor) else None


@dataclasses.dataclass(frozen=True)
class Original:
    """A parameter that is about to be sharded."""

    name: str
    tensor: nn.Parameter
    cast_to: torch.dtype | None


def as_parameter(local: torch.Tensor, partition: Partition, requires_grad: bool) -> ShardedTensor:
    return cast(ShardedTensor, nn.Parameter(ShardedTensor(local, partition), requires_grad))


def check_dtype(name: str, dtype: torch.dtype, requires_grad: bool, fp32_sums: bool) -> None:
    if dtype not in _DTYPES:
        raise NotImplementedError(f"{name} is {dtype}, which cannot be sharded; use ignored_params")
    if dtype == torch.float64 and requires_grad and not fp32_sums:
        raise NotImplementedError(
            f"{name} is float64, but gradients are reduced in float32; to accept that, pass "
            "MixedPrecisionPolicy(reduce_dtype=torch.float32)"
        )


class Unit:
    # Set when the model first runs, and again if its parameters are replaced.
    weights: "UnitWeights"
    gradients: "UnitGradients"
    model: "Model"

    def __init__(
        self, originals: Sequence[Original], world: World, reduce_dtype: torch.dtype | None
    ) -> None:
        self.name = ""
        self.edits = Edits()
        self.fp32_sums = reduce_dtype is not None
        self.bf16_wire = reduce_dtype == torch.bfloat16
        self.replicated = world.replicas > 1
        self.reshard_after_forward: bool | None = None
        self.reshard_after_backward = True
        self.has_stayed = False  # reshard_after_backward has been off. It is switched every step.
        self.unshard_in_backward = True
        self.sync = True
        self.all_reduce = True
        self.divide_factor = float(world.size * world.replicas)
        self.shared = False  # Another unit's module uses one of the parameters too.
        self.is_root = True

        kinds = [(o.tensor.dtype, o.cast_to, o.tensor.requires_grad) for o in originals]
        groups = [list(dict.fromkeys(kinds)).index(kind) for kind in kinds]
        pairs = list(zip(originals, groups, strict=True))
        # Cuts count elements, so they depend on the sizes and the groups alone.
        layout = _native.UnitLayout(
            [(o.name, o.tensor.numel(), 4, True, True, group) for o, group in pairs],
            world.size,
            world.replicas,
        )
        shard_sizes = [buffer.shard_size for buffer in layout.buffers]
        self.params: list[Param] = []
        for (original, group), place in zip(pairs, layout.placements, strict=True):
            whole = original.tensor.detach()
            edges = (rank * shard_sizes[group] - place.offset for rank in range(world.size + 1))
            cuts = tuple(min(max(edge, 0), whole.numel()) for edge in edges)
            partition = Partition(tuple(whole.shape), cuts, world.rank, original.name, world.group)
            device = whole.device if whole.is_meta else world.device
            local = partition.part_of(whole).to(device, copy=True)
            tensor = as_parameter(local, partition, original.tensor.requires_grad)
            param = Param(self, len(self.params), tensor, partition, original.cast_to, group)
            self.params.append(param)
            _by_partition[id(partition)] = param

    def declarations(self, device: torch.device) -> list[tuple[str, int, int, bool, bool, int]]:
        """For the runtime, from the parameters as they are now."""
        trainable = {param.group for param in self.params if param.tensor.requires_grad}
        leaders: dict[int, Param] = {}
        for param in self.params:
            name, tensor = param.partition.name, param.tensor
            if tensor.device != device:
                remedy = "call to_empty() and initialise it" if tensor.is_meta else "move it back"
                raise FlatshardError(f"{name} is on {tensor.device}, not {device}; {remedy}")
            for dtype in (tensor.dtype, param.compute_dtype):
                check_dtype(name, dtype, tensor.requires_grad, self.fp32_sums)
            leader = leaders.setdefault(param.group, param)
            if leader.tensor.dtype != tensor.dtype:
                raise FlatshardError(
                    f"{name} and {leader.partition.name} share a buffer, but their dtypes now "
                    "differ; convert parts of a unit before fully_shard"
                )
        return [
            (
                p.partition.name,
                p.tensor.numel(),
                p.compute_dtype.itemsize,
                p.group in trainable,
                p.tensor.dtype == torch.float32,
                p.group,
            )
            for p in self.params
        ]
